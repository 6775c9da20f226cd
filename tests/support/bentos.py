"""Looking into a built Bento."""

import json
from pathlib import Path

ADAPTER_FILES = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"weights"}


def manifest_of(bento_path):
    return json.loads(Path(bento_path, "src/openllm-bento.json").read_bytes())


def requirements_of(bento_path):
    return Path(bento_path, "env/python/requirements.txt").read_text().splitlines()


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }
