"""`pip install ".[EXTRA]"` finds versions that agree, for every extra, with PyPI's real releases."""

import json
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkout import ROOT, project, run

OURS = {"openllm", "openllm-client", "openllm-core"}
# Extras that resolve together resolve alone too, and a resolution takes a minute. vLLM's many pins get their own.
GROUPS = [["vllm", "ray"], [extra for extra in project(".")["optional-dependencies"] if extra != "vllm"]]


@pytest.mark.parametrize("extras", GROUPS, ids=["vllm", "others"])
def test_extras_resolve(extras):
    # fast-deps reads each wheel's metadata by ranges, where the index does not serve it apart. vLLM's are gigabytes.
    options = ["--dry-run", "--ignore-installed", "--use-feature=fast-deps", "--quiet", "--report", "-"]
    target = f".[{','.join(extras)}]"
    report = json.loads(run(sys.executable, "-m", "pip", "install", *options, target, cwd=ROOT).stdout)
    chosen = {canonicalize_name(each["metadata"]["name"]): each for each in report["install"]}
    assert all(chosen[name]["download_info"]["url"].startswith(ROOT.as_uri()) for name in OURS)
    needs = project("openllm-python")["optional-dependencies"]
    for requirement in (Requirement(need) for extra in extras for need in needs[extra]):
        if requirement.marker is None or requirement.marker.evaluate():
            assert chosen[canonicalize_name(requirement.name)]["metadata"]["version"] in requirement.specifier
