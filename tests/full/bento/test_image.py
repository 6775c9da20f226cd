"""No image is built, for want of an engine. The Dockerfile's own steps are run on the context that BentoML made."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import kubernetes_validate
import pytest

from tests.full.bento.serving import complete, serving
from tests.support.checkout import FOLDERS, run
from tests.support.kubernetes import CONTAINER, OBJECTS, POD, PROBES, SCALING_METRICS, SCRAPE, container_environment
from tests.support.models import STORY_GREEDY, STORY_PROMPT


@pytest.fixture
def steps(shipped):
    """The Dockerfile's instructions, each as its keyword and the rest."""
    text = (shipped.image / "env/docker/Dockerfile").read_text().replace("\\\n", "")
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip() and not line.startswith("#")]


def variables_of(steps):
    arguments = dict(rest.split("=", 1) for keyword, rest in steps if keyword == "ARG")
    pairs = (rest.split("=", 1) for keyword, rest in steps if keyword == "ENV")
    return {name: arguments.get(value.removeprefix("$"), value) for name, value in pairs}, arguments


def test_the_engine_is_asked_for_an_image_with_the_bentos_tag(shipped):
    assert f"--tag {shipped.tag}" in shipped.image.with_suffix(".arguments").read_text()


def test_the_image_suits_the_kubernetes_example(steps):
    variables, arguments = variables_of(steps)
    assert (variables["OPENLLM_HOST"], variables["BENTOML_DO_NOT_TRACK"]) == ("0.0.0.0", "true")
    assert int(arguments["BENTO_USER_UID"]) == POD["spec"]["securityContext"]["runAsUser"]
    assert ("EXPOSE", str(CONTAINER["ports"][0]["containerPort"])) in steps
    assert steps[0][1].startswith(f"python:{sys.version_info.major}.{sys.version_info.minor}")


def test_its_install_step_finds_our_wheels_among_what_was_copied_before(steps, shipped, elsewhere, tmp_path):
    position, command = next((i, rest) for i, (_, rest) in enumerate(steps) if "env/python/requirements.txt" in rest)
    for source, target in (rest.split()[-2:] for keyword, rest in steps[:position] if keyword == "COPY"):
        shutil.copytree(shipped.image / source, tmp_path / target)
    # Offline, so all but our wheels must be met by what pip installed from the same requirements.
    variables = {"BENTO_PATH": str(tmp_path), "VIRTUAL_ENV": str(elsewhere.scripts.parent), "UV_OFFLINE": "1"}
    variables |= {"UV_NO_CACHE": "1", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    plan = run("sh", "-c", re.sub(r"--mount=\S+", "", command) + " --dry-run", cwd=tmp_path, env=variables).stderr
    added = dict(re.findall(r"^ \+ (\S+) @ (\S+)", plan, re.MULTILINE))
    assert set(added) == {package.replace("_", "-") for package in FOLDERS}, plan
    assert all(url.startswith((tmp_path / "src/wheels").as_uri()) for url in added.values())


def test_it_starts_as_in_a_pod_and_finishes_a_stream_on_sigterm(steps, shipped, elsewhere, tmp_path):
    secret = {"api-key": "for-clients", "metrics-token": "for-prometheus"}
    variables = elsewhere.variables | {name: value for name, value in variables_of(steps)[0].items() if name != "PATH"}
    # An image's models lie beside the Bento, and its home is empty.
    variables |= {"BENTO_PATH": str(shipped.image), "BENTOML_HOME": str(tmp_path), **container_environment(secret)}
    command = ["bash", shipped.image / "env/docker/entrypoint.sh", *CONTAINER["args"], "--host", "127.0.0.1"]
    assert json.loads(dict(steps)["ENTRYPOINT"])[0].endswith("/env/docker/entrypoint.sh")

    with serving(command, variables, secret["api-key"]) as server:
        assert [server.stranger.get(probe["path"]).status_code for probe in PROBES] == [200] * 3
        assert complete(server.http, STORY_PROMPT) == STORY_GREEDY
        assert server.http.get("/v1/metadata").json()["timeout"] == 300
        assert server.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 403
        assert server.stranger.get(SCRAPE["path"]).status_code == 401
        scraped = server.stranger.get(SCRAPE["path"], headers={"Authorization": f"Bearer {secret['metrics-token']}"})
        assert all(f"\n{name}{{model=" in scraped.text for name in SCALING_METRICS)

        request = {"prompt": STORY_PROMPT, "llm_config": {"max_new_tokens": 100, "ignore_eos": True}}
        with server.http.stream("POST", "/v1/generate_stream", json=request) as reply:
            server.process.terminate()
            events = [line for line in reply.iter_lines() if line.startswith("data: ")]
        assert (events[-1], '"length"' in events[-2]) == ("data: [DONE]", True)
        assert server.process.wait(120) == 0
        assert "usage reports" not in server.log()
    assert list((tmp_path / "models").iterdir()) == []


@pytest.mark.parametrize("kind", ["Deployment", "Service", "HorizontalPodAutoscaler"])
def test_the_kubernetes_example_fits_the_schemas(kind):
    version = kubernetes_validate.latest_version()
    kubernetes_validate.validate(OBJECTS[kind], version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(OBJECTS[kind] | {"spec": {"misspelt": 1}}, version, strict=True)
