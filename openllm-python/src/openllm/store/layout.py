"""Where things lie under BentoML's home. A folder's name ends with the version of its format."""

import contextlib
import os
from pathlib import Path

PREFIXES = "prefixes-v1"
"""The folder of the prefix cache, among a model's derived files."""


def home() -> Path:
    return Path(os.environ.get("BENTOML_HOME") or "~/bentoml").expanduser().absolute()


def models_dir() -> Path:
    """BentoML's model store. It is written through BentoML, but read directly, which spares a slow import."""
    return home() / "models"


def bentos_dir() -> Path:
    return home() / "bentos"


def builds_dir() -> Path:
    """For Bentos in the making, on the file system of the finished ones."""
    return home() / "openllm" / "builds"


def derived_dir() -> Path:
    return home() / "openllm" / "derived-v1"


def prefix_dirs(*derived: Path) -> list[Path]:
    """Those among these models' derived files, which may lie in a folder for each content that a tag has had."""
    return [folder for model in derived for pattern in (PREFIXES, f"*/{PREFIXES}") for folder in model.glob(pattern)]


def downloads_dir() -> Path:
    return home() / "openllm" / "downloads-v2"


def digests_dir() -> Path:
    return home() / "openllm" / "digests-v1"


def locks_dir() -> Path:
    return home() / "openllm" / "locks"


def tag_path(root: Path, tag: str) -> Path:
    return root.joinpath(*tag.split(":"))


def files_under(path: Path) -> list[Path]:
    """Every file in a folder, at any depth, or the one file that `path` is."""
    return [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.is_file())


def size_of(path: Path) -> int:
    total = 0
    for file in files_under(path):
        with contextlib.suppress(FileNotFoundError):  # A server may be evicting cached prompts.
            total += file.stat().st_size
    return total
