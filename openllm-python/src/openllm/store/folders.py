"""A model in a folder or a file of the user's. Nothing is ever written there."""

import contextlib
import functools
import glob
import os
from collections.abc import Collection
from pathlib import Path

import attrs

from openllm.store.contents import Contents
from openllm.store.selection import Listing, Selection, Wanted, defining, gguf_parts, gguf_stem
from openllm.store.tags import tag_name
from openllm_core.exceptions import ModelLoadError, NotFoundError

_GGUF_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"


@attrs.frozen
class Folder:
    """The files of one model under `root`."""

    root: Path
    selection: Selection

    @property
    def path(self) -> Path:
        return self.root / self.selection.main_file

    @property
    def model_id(self) -> str:
        return str(self.path)

    @property
    def files(self) -> dict[str, Path]:
        return {name: self.root / name for name in self.selection.names}

    @property
    def tag_name(self) -> str:
        return tag_name(self.selection.format, gguf_stem(self.path.name), identity=str(self.path))

    def contents(self) -> Contents:
        wanted = Wanted(
            is_adapter=self.selection.format == "adapter",
            with_code=any(name.endswith(".py") for name in self.selection.support),
        )
        return Contents.read(self.path, functools.partial(_defining_files, self.path, wanted, self.selection))


def read_folder(path: Path, wanted: Wanted, subfolders: Collection[str] = ("*",)) -> Folder:
    if not path.exists():
        raise NotFoundError(f"There is no file or folder at {path}: check the path.")
    if path.is_dir():
        # Two levels hold any model, and spare a walk through a whole home folder that was named by mistake.
        files = [*path.glob("*"), *(file for pattern in subfolders for file in path.glob(f"{pattern}/*"))]
        names = {file.relative_to(path).as_posix() for file in files if os.path.isfile(file)}  # noqa: PTH113 (never raises)
        folder = Folder(path, Listing(str(path), names, path.joinpath).select(wanted))
    elif is_gguf(path):
        folder = Folder(path.parent, Selection("gguf", gguf_parts(path.name), []))
    else:
        raise ModelLoadError(f"{path} is a file, and not a GGUF one: give the folder that holds the model.")
    for file in map(folder.root.joinpath, folder.selection.weights):
        if not file.is_file():
            raise ModelLoadError(f"{folder.root} lacks {file.name}: get every part of the model.")
        if _begins_with(file, _LFS_POINTER):
            raise ModelLoadError(f"{file} is only a Git LFS pointer: run `git lfs pull` in {folder.root}.")
    return folder


def is_gguf(path: Path) -> bool:
    """By its name, since the file may be yet to come, or by its first bytes, since Ollama names files by hash."""
    if path.suffix == ".gguf":
        return not path.is_dir()
    with contextlib.suppress(OSError):
        return path.is_file() and _begins_with(path, _GGUF_MAGIC)
    return False


def _begins_with(file: Path, prefix: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(prefix)) == prefix


def _defining_files(path: Path, wanted: Wanted, first: Selection) -> dict[str, Path]:
    """Listed anew each time, since a file that appears changes a model too."""
    used = {glob.escape(name.partition("/")[0]) for name in first.names if "/" in name}
    folder = read_folder(path, wanted, {*used, "additional_chat_templates"})  # Another may hold a whole data set.
    # Loaders prefer safetensors, whichever weights were asked for.
    return {name: folder.root / name for name in defining([*folder.selection.names, *first.weights])}
