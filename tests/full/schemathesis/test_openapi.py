"""Requests made up from our OpenAPI document, valid and not, get no server error."""

import subprocess
import sys

from tests.support.models import RERANKER
from tests.support.puppet import save_puppet
from tests.support.server import PATIENCE, ServerProcess

CHECKS = "not_a_server_error"

# A made-up name is a 404 that hides all else, so most requests are given the model's.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str) and len(case.body["model"]) != 1:
        case.body["model"] = "puppet"
"""


def test_no_request_is_a_server_error(tmp_path, monkeypatch):
    (folder := tmp_path / "puppet").mkdir()
    (tmp_path / "hooks.py").write_text(HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    settings = {"served_model_name": ["puppet"], "rerank_model": RERANKER, "max_new_tokens": 4}
    with ServerProcess(save_puppet(folder), **settings) as server:
        # It has no usage reports, and writes report files only when asked.
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.address}/docs.json", "--checks", CHECKS]
        command += ["--phases", "fuzzing", "--max-examples", "40", "--seed", "1", "--no-shrink"]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--continue-on-failure"]
        command += ["--request-timeout", str(PATIENCE), "--no-color"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        assert "Traceback" not in server.log()
        for path in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            assert server.metric("openllm_requests_total", route=path, status="400"), path
        assert server.metric("openllm_completion_tokens_total") > 0
