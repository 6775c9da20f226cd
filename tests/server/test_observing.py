"""Metrics, the log, the dashboard, and what the docs say of them."""

import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from openllm.server import limits
from openllm.server.http.dialects import ROUTES
from tests.support.server import eventually
from tests.support.wire import wait_for_load

ROOT = Path(__file__).parents[2]
PATH = "/v1/completions"


def families(server):
    server.http.post(PATH, json={"prompt": "a", "max_tokens": 2})
    server.http.post(PATH, json={})
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def test_a_request_moves_the_metrics_by_its_own_numbers(server):
    body = {"prompt": "One, two, three, four. " * 8, "max_tokens": 9, "temperature": 0}
    server.http.post(PATH, json=body)
    names = [
        "prompt_tokens_total",
        "cached_prompt_tokens_total",
        "completion_tokens_total",
        "time_to_first_token_seconds_count",
        "time_per_output_token_seconds_count",
    ]
    before = [server.metric(f"openllm_{name}") for name in names]
    usage = server.http.post(PATH, json=body).json()["usage"]
    moved = [server.metric(f"openllm_{name}") - start for name, start in zip(names, before, strict=True)]
    assert moved == [usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], 9, 1, 1]
    assert moved[1] > 0
    assert server.metric("openllm_draft_tokens_total") >= server.metric("openllm_accepted_draft_tokens_total") > 0
    assert server.metric("openllm_kv_blocks") > 0
    wait_for_load(server)


def test_unknown_paths_share_one_label(server):
    before = server.metric("openllm_requests_total", route="other", status="404")
    for path in ("/odd-1", "/odd-2"):
        server.http.get(path)
    assert server.metric("openllm_requests_total", route="other", status="404") == before + 2
    assert "odd-1" not in server.http.get("/metrics").text


def test_a_request_is_one_log_line_without_its_text(server):
    for body, expected in [
        ({}, r"200 .* completion_tokens=2$"),
        ({"top_p": "rosebud"}, r"400 .* error=invalid_value$"),
    ]:
        response = server.http.post(PATH, json={"prompt": "rosebud", "max_tokens": 2, "ignore_eos": True} | body)
        pattern = f"^.*id={response.headers['x-request-id']}.*$"
        (line,) = eventually(lambda pattern=pattern: re.findall(pattern, server.log(), re.MULTILINE))
        assert re.search(f"POST {PATH} {expected}", line)
    assert "rosebud" not in server.log()


def test_a_path_cannot_forge_a_log_line(server):
    request_id = server.http.get("/a%0Aforged").headers["x-request-id"]
    eventually(lambda: request_id in server.log())
    assert "\nforged" not in server.log()


def test_the_dashboard_asks_for_metrics_and_labels_that_exist(server):
    labels = {sample.name: sample.labels.keys() for family in families(server) for sample in family.samples}
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) >= len(panels) > 5
    for query in queries:
        names = re.findall(r"openllm_\w+", query)
        assert names and set(names) <= labels.keys(), query
        for group in re.findall(r"by \((.*?)\)", query):
            assert set(group.split(", ")) <= labels[names[0]], query


def test_the_docs_name_every_metric_route_and_cap(server):
    operations, routes = ((ROOT / "docs" / page).read_text() for page in ("operations.md", "reference/server.md"))
    real = {family.name + "_total" * (family.type == "counter") for family in families(server)}
    assert set(re.findall(r"`(openllm_\w+)`", operations)) == real
    assert [route.path for route in ROUTES if f"{route.path.replace(':path', '')}`" not in routes] == []
    caps = [value for name, value in vars(limits).items() if name.startswith("MAX_")]
    forms = [(f" {cap:,} ", f" {cap // 2**10} KiB", f" {cap // 2**20} MiB") for cap in caps]
    assert [form for form in forms if not any(text in operations for text in form)] == []
