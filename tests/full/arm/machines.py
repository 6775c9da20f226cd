"""Other processors and other releases of Numba, and the Pythons that run on them.

Nothing is installed on the system, so root is not needed. Debian's packages come from the sources that apt is set up
with. They, the wheels and the compiled kernels stay in KEPT for the next run.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.checkout import ROOT

KEPT = ROOT / ".venv-machines"
PACKAGES = ("openllm", "openllm-core", "openllm-client")
NEEDS = {
    need.name: need
    for package in PACKAGES
    for need in map(Requirement, requires(package))
    if need.name not in PACKAGES and (need.marker is None or need.marker.evaluate({"extra": ""}))
}


@dataclass
class Python:
    """An interpreter that imports this checkout, and `folders` before its own packages."""

    command: list = field(default_factory=lambda: [sys.executable])
    folders: list = field(default_factory=list)
    settings: dict = field(default_factory=dict)

    def run(self, program, *arguments):
        """Run one of the programs in guest.py, and return what it reports."""
        path = os.pathsep.join(map(str, [*self.folders, *ROOT.glob("openllm-*/src"), ROOT]))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= {"PYTHONPATH": path, "NUMBA_CACHE_DIR": str(KEPT / "compiled"), **self.settings}
        command = [*self.command, "-m", "tests.full.arm.guest", program, *arguments]
        result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, f"Exit status {result.returncode}\n{result.stdout}{result.stderr}"
        return json.loads(result.stdout.splitlines()[-1])


def aimed_at(cpu, features, folders=()):
    """This machine's Python, with Numba compiling for another x86 processor."""
    return Python(folders=folders, settings={"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features})


def emulated_x86(cpu):
    return Python([qemu("x86_64"), "-cpu", cpu, sys.executable])


def emulated_arm(cpu, oldest=False):
    system = made_once("arm64", unpack_debs, "arm64", "python3", "libstdc++6")
    python = (system / "usr/bin/python3").resolve()
    # With this, pip takes wheels for any glibc up to that of Debian 12.
    target = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", *(f"_2_{minor}" for minor in range(17, 37)))]
    target.append(f"--python-version={python.name.removeprefix('python')}")
    # The fused path imports none of these three. The rest come in the versions that are installed here.
    names = {*NEEDS, "pytest", "pytest-timeout"} - {"accelerate", "torch", "transformers"}
    wheels = made_once("wheels", install_wheels, *target, *(f"{name}=={version(name)}" for name in sorted(names)))
    folders = [oldest_numba(*target), wheels] if oldest else [wheels]
    return Python([qemu("aarch64"), "-cpu", cpu, "-L", system, python, "-s"], folders)


def floor(name):
    """The oldest release that the project admits."""
    return next(bound.version for bound in NEEDS[name].specifier if bound.operator == ">=")


def oldest_numba(*target):
    return made_once("numba", install_wheels, *target, *(f"{name}=={floor(name)}" for name in ("numba", "llvmlite")))


def qemu(architecture):
    return made_once("qemu", unpack_debs, "amd64", "qemu-user-static") / f"usr/bin/qemu-{architecture}-static"


def made_once(name, make, *recipe):
    """The folder that `make(folder, *recipe)` fills. An interrupted attempt is begun again."""
    folder = KEPT / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder, *recipe)
        (folder / "ready").touch()
    return folder


def unpack_debs(folder, architecture, *packages):
    """Unpack packages and all that they depend on. apt works on a state of its own, in which nothing is installed."""
    assert shutil.which("apt-get"), "This suite needs Debian on x86-64."
    # From Debian 13 on, packages count on this link.
    (folder / "usr/lib").mkdir(parents=True)
    (folder / "lib").symlink_to("usr/lib")
    with tempfile.TemporaryDirectory() as state:
        Path(state).chmod(0o755)  # Under root, apt downloads as another user.
        for name in ("lists/partial", "archives/partial"):
            Path(state, name).mkdir(parents=True)
        Path(state, "status").touch()
        settings = {
            "Dir::State": state,
            "Dir::State::status": f"{state}/status",
            "Dir::Cache": state,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
        }
        apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in Path(state, "archives").glob("*.deb"):
            files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
            subprocess.run(["tar", "--extract", "--keep-directory-symlink", "-C", folder], input=files, check=True)


def install_wheels(folder, *arguments):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--only-binary=:all:"]
    subprocess.run([*pip, "--target", folder, *arguments], check=True)
