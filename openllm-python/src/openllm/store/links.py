"""Entries whose weights are hard links to a user's files, as OpenLLM 1.0 made them.

Such an entry has no hash of its weights. It has their inodes and times, and a fingerprint of the user's folder: each
file's name, size and time, and 16 samples of its bytes.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from openllm.store.contents import hash_file
from openllm.store.folders import read_folder
from openllm.store.marker import MARKER, Marker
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
        if format != "custom" and _has_original_times(root, marker, statuses):
            return False
    return not _has_new_times(root, marker)


def _has_original_times(root: Path, marker: Marker, statuses: Mapping[Path, os.stat_result]) -> bool:
    """Whether the small files have the times that the fingerprint took in, so that a mismatch is the weights'."""
    folder = Path(marker.model_id)
    # Renaming a folder leaves its files' times alone, so an older one may have taken this name since.
    if not any((folder / name).is_file() and (folder / name).samefile(root / name) for name in marker.shared):
        return False
    # The marker was written last. Weights whose inodes are no newer have not been written to.
    sealed = (root / MARKER).stat().st_mtime_ns
    if all(file.stat().st_ctime_ns <= sealed for file in linked_files(root, marker)) and os.name != "nt":
        return False
    weights_times = {modified for _, modified in marker.shared.values()}

    def has_its_time(file: Path, status: os.stat_result) -> bool:
        if status.st_mtime_ns in weights_times:  # Some tools give one fixed time to every file of every version.
            return True
        is_old = min(status.st_ctime, status.st_mtime) < marker.created
        return is_old and hash_file(file) == hash_file(root / file.relative_to(folder))

    return all(has_its_time(file, status) for file, status in statuses.items())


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
