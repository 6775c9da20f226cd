import os
import shlex
import subprocess
import sys
import tempfile

from tests.full.ray.clusters import watched
from tests.support.server import PATIENCE

DRIVER = """
import pathlib, sys
from openllm.server.ray.cluster import start_cluster
start_cluster(pathlib.Path(sys.argv[1]), num_cpus=1)
import ray
from ray._private.runtime_env.uv_runtime_env_hook import _get_uv_run_cmdline
print("under uv:", bool(_get_uv_run_cmdline()), "sent:", dict(ray.get_runtime_context().runtime_env))
"""


def test_under_uv_run_the_working_folder_is_not_uploaded(tmp_path):
    """Ray knows `uv run` by an ancestor's command line. Here it is a shell named uv, with a script named run."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as files:
        (tmp_path / "run").write_text(f"{shlex.join([sys.executable, '-c', DRIVER, files])}\nexit\n")
        variables = os.environ | watched(tmp_path) | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "1"}
        output = subprocess.check_output(
            ["uv", "run", "python"], executable="/bin/sh", cwd=tmp_path, env=variables, text=True, timeout=PATIENCE
        )
    assert "under uv: True sent: {}" in output
