"""Download a weight file into the hub client's cache, going on from where any earlier try stopped.

The client itself resumes only within one call: after Ctrl-C it starts a file of many gigabytes again.
"""

import hashlib
import logging
import re
import shutil
import time
from pathlib import Path

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import are_progress_bars_disabled, build_hf_headers, hf_raise_for_status
from tqdm import tqdm

from openllm.store import hub_cache
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_MAX_FRUITLESS_TRIES = 3
_SHA256 = re.compile(r"[0-9a-f]{64}")


def download_blob(repo_id: str, commit: str, name: str) -> None:
    """Fetch a large file's blob. The client then finds it there, and only links it into the snapshot."""
    url = huggingface_hub.hf_hub_url(repo_id, name, revision=commit)
    metadata = huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    digest, size = metadata.etag or "", metadata.size
    if not size or not _SHA256.fullmatch(digest):
        return  # a small file, which lies in Git itself
    blob = hub_cache.repo_dir(repo_id) / "blobs" / digest
    lock = blob.parents[2] / ".locks" / blob.parents[1].name / f"{digest}.lock"  # the client's own lock for it
    for folder in (blob.parent, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if blob.exists():
            return
        partial = hub_cache.partial_path(blob)
        partial.touch()
        hub_cache.record_download(repo_id, blob)
        _check_room(partial, size, f"{name} of {repo_id}")
        if size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            return  # the hub serves such a file only through the client's Xet protocol
        logger.info("Downloading %s of %s (%s)", name, repo_id, _in_units(size))
        _complete(url, partial, size, name)
        with partial.open("rb") as stream:
            is_sound = hashlib.file_digest(stream, "sha256").hexdigest() == digest
        if not is_sound:
            partial.unlink()
            raise ModelLoadError(f"{name} of {repo_id} arrived damaged, and was discarded: try again.")
        partial.replace(blob)


def _check_room(partial: Path, size: int, what: str) -> None:
    needed, free = size - partial.stat().st_size, shutil.disk_usage(partial.parent).free
    if needed > free:
        raise ModelLoadError(
            f"{what} needs {_in_units(needed)}, but {constants.HF_HUB_CACHE} has {_in_units(free)} free: "
            "run `openllm prune`, or set HF_HOME and BENTOML_HOME to a larger disk."
        )


def _complete(url: str, partial: Path, size: int, name: str) -> None:
    """Ask for the rest again and again, for as long as that brings something."""
    num_fruitless = 0
    hidden = are_progress_bars_disabled() or None  # None shows it only on a terminal
    with tqdm(desc=name, total=size, initial=partial.stat().st_size, unit="B", unit_scale=True, disable=hidden) as bar:
        while (start := partial.stat().st_size) < size:
            try:
                _append_rest(url, partial, start, bar)
                failure: Exception = ConnectionError("the reply ended early")
            except HfHubHTTPError as error:
                if error.response.status_code < 500 and error.response.status_code != 429:
                    raise
                failure = error
            except OSError:  # the disk's trouble, not the network's
                raise
            except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
                failure = error
            num_fruitless = 0 if partial.stat().st_size > start else num_fruitless + 1
            if num_fruitless == _MAX_FRUITLESS_TRIES:
                cause = str(failure).partition("\n")[0]
                raise ModelLoadError(f"The download of {name} broke off ({cause}): try again to resume.") from failure
            time.sleep(num_fruitless / 2)


def _append_rest(url: str, partial: Path, start: int, bar: tqdm) -> None:
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    with huggingface_hub.get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        is_whole_file = response.status_code != 206  # a mirror may ignore the range
        bar.update(-start if is_whole_file else 0)
        with partial.open("wb" if is_whole_file else "ab") as stream:
            for piece in response.iter_bytes():
                bar.update(stream.write(piece))


def _in_units(num_bytes: int) -> str:
    return str(tqdm.format_sizeof(num_bytes, "B"))
