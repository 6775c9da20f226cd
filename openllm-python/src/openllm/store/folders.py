"""A model in a folder or a file of the user's. Nothing is ever written there."""

import contextlib
import functools
import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Self

import attrs

from openllm.store.contents import Contents
from openllm.store.projectors import NO_PROJECTOR, is_projector, match_projector
from openllm.store.selection import Listing, Selection, Wanted, defining, gguf_parts, gguf_stem, no_use_for_mmproj
from openllm.store.tags import tag_name
from openllm_core.exceptions import ModelLoadError, NotFoundError

_GGUF_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"


@attrs.frozen
class Folder:
    """The files of one model under `root`."""

    root: Path
    selection: Selection
    named_projector: Path | None = attrs.field(default=None, kw_only=True)
    """Where the selection's projector lies, if that is elsewhere."""

    @property
    def path(self) -> Path:
        return self.root / self.selection.main_file

    @property
    def model_id(self) -> str:
        return str(self.path)

    @property
    def files(self) -> dict[str, Path]:
        files = {name: self.root / name for name in self.selection.names}
        return files | ({self.selection.projector: self.named_projector} if self.named_projector else {})

    @property
    def projector(self) -> Path | None:
        return self.files.get(self.selection.projector)

    @property
    def tag_name(self) -> str:
        return tag_name(self.selection.format, gguf_stem(self.path.name), identity=str(self.path))

    def with_mmproj(self, named: str) -> Self:
        """With this file in place of the one that was found. A bare name may also be of a file beside the model."""
        if self.selection.format != "gguf":
            raise no_use_for_mmproj(self.model_id)
        if named == NO_PROJECTOR:
            return attrs.evolve(self, selection=attrs.evolve(self.selection, projector=""))
        given = Path(os.path.expanduser(named))  # noqa: PTH111 (Path's raises for an unknown user)
        file = next(filter(os.path.isfile, [given.absolute(), self.path.parent / given, self.root / given]), None)
        if file is None:
            raise NotFoundError(f"There is no mmproj file at {given.absolute()}: check the path.")
        name = file.name if is_projector(file.name) and file.name not in self.selection.weights else "mmproj.gguf"
        return attrs.evolve(self, selection=attrs.evolve(self.selection, projector=name), named_projector=file)

    def contents(self) -> Contents:
        if self.selection.format == "gguf":  # The models that come and go beside it are no part of it.
            return Contents.read(self.path, self.files.copy)
        wanted = Wanted(
            is_adapter=self.selection.format == "adapter",
            with_code=any(name.endswith(".py") for name in self.selection.support),
        )
        return Contents.read(self.path, functools.partial(_defining_files, self.path, wanted, self.selection))


def read_folder(
    path: Path, wanted: Wanted, subfolders: Collection[str] = ("*",), *, is_repository: bool = False
) -> Folder:
    """For a copy of a repository, `mmproj` names one of its files. Otherwise it is a path."""
    mmproj_path = "" if is_repository else wanted.mmproj
    wanted = wanted if is_repository else attrs.evolve(wanted, mmproj="")
    if not path.exists():
        raise NotFoundError(f"There is no file or folder at {path}: check the path.")
    if path.is_dir():
        # Two levels hold any model, and spare a walk through a whole home folder that was named by mistake.
        files = [*path.glob("*"), *(file for pattern in subfolders for file in path.glob(f"{pattern}/*"))]
        names = {file.relative_to(path).as_posix() for file in files if os.path.isfile(file)}  # noqa: PTH113 (never raises)
        folder = Folder(path, Listing(str(path), names, path.joinpath, is_repository).select(wanted))
    elif is_gguf(path):
        if path.name.lower().startswith("mmproj"):
            raise ModelLoadError(f"{path} is an mmproj, and no language model: give the model's own file.")
        names = {file.name for file in path.parent.glob("*.gguf") if os.path.isfile(file)}  # noqa: PTH113
        projector = match_projector(path.name, names, is_repository=False)
        folder = Folder(path.parent, Selection("gguf", gguf_parts(path.name), [], projector))
    else:
        raise ModelLoadError(f"{path} is a file, and not a GGUF one: give the folder that holds the model.")
    for file in map(folder.root.joinpath, folder.selection.weights):
        if not file.is_file():
            raise ModelLoadError(f"{folder.root} lacks {file.name}: get every part of the model.")
        if _begins_with(file, _LFS_POINTER):
            raise ModelLoadError(f"{file} is only a Git LFS pointer: run `git lfs pull` in {folder.root}.")
    if folder.projector and not os.access(folder.projector, os.R_OK):  # Text needs none.
        folder = folder.with_mmproj(NO_PROJECTOR)
    return folder.with_mmproj(mmproj_path) if mmproj_path else folder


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
