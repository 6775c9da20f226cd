"""Run OpenLLM from this checkout, in a virtual environment that is set up on first use.

    python launch.py start [MODEL]    serve a model; every other `openllm` command works too
    python launch.py test [ARGS]      run the tests; ARGS go to pytest

This file needs only the standard library, and keeps to syntax that an old Python can read, to tell it so.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGES = [ROOT / "openllm-core", ROOT / "openllm-client", ROOT / "openllm-python"]
TEST_REQUIREMENTS = ROOT / "requirements-dev.txt"
OLDEST_PYTHON = (3, 11)
TORCH_VERSION = "2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def has_gpu() -> bool:
    """Whether there is a GPU that PyPI's torch can use. Only its Linux build has CUDA."""
    if sys.platform != "linux" or os.environ.get("CUDA_VISIBLE_DEVICES") in {"", "-1"}:
        return False
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout.startswith(b"GPU ")


class Environment:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.python = path / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def ensure(self, purpose: str) -> None:
        """Install what `cpu`, `gpu` or `test` needs, unless that was done for these very requirements."""
        # Naming all three folders in one command is what keeps pip from looking for our names on PyPI.
        requirements = [f"--editable={package}" for package in PACKAGES]
        files = [package / "pyproject.toml" for package in PACKAGES]
        if purpose == "gpu":
            requirements[-1] += "[vllm]"
        if purpose == "test":
            requirements += ["-r", str(TEST_REQUIREMENTS)]
            files.append(TEST_REQUIREMENTS)
        digest = hashlib.sha256(repr([requirements, [file.read_bytes() for file in files]]).encode()).hexdigest()
        stamp = self.path / f"ready-for-{purpose}"
        if self.python.exists() and stamp.exists() and stamp.read_text() == digest:
            return

        say(f"Setting up {self.path}. The first time takes a few minutes.")
        self.create()
        if purpose != "gpu":
            self.prefer_cpu_torch(pinned=purpose == "test")
        if self.pip_install(*requirements).returncode:
            sys.exit("pip could not install the requirements. Its reason is above; run this command again to resume.")
        stamp.write_text(digest)

    def create(self) -> None:
        if not self.python.exists():
            command = [sys.executable, "-m", "venv", "--clear", str(self.path)]
        elif not self.installed_version("pip"):  # It was cut short, or made by uv. What it holds is kept.
            command = [str(self.python), "-m", "ensurepip"]
        else:
            return
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit("Could not create a virtual environment. On Debian and Ubuntu, install python3-venv.")

    def prefer_cpu_torch(self, pinned: bool) -> None:
        """Forestall PyPI's torch for Linux, which brings several GB of CUDA. Elsewhere PyPI's is a CPU build."""
        installed = self.installed_version("torch").partition("+")[0]
        if sys.platform != "linux" or installed == TORCH_VERSION or (installed and not pinned):
            return
        say("Installing the CPU build of PyTorch.")
        # pip's own configuration comes first: behind a mirror, PyTorch's index is out of reach.
        for source in [], ["--index-url", TORCH_CPU_INDEX, "--retries", "1", "--timeout", "10"]:
            if not self.pip_install("--no-deps", f"torch=={TORCH_VERSION}+cpu", *source, quiet=True).returncode:
                return
        say("No CPU build of PyTorch is within reach, so PyPI's is used. It runs on a CPU too, but takes several GB.")

    def installed_version(self, name: str) -> str:
        """The version of a distribution, or an empty string."""
        code = "import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))"
        return subprocess.run([self.python, "-I", "-c", code, name], capture_output=True, text=True).stdout.strip()

    def pip_install(self, *args: str, quiet: bool = False) -> "subprocess.CompletedProcess[bytes]":
        # Standard input and output belong to the command that follows, which may be part of a pipe.
        return subprocess.run(
            [str(self.python), "-m", "pip", "install", "--disable-pip-version-check", *args],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            stderr=subprocess.DEVNULL if quiet else None,
        )

    def hand_over(self, module: str, args: "list[str]") -> None:
        """Become the command, so that it gets our signals and gives our exit status."""
        os.environ["PATH"] = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        command = [str(self.python), "-m", module, *args]
        if os.name != "nt":
            os.execv(command[0], command)
        # Windows has no true exec. Its console sends Ctrl-C to the child as well, which decides what that means.
        child = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(child.wait())


def main(args: "list[str]") -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"OpenLLM needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if not args or args[0] in {"-h", "--help"}:
        print("\n\n".join((__doc__ or "").split("\n\n")[:2]))
        return
    purpose = "test" if args[0] == "test" else "gpu" if has_gpu() else "cpu"
    # The tests pin the CPU build of torch, so the CUDA build gets an environment of its own.
    environment = Environment(ROOT / (".venv-gpu" if purpose == "gpu" else ".venv"))
    environment.ensure(purpose)
    if purpose == "test":
        os.chdir(ROOT)
        environment.hand_over("pytest", args[1:])
    else:
        if args[0] == "start":  # The server's greeting names a command that is not on this user's PATH.
            say(f"For `openllm` below, type `python launch.py` or {environment.python.with_name('openllm')}")
        environment.hand_over("openllm", args)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
