"""Two replicas on a cluster of their own. The tests share it, and the last one stops it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from openllm.server.limits import MAX_BODY_BYTES
from tests.full.ray.clusters import (
    PATH,
    SHORT,
    STREAM,
    Replicated,
    calls_out,
    descendants,
    replicas_under,
    wait_for_end,
)
from tests.support.crowds import check_room_is_made, limit_files
from tests.support.models import STORY_GREEDY, STORY_PROMPT
from tests.support.server import PATIENCE, eventually
from tests.support.wire import (
    ENDLESS,
    HELLO,
    KEY,
    check_hang_up,
    events,
    json_lines,
    read_until,
    refusal,
    send,
    wait_for_load,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def pair(folder):
    settings = {"api_key": [KEY], "cors": True, "served_model_name": ["smol"], "max_queue": 1}
    with Replicated(folder, replicas=2, **settings) as server:
        limit_files(server.process)
        assert server.address
        yield server


def add_stream(pair, running, waiting=0):
    """Open a stream that brings the load to this. Ray passes over a replica that is slow to answer, so try again."""
    names = ("openllm_requests_running", "openllm_requests_waiting")
    before = tuple(map(pair.metric, names))
    for _ in range(10):
        with contextlib.ExitStack() as stack, contextlib.suppress(AssertionError):
            stream = stack.enter_context(send(pair, PATH, STREAM))
            read_until(stream, b"\r\n\r\n")
            eventually(lambda: tuple(map(pair.metric, names)) == (running, waiting), seconds=5)
            stack.pop_all()
            return stream
        wait_for_load(pair, *before)
    raise AssertionError("requests keep going to the busier replica")


@contextlib.contextmanager
def both_streaming(pair):
    with add_stream(pair, running=1) as first, add_stream(pair, running=2) as second:
        yield first, second


def test_it_prints_the_welcome_and_nothing_of_rays(pair):
    before, welcome, _ = pair.log().partition(f"Serving smol at {pair.address}\n")
    assert welcome
    assert all(line.startswith("(ServeReplica") and " INFO " in line for line in before.splitlines()), before
    assert [pair.http.get(path).status_code for path in ("/livez", "/healthz", "/readyz", "/chat")] == [200] * 4
    assert pair.http.get("/health").json() == {"status": "ok"}


def test_ollamas_stream_keeps_its_framing(pair):
    request = {"prompt": STORY_PROMPT, "raw": True, "options": {"num_predict": 12, "temperature": 0}}
    assert (
        "".join(line["response"] for line in json_lines(pair.http.post("/api/generate", json=request))) == STORY_GREEDY
    )
    assert [pair.http.get(path).status_code for path in ("/", "/health")] == [200] * 2


def test_an_openai_client_gets_the_models_text_plain_and_streamed(pair):
    request = {"model": "smol", "prompt": STORY_PROMPT, "max_tokens": 12, "temperature": 0}
    with openai.OpenAI(base_url=f"{pair.address}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        assert client.models.list().data[0].id == "smol"
        chat = client.chat.completions.create(model="smol", messages=HELLO, max_tokens=4, temperature=0, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chat)
    assert pair.http.post(PATH, json=request).json()["choices"][0]["text"] == STORY_GREEDY
    streamed = events(pair.http.post(PATH, json=request | {"stream": True}))
    assert "".join(event["choices"][0]["text"] for event in streamed) == STORY_GREEDY
    assert pair.metric("openllm_requests_total", route="/v1/chat/completions", status="200") == 1


def test_both_replicas_take_traffic_and_stream_on_their_own_cores(pair):
    with both_streaming(pair) as streams:
        for stream in streams:
            assert b"[DONE]" not in read_until(stream, b"data:")
        shares = [
            {core for thread in replica.threads() for core in os.sched_getaffinity(thread.id)}
            for replica in replicas_under(pair.process)
        ]
    assert sorted([*shares[0], *shares[1]]) == sorted(os.sched_getaffinity(0))
    wait_for_load(pair)


@pytest.mark.parametrize("body", [ENDLESS, STREAM], ids=["plain", "streamed"])
def test_a_hang_up_cancels_the_work(pair, body):
    check_hang_up(pair, PATH, body)


def test_full_queues_refuse_and_recover(pair):
    with both_streaming(pair), add_stream(pair, running=2, waiting=1), add_stream(pair, running=2, waiting=2):
        refused = pair.http.post(PATH, json=SHORT)
        assert refusal(refused, 429).code == "overloaded"
        assert int(refused.headers["retry-after"]) >= 1
        assert pair.http.get("/readyz").status_code == 200
    wait_for_load(pair)
    assert pair.http.post(PATH, json=SHORT).is_success


def test_the_guards_hold(pair):
    with httpx.Client(base_url=pair.address, trust_env=False, timeout=PATIENCE) as stranger:
        for path in (PATH, "/metrics", "/v1/models", "/-/routes"):
            refusal(stranger.get(path), 401)
        assert stranger.get("/readyz").status_code == 200
        asking = {"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
        assert stranger.options(PATH, headers=asking).headers["access-control-allow-origin"] == "*"
    assert refusal(pair.http.get("/v1/models", headers={"Host": "example.com"}), 403).code == "host_not_allowed"
    assert refusal(pair.http.post(PATH, content=b" " * (MAX_BODY_BYTES + 1)), 413).code == "body_too_large"
    assert refusal(pair.http.post(PATH, json=SHORT | {"n": 10**6})).param == "n"
    assert refusal(pair.http.post(PATH, json=STREAM | {"prompt": "word " * 900_000})).code == "context_length_exceeded"
    assert refusal(pair.http.get("/nowhere"), 404).code == "unknown_route"
    assert pair.http.get(PATH).headers["allow"] == "POST"


def test_silent_connections_past_the_limit_on_files_keep_nobody_out(pair):
    check_room_is_made(pair.address)


def test_a_reply_that_is_made_in_pieces_arrives_whole(pair):
    body = SHORT | {"prompt": list(range(1000, 1200)), "echo": True, "logprobs": 20}
    (choice,) = pair.http.post(PATH, json=body).json()["choices"]
    assert len(choice["logprobs"]["top_logprobs"]) == 203


def test_the_metrics_and_the_log_count_each_request_once(pair):
    names = ("completion_tokens_total", "time_to_first_token_seconds_count", "request_duration_seconds_count")
    before = [pair.metric(f"openllm_{name}") for name in names]
    replies = [pair.http.post(PATH, json=SHORT) for _ in range(8)]
    assert [pair.metric(f"openllm_{name}") - old for name, old in zip(names, before, strict=True)] == [24, 8, 8]
    assert pair.metric("openllm_workers") == 2
    (line,) = [line for line in pair.log().splitlines() if replies[0].headers["x-request-id"] in line]
    assert " 200 " in line
    assert line.endswith("completion_tokens=3")


def test_the_cluster_keeps_to_this_machine(pair, folder):
    family = descendants(pair.process)
    sockets = [(process.name(), each) for process in family for each in process.net_connections("inet")]
    assert {"gcs_server", "raylet"} <= {name for name, each in sockets if each.status == psutil.CONN_LISTEN}
    assert [
        (name, each) for name, each in sockets if each.laddr.ip not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")
    ] == []
    assert calls_out(folder, family) == []


def test_the_cluster_wants_its_token(pair):
    (gcs,) = [process for process in descendants(pair.process) if process.name() == "gcs_server"]
    (port,) = {each.laddr.port for each in gcs.net_connections() if each.status == psutil.CONN_LISTEN}
    code = (
        "import sys, openllm.server.ray.cluster as cluster\n"
        "try: cluster.join_cluster(sys.argv[1])\n"
        "except ValueError as error: sys.exit(str(error))"
    )
    stranger = subprocess.run([sys.executable, "-c", code, f"127.0.0.1:{port}"], capture_output=True, text=True)
    assert "Cannot join" in stranger.stderr
    assert "authentication" in stranger.stderr.lower()


def test_when_one_is_killed_requests_go_on_and_it_comes_back(pair):
    victim, survivor = replicas_under(pair.process)
    cores = victim.cpu_affinity()
    with both_streaming(pair) as streams:
        num_tokens = pair.metric("openllm_completion_tokens_total")
        victim.kill()
        received = dict.fromkeys(streams, b"")
        while not (lost := [stream for stream in streams if b'"code":"not_ready"' in received[stream]]):
            for stream in select.select(streams, [], [], PATIENCE)[0]:
                received[stream] += read_until(stream, b"\n")
        (spared,) = set(streams) - set(lost)
        assert b'"error"' not in received[spared] + read_until(spared, b"data:")
    wait_for_load(pair)
    assert pair.metric("openllm_completion_tokens_total") > num_tokens  # The dead replica's count stays.
    num_tokens = pair.metric("openllm_completion_tokens_total")
    assert [pair.http.post(PATH, json=SHORT).status_code for _ in range(6)] == [200] * 6
    assert pair.http.get("/readyz").status_code == 200

    eventually(lambda: pair.metric("openllm_workers") == 2, PATIENCE)
    (replacement,) = set(replicas_under(pair.process)) - {survivor}
    assert replacement.cpu_affinity() == cores
    assert pair.metric("openllm_completion_tokens_total") == num_tokens + 6 * 3
    with both_streaming(pair):
        pass
    wait_for_load(pair)


def test_ctrl_c_lets_running_requests_finish_and_leaves_nothing(pair):
    family = descendants(pair.process)
    (files,) = {Path(process.environ()["HOME"]) for process in family if process.name() == "raylet"}
    # A terminal sends Ctrl-C to a whole process group, and Ray must not be in it.
    assert os.getpgid(pair.process.pid) not in {os.getpgid(process.pid) for process in family}
    with send(pair, PATH, STREAM | {"max_tokens": 60, "stream_options": {"include_usage": True}}) as stream:
        assert b"[DONE]" not in read_until(stream, b"data:")
        pair.process.send_signal(signal.SIGINT)
        assert b'"completion_tokens":60' in read_until(stream, b"[DONE]")
    assert pair.process.wait(PATIENCE) == 0
    wait_for_end(family)
    assert not files.exists()
    assert "Traceback" not in pair.log()
