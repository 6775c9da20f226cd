"""Entries whose weights are hard links to a user's files, as OpenLLM 1.0 made them.

Such an entry has no hash of its weights. It has their inodes and times, and a fingerprint of the user's folder: each
file's name, size and time, and 16 samples of its bytes.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from openllm.store.folders import read_folder
from openllm.store.selection import Wanted

if TYPE_CHECKING:
    from openllm.store.entries import Entry

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 4096


def linked_files(entry: "Entry") -> list[Path]:
    statuses = {name: (entry.root / name).stat() for name in entry.marker.shared}
    return [
        entry.root / name
        for name, status in statuses.items()
        if status.st_nlink > 1 or status.st_ino == entry.marker.shared[name][0]
    ]


def is_as_imported(entry: "Entry") -> bool:
    """Whether the linked weights hold what they held, as far as the entry can tell."""
    marker = entry.marker
    if not linked_files(entry):
        return True
    # The fingerprint took in the times of the small files too, which only the user's folder still has.
    originals = [Path(marker.model_id, name) for name in marker.sizes if name not in marker.shared]
    statuses = {file: file.stat() for file in originals if file.is_file()}
    times = {file.relative_to(marker.model_id).as_posix(): status.st_mtime_ns for file, status in statuses.items()}
    times |= {name: modified for name, (_, modified) in marker.shared.items()}
    if len(statuses) == len(originals):
        if _fingerprint(entry, times) == marker.fingerprint:
            return True
        # What a hook stored need not have come from the folder that its id names.
        if entry.format != "custom" and all(status.st_ctime < marker.created for status in statuses.values()):
            return False
    return not _has_new_times(entry)


def _has_new_times(entry: "Entry") -> bool:
    statuses = [((entry.root / name).stat(), *then) for name, then in entry.marker.shared.items()]
    return any(status.st_ino == inode and status.st_mtime_ns != modified for status, inode, modified in statuses)


def _fingerprint(entry: "Entry", times: Mapping[str, int]) -> str:
    wanted = Wanted(is_adapter=entry.format == "adapter", with_code=True)
    names = sorted(times) if entry.marker.main_file else read_folder(entry.root, wanted).selection.names
    digest = hashlib.sha256()
    for name in filter(times.__contains__, names):
        size = entry.marker.sizes[name]
        digest.update(os.fsencode(f"{name}\0{size}\0{times[name]}\0"))
        with (entry.root / name).open("rb") as stream:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
