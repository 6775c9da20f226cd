"""Entries whose weights are hard links to a user's files, as OpenLLM 1.0 made them.

Such an entry has no hash of its weights. It has their inodes and times, and a fingerprint of the user's folder: each
file's name, size and time, and 16 samples of its bytes.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from openllm.store.folders import read_folder
from openllm.store.marker import Marker
from openllm.store.selection import Wanted

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 4096


def linked_files(root: Path, marker: Marker) -> list[Path]:
    statuses = {name: (root / name).stat() for name in marker.shared}
    return [
        root / name
        for name, status in statuses.items()
        if status.st_nlink > 1 or status.st_ino == marker.shared[name][0]
    ]


def is_as_imported(root: Path, marker: Marker, format: str) -> bool:
    """Whether the linked weights hold what they held, as far as the entry can tell."""
    if not linked_files(root, marker):
        return True
    # The fingerprint took in the times of the small files too, which only the user's folder still has.
    originals = [Path(marker.model_id, name) for name in marker.sizes if name not in marker.shared]
    statuses = {file: file.stat() for file in originals if file.is_file()}
    times = {file.relative_to(marker.model_id).as_posix(): status.st_mtime_ns for file, status in statuses.items()}
    times |= {name: modified for name, (_, modified) in marker.shared.items()}
    if len(statuses) == len(originals):
        if _fingerprint(root, marker, format, times) == marker.fingerprint:
            return True
        # What a hook stored need not have come from the folder that its id names.
        if format != "custom" and all(status.st_ctime < marker.created for status in statuses.values()):
            return False
    return not _has_new_times(root, marker)


def _has_new_times(root: Path, marker: Marker) -> bool:
    statuses = [((root / name).stat(), *then) for name, then in marker.shared.items()]
    return any(status.st_ino == inode and status.st_mtime_ns != modified for status, inode, modified in statuses)


def _fingerprint(root: Path, marker: Marker, format: str, times: Mapping[str, int]) -> str:
    wanted = Wanted(is_adapter=format == "adapter", with_code=True)
    names = sorted(times) if marker.main_file else read_folder(root, wanted).selection.names
    digest = hashlib.sha256()
    for name in filter(times.__contains__, names):
        size = marker.sizes[name]
        digest.update(os.fsencode(f"{name}\0{size}\0{times[name]}\0"))
        with (root / name).open("rb") as stream:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
