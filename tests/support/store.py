"""Stand-ins for checkpoints. The store never looks inside weights, so any bytes do."""

import random
import subprocess
import sys


def weights(seed=0, size=300_000):
    return random.Random(seed).randbytes(size)


def model_files(seed=0):
    return {"config.json": b"{}", "tokenizer.json": b'{"seed": %d}' % seed, "model.safetensors": weights(seed)}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read_files(folder):
    """A model's own files, without those that the store adds."""
    files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    return {name: data for name, data in files.items() if name not in ("model.yaml", "openllm.json")}


def start_python(code, **options):
    """A process that has imported `store`, and shares this one's environment."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, "-c", f"from openllm import store\n{code}"], **options)
