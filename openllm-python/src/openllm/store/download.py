"""Download the files of a commit.

The hub client fetches the small ones. We fetch the weights, with its waiting and retrying, because it resumes only
within one call: after Ctrl-C it starts a file of many gigabytes again.
"""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import are_progress_bars_disabled, build_hf_headers, hf_raise_for_status, http_stream_backoff
from tqdm import tqdm

from openllm.store import hub_cache, layout
from openllm.store.progress import report_progress
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_MAX_FRUITLESS_TRIES = 3
_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 8)
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _NoProgress(tqdm):  # type: ignore[misc]
    """For the small files, whose bars would be over before they were seen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def download_small_file(repo_id: str, commit: str, name: str) -> Path:
    """Into the shared cache. Asking for a commit moves none of the branches that other programs follow there."""
    return _by_client(repo_id, commit, name, tqdm_class=_NoProgress)


def download_weights(repo_id: str, commit: str, name: str) -> Path:
    """Into our own folder, going on from where any earlier try stopped, unless the shared cache has them."""
    if (cached := hub_cache.repo_dir(repo_id) / "snapshots" / commit / name).is_file():
        return cached
    url = huggingface_hub.hf_hub_url(repo_id, name, revision=commit)
    metadata = huggingface_hub.get_hf_file_metadata(
        url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, retry_on_errors=True
    )
    # A small file lies in Git itself, and has no SHA-256.
    digest, size = metadata.etag if _SHA256.fullmatch(metadata.etag or "") else None, metadata.size
    blob = hub_cache.own_dir(repo_id) / (digest or hashlib.sha256(f"{commit}/{name}".encode()).hexdigest())
    for folder in (blob.parent, layout.locks_dir()):
        folder.mkdir(parents=True, exist_ok=True)
    with FileLock(layout.locks_dir() / f"{blob.name}.lock"):
        for found in (blob, hub_cache.repo_dir(repo_id) / "blobs" / blob.name):
            if found.is_file() and size in (None, found.stat().st_size):
                return found
        partial = blob.with_suffix(".incomplete")
        partial.touch()
        _check_room(partial, size or 0, f"{name} of {repo_id}")
        logger.info("Downloading %s of %s (%s)", name, repo_id, _in_units(size or 0))
        report_progress(name, partial.stat().st_size, size or 0)
        if size and size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            _complete(url, partial, size, name)
        else:  # The hub serves a larger file only through the client's Xet protocol.
            _by_client(repo_id, commit, name, local_dir=blob.with_suffix(".client")).replace(partial)
            shutil.rmtree(blob.with_suffix(".client"))
        report_progress(name, partial.stat().st_size, partial.stat().st_size)
        with partial.open("rb") as stream:
            is_sound = digest in (None, hashlib.file_digest(stream, "sha256").hexdigest())
        if not is_sound:
            partial.unlink()
            raise ModelLoadError(f"{name} of {repo_id} arrived damaged, and was discarded: try again.")
        return partial.replace(blob)


def _by_client(repo_id: str, commit: str, name: str, **options: Any) -> Path:
    """The client waits out a 408 or a 429 anywhere, but a server's fault only as it asks about the file."""
    waits = iter(_SECONDS_BETWEEN_TRIES)
    while True:
        try:
            return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=commit, **options))
        except HfHubHTTPError as error:
            if error.response.status_code < 500 or (seconds := next(waits, None)) is None:
                raise
            asked = error.response.headers.get("Retry-After", "")
            time.sleep(int(asked) if asked.isdecimal() else seconds)


def _check_room(partial: Path, size: int, what: str) -> None:
    needed, free = size - partial.stat().st_size, shutil.disk_usage(partial.parent).free
    if needed > free:
        raise ModelLoadError(
            f"{what} needs {_in_units(needed)}, but {layout.home()} has {_in_units(free)} free: "
            "run `openllm prune`, or set BENTOML_HOME to a larger disk."
        )


def _complete(url: str, partial: Path, size: int, name: str) -> None:
    """Ask for the rest again and again, for as long as that brings something."""
    num_fruitless = 0
    hidden = are_progress_bars_disabled() or None  # None shows it only on a terminal
    with tqdm(desc=name, total=size, initial=partial.stat().st_size, unit="B", unit_scale=True, disable=hidden) as bar:
        while (start := partial.stat().st_size) < size:
            try:
                _append_rest(url, partial, start, bar, lambda completed: report_progress(name, completed, size))
                failure: Exception = ConnectionError("the reply ended early")
            except (HfHubHTTPError, OSError):  # the hub's last word, or the disk's trouble
                raise
            except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
                failure = error
            num_fruitless = 0 if partial.stat().st_size > start else num_fruitless + 1
            if num_fruitless == _MAX_FRUITLESS_TRIES:
                cause = str(failure).partition("\n")[0]
                raise ModelLoadError(f"The download of {name} broke off ({cause}): try again to resume.") from failure
            time.sleep(num_fruitless / 2)


def _append_rest(url: str, partial: Path, start: int, bar: tqdm, report: Callable[[int], None]) -> None:
    headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff(
        "GET", url, headers=headers, follow_redirects=True, timeout=timeout, retry_on_exceptions=()
    ) as response:
        hf_raise_for_status(response)
        is_whole_file = response.status_code != 206  # a mirror may ignore the range
        bar.update(-start if is_whole_file else 0)
        with partial.open("wb" if is_whole_file else "ab") as stream:
            for piece in response.iter_bytes():
                bar.update(stream.write(piece))
                report(stream.tell())


def _in_units(num_bytes: int) -> str:
    return str(tqdm.format_sizeof(num_bytes, "B"))
