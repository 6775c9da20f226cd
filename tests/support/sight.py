"""The real model that sees, made cheap enough for tests."""

import json
from pathlib import Path

from tests.support.models import checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def one_tile_smolvlm(folder):
    """A copy whose processor makes one tile of an image, where the original makes up to 17."""
    folder.mkdir(parents=True)
    for file in Path(checkpoint(SMOLVLM)).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        elif file.is_file():
            (folder / file.name).symlink_to(file.resolve())
    return folder
