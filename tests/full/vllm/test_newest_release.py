"""The newest vLLM on PyPI needs a GPU to run, but its types can be checked anywhere."""

import configparser
import os
import sys
from importlib.metadata import distributions

from packaging.requirements import Requirement

from tests.support.checkout import ROOT, project, run


def test_the_backend_is_well_typed_against_it(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, "vllm")
    (newest,) = distributions(path=[str(site)])
    requirement = Requirement(project("openllm-python")["optional-dependencies"]["vllm"][0])
    assert newest.version in requirement.specifier, "check the backend against this release, and widen the extra"

    # Ours skips vLLM. This skips every other library instead, which takes a fraction of the time.
    config = configparser.ConfigParser()
    config["mypy"] = {"strict": "True", "follow_imports": "skip", "ignore_missing_imports": "True"}
    config["mypy"]["untyped_calls_exclude"] = "vllm"
    config["mypy-openllm.*,openllm_core.*,attr.*,attrs.*,pydantic.*,msgspec.*"] = {"follow_imports": "silent"}
    config["mypy-vllm.*"] = {"follow_imports": "normal", "ignore_errors": "True", "implicit_reexport": "True"}
    config["mypy-vllm.*"]["ignore_missing_imports"] = "False"
    with (tmp_path / "mypy.ini").open("w") as file:
        config.write(file)
    # A check that sees only Any would pass whatever we wrote, so it must also find this one mistake.
    # The mark is only in this copy, and not in the CPU build that is installed.
    with (site / "vllm/engine/arg_utils.py").open("a") as file:
        file.write("MARK = 1\n")
    wrong = "from vllm.engine.arg_utils import MARK, AsyncEngineArgs\nAsyncEngineArgs(modle=MARK)\n"
    (tmp_path / "wrong.py").write_text(wrong)

    command = [sys.executable, "-m", "mypy", "--config-file", "mypy.ini", "wrong.py"]
    backend = ROOT / "openllm-python/src/openllm/backends/vllm"
    report = run(*command, backend, cwd=tmp_path, env=os.environ | {"MYPYPATH": str(site)}, status=1).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    assert [line.partition(": ")[0] for line in errors] == ["wrong.py:2"], report
