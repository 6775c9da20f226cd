"""Copy a file so that no write to the original reaches the copy."""

import contextlib
import errno
import os
import shutil
import sys
from pathlib import Path

from openllm_core.backend import Reading

_FICLONE = 0x40049409


def copy_file(source: Path, target: Path, reading: Reading = contextlib.nullcontext) -> None:
    """`target` appears whole or not at all, in place of any file of that name. `source` is read within `reading`."""
    draft = draft_of(target)
    try:
        with reading():
            if not _clone(source, draft):
                if source.stat().st_size > shutil.disk_usage(target.parent).free:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(target))
                shutil.copyfile(source, draft)
        with draft.open("r+b") as stream:
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def draft_of(target: Path) -> Path:
    """What a killed copy leaves, and the next one writes over."""
    return target.with_name(".openllm.draft")


def _clone(source: Path, target: Path) -> bool:
    """On Btrfs, XFS and ZFS, two files can share their blocks until one of them is written to."""
    if sys.platform == "linux":
        import fcntl

        with source.open("rb") as original, target.open("wb") as clone, contextlib.suppress(OSError):
            fcntl.ioctl(clone, _FICLONE, original.fileno())
            return True
    return False
