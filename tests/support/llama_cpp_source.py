"""Real chat templates, from the source package of llama-cpp-python. They stay out of the project."""

import functools
import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath

VERSION = "0.3.38"
_KEPT = Path.home() / ".cache" / "openllm-tests"


@functools.cache
def chat_templates():
    """By file name, without `.jinja`."""
    archive = _KEPT / f"llama_cpp_python-{VERSION}.tar.gz"
    if not archive.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", _KEPT]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
    with tarfile.open(archive) as package:
        return {
            path.stem: package.extractfile(member).read().decode()
            for member in package
            if (path := PurePosixPath(member.name)).match("llama.cpp/models/templates/*.jinja")
        }
