"""--ray-address: however the server ends, the cluster runs on as it was found."""

import contextlib
import signal

import pytest

from tests.full.ray.clusters import (
    PATH,
    STREAM,
    Cluster,
    calls_out,
    descendants,
    replicas_under,
    wait_for_end,
)
from tests.support.server import PATIENCE, eventually
from tests.support.wire import ENDLESS, read_until, refusal, send, wait_for_load


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.wait_until_up()
        yield cluster


def test_it_scales_with_the_load_and_a_second_signal_removes_it_at_once(cluster):
    with cluster.serve(replicas="1:2", env={"OPENLLM_GENERATION_MAX_NEW_TOKENS": "2"}) as server:
        reply = server.http.post(PATH, json={"prompt": "a", "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 2
        assert (server.metric("openllm_workers"), len(replicas_under(cluster.process))) == (1, 1)
        with send(server, PATH, ENDLESS), send(server, PATH, ENDLESS), send(server, PATH, ENDLESS):
            eventually(lambda: server.metric("openllm_workers") == 2, PATIENCE)
            assert len(replicas_under(cluster.process)) == 2
            eventually(lambda: "Replicas: 2 running" in server.log())
            assert calls_out(cluster.folder, descendants(server.process) + descendants(cluster.process)) == []
            server.process.terminate()
            eventually(lambda: "Signal again" in server.log())
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
    eventually(cluster.is_as_found)


def test_a_timeout_a_failed_engine_and_sigkill(cluster, tmp_path):
    with cluster.serve(replicas=1, server_timeout=4, llm_class="hooked:Breakable", cwd=tmp_path) as server:
        assert "4 s" in refusal(server.http.post(PATH, json=ENDLESS), 504).message
        wait_for_load(server)
        with send(server, PATH, STREAM) as stream:
            read_until(stream, b'"code":"timeout"')

        (broken,) = replicas_under(cluster.process)
        (tmp_path / "hold").touch()
        (tmp_path / f"broken-{broken.pid}").touch()
        eventually(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.get("/health").status_code == 503
        wait_for_end([broken])
        assert (server.http.get("/livez").status_code, server.metric("openllm_workers")) == (200, 0)
        assert "4 s" in refusal(server.http.post(PATH, json=ENDLESS), 504).message
        (tmp_path / "hold").unlink()
        eventually(lambda: server.http.get("/readyz").status_code == 200, PATIENCE)
        eventually(lambda: server.metric("openllm_workers") == 1)

        family = descendants(server.process)
        server.process.send_signal(signal.SIGKILL)
        wait_for_end(family)
    eventually(cluster.is_as_found)


def test_sigterm_removes_a_replica_that_is_still_loading(cluster):
    with cluster.serve(replicas=1, llm_class="hooked:NeverLoads") as server:
        eventually(lambda: "loading for ever" in server.log(), PATIENCE)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()
    eventually(cluster.is_as_found)
