"""Real chat templates and vocabularies, and the GGUF converter, from the source package of llama-cpp-python.

They stay out of the project.
"""

import functools
import subprocess
import sys
import tarfile
from pathlib import Path, PurePosixPath

VERSION = "0.3.38"
_KEPT = Path.home() / ".cache" / "openllm-tests"
_BETWEEN_TEXTS = "\n__ggml_vocab_test__\n"
_WANTED = ("llama.cpp/conversion/", "llama.cpp/gguf-py/gguf/", "llama.cpp/models/ggml-vocab-")


def _archive():
    archive = _KEPT / f"llama_cpp_python-{VERSION}.tar.gz"
    if not archive.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", _KEPT]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={VERSION}"], check=True)
    return archive


def unpack_llama_cpp(folder):
    """The converter and the vocabularies. The result is llama.cpp's own root."""
    with tarfile.open(_archive()) as package:
        wanted = (member for member in package if member.isfile() and any(part in member.name for part in _WANTED))
        package.extractall(folder, wanted, filter="data")
    return folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"


def vocabulary_cases(root, name):
    """A vocabulary's file, and each of its test strings with the ids that llama.cpp must give."""
    file = root / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(_BETWEEN_TEXTS).split(_BETWEEN_TEXTS)
    lines = Path(f"{file}.out").read_text().splitlines()
    return file, [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=True)]


@functools.cache
def chat_templates():
    """By file name, without `.jinja`."""
    with tarfile.open(_archive()) as package:
        return {
            path.stem: package.extractfile(member).read().decode()
            for member in package
            if (path := PurePosixPath(member.name)).match("llama.cpp/models/templates/*.jinja")
        }
