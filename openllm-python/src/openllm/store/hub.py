"""Ask the Hugging Face Hub about a model and fetch its files, with errors that say what to do."""

import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import attrs
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, validate_repo_id

from openllm.store.download import RemoteFile, download_small_file, download_weights, file_size
from openllm.store.references import HubReference
from openllm.store.selection import Listing, Selection, Wanted
from openllm_core.exceptions import ModelLoadError, NotFoundError, OpenLLMException

_HURRIED_SECONDS = 2.0
_PATIENT_SECONDS = 20.0
_MOST_ASKED_AT_ONCE = 4
_SAID_OF_A_MISSING_MODEL = ("invalid username or password", "repository not found", "")
"""The hub answers 401 to whoever asks for a model that does not exist, as it does to a bad token."""


@attrs.frozen
class Commit:
    """One version of a repository, and the files of it that are needed."""

    reference: HubReference
    sha: str
    selection: Selection

    def download_config(self) -> Path:
        # Older GPTQ and AWQ checkpoints say only in these what they are.
        for name in {"quantize_config.json", "quant_config.json"}.intersection(self.selection.support):
            _fetch(self.reference, self.sha, name)
        return _fetch(self.reference, self.sha, "config.json")

    def download(self) -> dict[str, Path]:
        files = {name: _fetch(self.reference, self.sha, name) for name in self.selection.support}
        for name in self.selection.large_files:
            with _explained(self.reference, name):
                files[name] = download_weights(self.reference.repo_id, self.sha, name)
        return files


@attrs.frozen
class Repository:
    """A look into one commit, which downloads no weights."""

    repo_id: str
    sha: str

    @property
    def _reference(self) -> HubReference:
        return HubReference(self.repo_id, self.sha)

    def listing(self) -> Listing:
        with _explained(self._reference):
            info = _ask(self._reference, timeout=_PATIENT_SECONDS)
            return Listing(self.repo_id, {file["rfilename"] for file in info.get("siblings") or []}, self.fetch)

    def fetch(self, name: str) -> Path:
        return _fetch(self._reference, self.sha, name)

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        def size(name: str) -> int:
            with _explained(self._reference, name):
                return file_size(self.repo_id, self.sha, name)

        with ThreadPoolExecutor(_MOST_ASKED_AT_ONCE) as pool:
            return dict(zip(names, pool.map(size, names), strict=True))

    def open(self, file: Path) -> io.BufferedReader:
        name = file.as_posix()
        return io.BufferedReader(RemoteFile(self.repo_id, self.sha, name, lambda: _explained(self._reference, name)))


def look_up(reference: HubReference, wanted: Wanted, *, is_hurried: bool) -> Commit:
    """Whoever has a stored copy to fall back on may be hurried, and then does not wait for a busy hub."""
    with _explained(reference):
        info = _ask_in_a_hurry(reference) if is_hurried else _ask(reference, timeout=_PATIENT_SECONDS)
        sha, names = str(info["sha"]), {file["rfilename"] for file in info.get("siblings") or []}
        listing = Listing(reference.repo_id, names, lambda name: _fetch(reference, sha, name), is_repository=True)
        return Commit(reference, sha, listing.select(wanted))


def _ask(reference: HubReference, **options: Any) -> Any:
    """`HfApi.model_info` asks the same, but gives up at the first 429 or 503."""
    validate_repo_id(reference.repo_id)
    url = f"{constants.ENDPOINT}/api/models/{reference.repo_id}"
    if reference.revision:
        url += f"/revision/{quote(reference.revision, safe='')}"
    response = http_backoff("GET", url, headers=build_hf_headers(), retry_on_exceptions=(), **options)
    hf_raise_for_status(response)
    return response.json()


def _ask_in_a_hurry(reference: HubReference) -> Any:
    """In a thread, because the client's timeout does not cover a name server that never answers."""
    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(_ask(reference, timeout=_HURRIED_SECONDS, retry_on_status_codes=()))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="openllm-hub", daemon=True).start()
    return answer.result(_HURRIED_SECONDS)


def _fetch(reference: HubReference, sha: str, name: str) -> Path:
    with _explained(reference, name):
        return download_small_file(reference.repo_id, sha, name)


@contextlib.contextmanager
def _explained(reference: HubReference, file: str | None = None) -> Iterator[None]:
    try:
        yield
    except OpenLLMException:
        raise
    except errors.HFValidationError as error:
        raise _not_found(reference.repo_id) from error
    except Exception as error:
        # For a file, the client reports most answers as a want of network, and keeps the answer as the cause.
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError):
            raise _refusal(cause, reference, file) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise  # the disk's trouble, not the hub's
        text = str(cause).strip().partition("\n")[0] or "no answer in time"
        raise ModelLoadError(
            f"Could not get {reference} from {constants.ENDPOINT} ({text}): check the network, or give a local folder."
        ) from error


def _refusal(error: errors.HfHubHTTPError, reference: HubReference, file: str | None) -> OpenLLMException:
    """In the hub's own words, where it has any."""
    repo_id, status = reference.repo_id, error.response.status_code
    reason = " ".join((error.server_message or "").split())[:300].rstrip(".")
    answer = f"{status}: {reason or error.response.reason_phrase}"
    what = f"{file} of {repo_id}" if file else repo_id
    if isinstance(error, errors.GatedRepoError):
        cure = f"accept its terms at {constants.ENDPOINT}/{repo_id}, then set HF_TOKEN to your token"
        return ModelLoadError(f"{repo_id} is gated: {cure}. The hub answered {answer}.")
    if isinstance(error, errors.RevisionNotFoundError):
        cure = "give a branch, a tag or a commit on the hub"
        return NotFoundError(f"{repo_id} has no revision {reference.revision!r}: {cure}.")
    if not file and (status == 404 or (status == 401 and reason.lower() in _SAID_OF_A_MISSING_MODEL)):
        return _not_found(repo_id)
    if status == 401:
        return ModelLoadError(f"The hub refuses {what} ({answer}): set HF_TOKEN to a valid token, or log in again.")
    if status == 403:
        kind = ModelLoadError if file else NotFoundError
        return kind(f"The hub refuses {what} ({answer}): check that your token and any proxy allow it.")
    return ModelLoadError(f"The hub could not give {what} ({answer}): try again later.")


def _not_found(repo_id: str) -> NotFoundError:
    return NotFoundError(
        f"There is no model {repo_id} on the hub, and no folder {Path(repo_id).absolute()}: "
        "check the spelling, or set HF_TOKEN if it is private."
    )
