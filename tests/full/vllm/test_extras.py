"""`pip install ".[EXTRA]"` finds versions that agree, for every extra, with PyPI's real releases."""

import json
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkout import ROOT, project, run

OURS = {"openllm", "openllm-client", "openllm-core"}


@pytest.mark.parametrize("extra", project(".")["optional-dependencies"])
def test_an_extra_resolves(extra):
    # fast-deps reads each wheel's metadata by ranges, where the index does not serve it apart. vLLM's are gigabytes.
    options = ["--dry-run", "--ignore-installed", "--use-feature=fast-deps", "--quiet", "--report", "-"]
    report = json.loads(run(sys.executable, "-m", "pip", "install", *options, f".[{extra}]", cwd=ROOT).stdout)
    chosen = {canonicalize_name(each["metadata"]["name"]): each for each in report["install"]}
    assert all(chosen[name]["download_info"]["url"].startswith(ROOT.as_uri()) for name in OURS)
    for requirement in map(Requirement, project("openllm-python")["optional-dependencies"][extra]):
        if requirement.marker is None or requirement.marker.evaluate():
            assert chosen[canonicalize_name(requirement.name)]["metadata"]["version"] in requirement.specifier
