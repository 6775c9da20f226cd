"""A model in a folder or a file of the user's. Nothing is ever written there."""

import hashlib
import os
from pathlib import Path

import attrs

from openllm.store.selection import Listing, Selection, Wanted, gguf_stem
from openllm.store.tags import tag_name
from openllm_core.exceptions import ModelLoadError, NotFoundError

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 4096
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
    def files(self) -> dict[str, Path]:
        return {name: self.root / name for name in self.selection.names}

    @property
    def tag_name(self) -> str:
        return tag_name(self.selection.format, gguf_stem(self.path.name), identity=str(self.path))

    def fingerprint(self) -> str:
        """Changes with the files, without reading gigabytes. The samples are for tools that reset a file's time."""
        digest = hashlib.sha256()
        for name, file in self.files.items():
            status = file.stat()
            digest.update(os.fsencode(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0"))
            with file.open("rb") as stream:
                for offset in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _NUM_SAMPLES)):
                    stream.seek(offset)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def read_folder(path: Path, wanted: Wanted) -> Folder:
    if not path.exists():
        raise NotFoundError(f"There is no file or folder at {path}: check the path.")
    if path.is_dir():
        root = path
    elif path.suffix == ".gguf":
        root, wanted = path.parent, attrs.evolve(wanted, quant=path.name)
    else:
        raise ModelLoadError(f"{path} is a file, and not a .gguf one: give the folder that holds the model.")
    # Two levels hold any model, and spare a walk through a whole home folder that was named by mistake.
    files = [*root.glob("*"), *root.glob("*/*")] if root == path else root.glob("*.gguf")
    names = {file.relative_to(root).as_posix() for file in files if os.path.isfile(file)}  # noqa: PTH113 (never raises)
    folder = Folder(root, Listing(str(path), names, root.joinpath).select(wanted))
    for name in folder.selection.weights:
        with (root / name).open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelLoadError(f"{root / name} is only a Git LFS pointer: run `git lfs pull` in {root}.")
    return folder
