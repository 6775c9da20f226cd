"""Real gRPC servers for tests, and stubs made of the checked-in .proto, as a user of plain grpcio makes them."""

import atexit
import functools
import importlib
import subprocess
import sys
import tempfile
from urllib.parse import urlsplit

import grpc
import psutil
import pytest

from tests.support.models import RERANKER, SMOLLM
from tests.support.server import PATIENCE, ServerProcess
from tests.support.tiny import tiny_checkpoint
from tools.proto import FOLDER


def _generate_stubs():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{FOLDER}", *outputs, "openllm.proto"], check=True
        )
        patch.syspath_prepend(folder)
        return importlib.import_module("openllm_pb2"), importlib.import_module("openllm_pb2_grpc")


pb, services = _generate_stubs()

ENDLESS = pb.GenerateRequest(prompt="a", config={"max_new_tokens": 30_000, "ignore_eos": True})
SHORT = pb.GenerateRequest(prompt="a", config={"max_new_tokens": 2, "ignore_eos": True})
WITHOUT_END = {"max_new_tokens": 30_000, "ignore_eos": True}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class GrpcServerProcess(ServerProcess):
    """`start_grpc` in a process of its own. With a certificate, give the `authority` that signed it, as PEM."""

    function = "start_grpc"

    def __init__(self, model_id, *, authority=None, **settings):
        super().__init__(model_id, **settings)
        self._authority = authority
        self._keys = settings.get("api_key", ())

    def channel(self, *, with_key=True, options=()):
        """A new connection, closed with the server."""
        target = urlsplit(self.address).netloc
        options = [*options, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        if self._authority is None:
            return self._cleanup.enter_context(grpc.insecure_channel(target, options))
        credentials = grpc.ssl_channel_credentials(self._authority)
        if with_key and self._keys:
            key = grpc.access_token_call_credentials(self._keys[0])
            credentials = grpc.composite_channel_credentials(credentials, key)
        return self._cleanup.enter_context(grpc.secure_channel(target, credentials, options))

    @functools.cached_property
    def stub(self):
        return services.OpenLLMStub(self.channel())

    def metrics_text(self):
        return self.stub.Metrics(pb.MetricsRequest(), timeout=PATIENCE).text


def refusal(method, request, code, **options):
    """The message and the trailing metadata of a call that must end with this status."""
    with pytest.raises(grpc.RpcError) as raised:
        reply = method(request, **{"timeout": PATIENCE, **options})
        if isinstance(reply, grpc.Call):
            next(reply)
    assert raised.value.code() == code, raised.value.details()
    return raised.value.details(), dict(raised.value.trailing_metadata())


@functools.cache
def _shared_server():
    process = GrpcServerProcess(SMOLLM, rerank_model=RERANKER)
    atexit.register(process.close)
    return process


@pytest.fixture(scope="session")
def grpc_server():
    """SmolLM with default settings and a reranker, ready at `.address`. Leave it running and idle."""
    process = _shared_server()
    assert process.address
    return process


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model, for tests that need no sense from it."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    return str(tiny_checkpoint(folder, "llama", tokenizer=SMOLLM, max_position_embeddings=32768))
