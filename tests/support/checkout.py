"""The source tree itself: its packages, their imports, and copies of it."""

import ast
import io
import shutil
import subprocess
import sysconfig
import tarfile
import tomllib
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "cb29330"
"""The commit of release 1.0.0."""
FOLDERS = {"openllm_core": "openllm-core", "openllm_client": "openllm-client", "openllm": "openllm-python"}


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@cache
def imports_of(package):
    """Each module of a package, with the dotted names that it imports anywhere, inside functions too."""
    source = ROOT / FOLDERS[package] / "src"
    return {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): imported_names(path)
        for path in sorted((source / package).rglob("*.py"))
    }


def imported_names(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def run(*command, status=0, **options):
    """Run a command, check its exit status, and return the finished process."""
    done = subprocess.run([str(part) for part in command], capture_output=True, encoding="utf-8", **options)
    assert done.returncode == status, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def check_out(commit, target):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"This needs the full history: run `git fetch --unshallow`. {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(target, filter="data")
    return target


def commit_copy(target):
    """Make a git repository of the working tree, uncommitted changes included."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy"]:
        run("git", *settings, *command, cwd=target)
    return target


def scripts_of(venv):
    return Path(sysconfig.get_path("scripts", "venv", vars={"base": venv}))
