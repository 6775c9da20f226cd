"""`openllm serve`, with a file of models."""

import json
import shutil
from pathlib import Path

from tests.support.server import CatalogProcess


def serving(folder, models, **settings):
    """`models` are the tables of the file."""
    lines = []
    for name, table in models.items():
        lines += [f'[models."{name}"]', *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    (folder / "models.toml").write_text("\n".join(lines), encoding="utf-8")
    shutil.copy(Path(__file__).with_name("gated_llm.py"), folder)
    return CatalogProcess(models_file=folder / "models.toml", stored_models=False, cwd=folder, **settings)
