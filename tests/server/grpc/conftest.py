"""The servers that these tests share. Each has several settings, since starting one is the slow part."""

import pytest
import trustme

from tests.support.grpc_server import GrpcServerProcess, grpc_server, tiny
from tests.support.tiny import tiny_adapter
from tests.support.wire import KEY

__all__ = ["grpc_server", "tiny"]


@pytest.fixture(scope="package")
def certificates(tmp_path_factory):
    """A folder with an authority, and the certificate and key that it issued for 127.0.0.1."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "certificate.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture(scope="module")
def guarded(tiny, certificates, tmp_path_factory):
    """Behind TLS and keys, with an adapter, defaults of its own, and room for 1 running and 1 waiting."""
    adapter = tiny_adapter(tmp_path_factory.mktemp("adapters") / "poet", tiny, target_modules=["q_proj", "v_proj"])
    with GrpcServerProcess(
        tiny,
        authority=(certificates / "authority.pem").read_bytes(),
        ssl_certfile=certificates / "certificate.pem",
        ssl_keyfile=certificates / "key.pem",
        api_key=[KEY, "second-key"],
        adapter_map=[str(adapter)],
        max_new_tokens=5,
        suppress_tokens=[7],
        stop=["0000"],  # Four tokens, which sampling never meets by chance.
        max_num_seqs=1,
        max_queue=1,
        prompt_lookup=False,
    ) as process:
        yield process
