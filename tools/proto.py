"""Compile openllm.proto to the descriptor and the type stub that lie beside it: `python tools/proto.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "openllm-client" / "src" / "openllm_client" / "proto"

_STUB_HEADER = "# Written by tools/proto.py from openllm.proto. Do not edit.\n# ruff: noqa\n# fmt: off\n"


def render() -> dict[str, bytes]:
    """The content of each generated file, by its name."""
    with tempfile.TemporaryDirectory() as scratch:
        descriptor, stub = Path(scratch, "openllm.binpb"), Path(scratch, "openllm_pb2.pyi")
        outputs = [f"--descriptor_set_out={descriptor}", f"--pyi_out={scratch}"]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, "openllm.proto"], cwd=FOLDER, check=True
        )
        return {descriptor.name: descriptor.read_bytes(), "messages.pyi": _STUB_HEADER.encode() + stub.read_bytes()}


if __name__ == "__main__":
    for name, content in render().items():
        (FOLDER / name).write_bytes(content)
