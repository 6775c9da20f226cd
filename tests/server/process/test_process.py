"""Starting, stopping and supervising."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest

import openllm
from openllm.server.config import ServiceSettings
from openllm.server.http.app import create_app
from openllm.server.start import start
from openllm.settings import ServerSettings
from openllm.testing import run_server
from openllm_core.exceptions import OpenLLMException, ValidationError
from tests.support.crowds import check_room_is_made, limit_files
from tests.support.models import SMOLLM, checkpoint
from tests.support.server import PATIENCE, ServerProcess, eventually
from tests.support.wire import ENDLESS, HELLO, KEY, connect, read_until, refusal, send, wait_for_load

PATH = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}


def all_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def is_refused(server):
    try:
        connect(server).close()
    except ConnectionError:
        return True
    return False


def last_words(server):
    assert server.process.wait(PATIENCE) == 1
    assert "Traceback" not in server.log()
    return server.log().splitlines()[-1]


def test_the_supervisor_imports_nothing_heavy():
    heavy = {"bentoml", "huggingface_hub", "numba", "numpy", "starlette", "torch", "transformers", "uvicorn"}
    code = "import sys, openllm.server.process.launch, openllm.testing; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_it_says_how_to_talk_to_it(guarded):
    assert f"Serving smol at {guarded.address}" in guarded.log()
    assert f"openllm query --chat --endpoint {guarded.address}" in guarded.log()


def test_a_server_holds_little_beside_its_weights(guarded):
    assert guarded.http.post(PATH, json=SHORT).is_success
    processes = [psutil.Process(guarded.process.pid), *guarded.workers()]
    weights = (checkpoint(SMOLLM) / "model.safetensors").stat().st_size
    assert sum(process.memory_full_info().pss for process in processes) < weights + 600 * 2**20


def test_a_taken_port_is_named_before_any_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValidationError, match=f"{port} is in use"):
            start("./no-such-model", port=port)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"prot": 1}, "port"),
        ({"ssl_certfile": "no-such.pem"}, "no-such.pem"),
        ({"api_workers": 10_000}, "10000 workers"),
        ({"workers_per_resource": "nan"}, "workers_per_resource"),
        ({"llm_class": "no_such_module:Mine"}, "no_such_module"),
        ({"llm_class": "json:JSONDecoder"}, "subclass"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(ValidationError, match=words):
        start("./no-such-model", port=0, **settings)


@pytest.mark.parametrize("cors", ["0", "false", ""])
def test_it_starts_with_the_variables_that_a_pod_is_given(tiny, cors):
    # A given port would hide the variable. So it takes the default one, on a loopback address of its own.
    variables = {"OPENLLM_PORT": "tcp://127.0.0.1:3000", "OPENLLM_CORS": cors}
    with ServerProcess(tiny, env=variables, host="127.0.0.2", port=None) as pod:
        reply = pod.http.get("/v1/models", headers={"Origin": "https://app.example.com"})
        assert reply.is_success and "access-control-allow-origin" not in reply.headers


def test_a_variable_that_is_no_flag_is_named(tiny):
    with ServerProcess(tiny, env={"OPENLLM_CORS": "maybe"}) as refused:
        assert "OPENLLM_CORS" in last_words(refused)


def test_a_model_too_big_for_the_memory_is_one_line(tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "huge") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"intermediate_size": 10**11}))
    with ServerProcess(config.parent) as refused:
        assert "GiB is free. Use --quantize" in last_words(refused)


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr("openllm.server.process.supervisor.sys", SimpleNamespace(platform="win32"))
    with pytest.raises(ValidationError, match="WSL"):
        start("./no-such-model", port=0)


def test_a_model_that_cannot_load_is_one_line_and_no_loop(tmp_path):
    with ServerProcess(str(tmp_path / "missing")) as failing:
        assert failing.process.wait(PATIENCE) != 0
        (line,) = failing.log().splitlines()
        assert "missing" in line


def test_run_server_raises_what_kept_it_from_starting(tmp_path):
    with pytest.raises(OpenLLMException, match="missing"), run_server(tmp_path / "missing"):
        pass
    with pytest.raises(ValidationError, match="no replicas"), run_server(tmp_path / "missing", replicas=2):
        pass


def test_run_server_yields_a_client_and_leaves_nothing(tiny):
    before = set(psutil.Process().children())
    with run_server(tiny, api_key=KEY, max_new_tokens=2, ignore_eos=True) as client:
        assert len(client.generate("a").outputs[0].token_ids) == 2
        (worker,) = set(psutil.Process().children()) - before
    assert not worker.is_running()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_loading_leaves_no_process(tiny, tmp_path, number):
    (tmp_path / "slow.py").write_text("import time\nprint('loading', flush=True)\ntime.sleep(3600)\n")
    with ServerProcess(tiny, llm_class="slow:Slow", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}) as loading:
        eventually(lambda: "loading" in loading.log())
        workers = loading.workers()
        loading.process.send_signal(number)
        assert loading.process.wait(PATIENCE) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: all_ended(workers))
        assert "Traceback" not in loading.log()
        assert not list(tmp_path.glob("openllm-metrics-*"))


def test_sigterm_lets_running_requests_finish(tiny):
    with ServerProcess(tiny, prompt_lookup=False) as ending:
        body = ENDLESS | {"max_tokens": 1500, "stream": True, "stream_options": {"include_usage": True}}
        with send(ending, PATH, body) as stream:
            workers = ending.workers()
            assert b"[DONE]" not in read_until(stream, b"data:")
            ending.process.terminate()
            assert b'"completion_tokens":1500' in read_until(stream, b"[DONE]")
        assert ending.process.wait(PATIENCE) == 0
        assert all_ended(workers)
        assert "Traceback" not in ending.log()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_second_ctrl_c_or_a_kill_while_streaming_leaves_no_process(tiny, number):
    body = ENDLESS | {"max_tokens": 30_000, "n": 8}
    with ServerProcess(tiny, prompt_lookup=False) as ending, send(ending, PATH, body | {"stream": True}) as stream:
        read_until(stream, b"data:")
        workers = ending.workers()
        ending.process.send_signal(number)
        eventually(lambda: is_refused(ending))
        ending.process.send_signal(number)
        eventually(lambda: all_ended(workers), seconds=20)
        assert ending.process.wait(PATIENCE) == (0 if number == signal.SIGINT else -number)


def test_bentoml_options_apply_beside_ours(tiny):
    options = {"BENTOML_CONFIG_OPTIONS": "services.traffic.max_concurrency=1"}
    with ServerProcess(tiny, env=options) as narrow, send(narrow, PATH, ENDLESS | {"max_tokens": 30_000, "n": 8}):
        wait_for_load(narrow, running=8)
        assert narrow.http.post(PATH, json=SHORT).status_code == 429


def test_two_workers_have_their_own_cores_and_one_set_of_metrics(tiny):
    with ServerProcess(tiny, api_workers=2, prompt_lookup=False, max_num_seqs=1) as pair:
        pair.http.headers["Connection"] = "close"
        first, second = pair.workers()
        assert sorted(first.cpu_affinity() + second.cpu_affinity()) == sorted(os.sched_getaffinity(0))
        # With one worker stopped, the other takes every connection.
        for resting in (first, second):
            resting.suspend()
            assert pair.http.post(PATH, json=SHORT).is_success
            resting.resume()
        eventually(lambda: pair.metric("openllm_requests_total", route=PATH) == 2)
        assert (pair.metric("openllm_completion_tokens_total"), pair.metric("openllm_workers")) == (6, 2)

        second.suspend()
        with send(pair, PATH, ENDLESS | {"max_tokens": 30_000}):
            wait_for_load(pair, running=1)
            second.resume()
            first.suspend()
            assert pair.metric("openllm_requests_running") == 1
            cores = first.cpu_affinity()
            first.kill()
        wait_for_load(pair)
        eventually(lambda: pair.metric("openllm_workers") == 2)
        (replacement,) = set(pair.workers()) - {second}
        assert replacement.cpu_affinity() == cores
        assert pair.metric("openllm_completion_tokens_total") == 6


def test_settings_survive_json_and_leave_the_environments_key_out(monkeypatch):
    monkeypatch.setenv("OPENLLM_API_KEY", KEY)
    monkeypatch.setenv("OPENLLM_CORS", "1")
    settings = ServiceSettings.of(model_id="m", cors=False, max_tokens=5, logit_bias={3: 1}, kv_cache_size="1MiB")
    assert ServiceSettings.from_json(settings.to_json()) == settings
    assert (settings.server.api_key, settings.server.cors) == ((KEY,), False)
    assert KEY not in settings.to_json()
    with pytest.raises(ValidationError, match="format 2"):
        ServiceSettings.from_json(json.dumps({"version": 2}))


def test_the_app_serves_an_llm_without_bentoml_and_a_chat_may_fill_its_context(tiny):
    async def exchange(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
            assert (await client.get("/readyz")).status_code == 200
            refusal(await client.post(PATH, json=SHORT), 401)
            unlimited = {"messages": HELLO, "ignore_eos": True}
            return (await client.post("/v1/chat/completions", json=unlimited, headers={"X-API-Key": KEY})).json()

    with openllm.LLM(tiny, max_model_len=40) as llm:
        llm.load()
        reply = asyncio.run(exchange(create_app(llm, ServerSettings(api_key=f"{KEY}\n"))))
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (40, "length")


def test_bentoml_serve_runs_the_same_service(tiny, tmp_path):
    (tmp_path / "settings.json").write_text(ServiceSettings.of(model_id=tiny).to_json())
    (tmp_path / "service.py").write_text(
        "from pathlib import Path\n"
        "from openllm.server.config import ServiceSettings\n"
        "from openllm.server.http.service import create_service\n"
        "service = create_service(ServiceSettings.from_json(Path('settings.json').read_text()))\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "bentoml", "serve", "service:service", "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"OPENLLM_API_KEY": KEY})
    if psutil.LINUX:
        limit_files(process)
    try:
        with openllm.client.HTTPClient(f"127.0.0.1:{port}", api_key=KEY) as client:
            client.wait_until_server_ready(timeout=PATIENCE / 4)
            assert len(client.generate("a", max_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3
        with httpx.Client(base_url=client.address, trust_env=False, timeout=PATIENCE) as http:
            refusal(http.get("/schema.json"), 401)
            metrics = http.get("/metrics", headers={"X-API-Key": KEY}).text
            assert f'openllm_completion_tokens_total{{model="{tiny}"}} 3.0' in metrics
        if psutil.LINUX:
            check_room_is_made(client.address)
    finally:
        process.terminate()
        process.wait(PATIENCE)
