"""Ask the Hugging Face Hub about a model and fetch its files, with errors that say what to do."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import huggingface_hub
from huggingface_hub import constants, errors
from tqdm import tqdm

from openllm.store import hub_cache
from openllm.store.download import download_blob
from openllm.store.references import HubReference
from openllm.store.selection import Listing, Selection, Wanted
from openllm_core.exceptions import ModelLoadError, NotFoundError, OpenLLMException


class _NoProgress(tqdm):  # type: ignore[misc]
    """For the small files, whose bars would be over before they were seen."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@attrs.frozen
class Commit:
    """One version of a repository, and the files of it that are needed."""

    reference: HubReference
    sha: str
    selection: Selection

    def download_config(self) -> Path:
        with _explained(self.reference):
            # Older GPTQ and AWQ checkpoints say only in these what they are.
            for name in {"quantize_config.json", "quant_config.json"}.intersection(self.selection.support):
                _fetch(self.reference.repo_id, self.sha, name)
            return _fetch(self.reference.repo_id, self.sha, "config.json")

    def download(self) -> dict[str, Path]:
        """The weights come last, so a snapshot in the cache that has them has all the rest."""
        repo_id = self.reference.repo_id
        with _explained(self.reference):
            files = {name: _fetch(repo_id, self.sha, name) for name in self.selection.support}
            for name in self.selection.weights:
                if not (hub_cache.repo_dir(repo_id) / "snapshots" / self.sha / name).exists():
                    download_blob(repo_id, self.sha, name)
                files[name] = _fetch(repo_id, self.sha, name)
        hub_cache.note_revision(repo_id, self.reference.revision or "main", self.sha)
        return files


def look_up(reference: HubReference, wanted: Wanted, timeout: float) -> Commit:
    with _explained(reference):
        info = _model_info(reference, timeout)
        sha, names = str(info.sha), {file.rfilename for file in info.siblings or []}
        listing = Listing(reference.repo_id, names, lambda name: _fetch(reference.repo_id, sha, name))
        return Commit(reference, sha, listing.select(wanted))


def _model_info(reference: HubReference, timeout: float) -> huggingface_hub.ModelInfo:
    """Ask in a thread, because the client's timeout does not cover a name server that never answers."""
    answer: Future[huggingface_hub.ModelInfo] = Future()

    def ask() -> None:
        try:
            api = huggingface_hub.HfApi()
            answer.set_result(api.model_info(reference.repo_id, revision=reference.revision, timeout=timeout))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="openllm-hub", daemon=True).start()
    return answer.result(timeout)


def _fetch(repo_id: str, sha: str, name: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo_id, name, revision=sha, tqdm_class=_NoProgress))


@contextlib.contextmanager
def _explained(reference: HubReference) -> Iterator[None]:
    repo_id = reference.repo_id
    try:
        yield
    except OpenLLMException:
        raise
    except errors.GatedRepoError as error:
        raise ModelLoadError(
            f"{repo_id} is gated: accept its terms at {constants.ENDPOINT}/{repo_id}, then set HF_TOKEN to your token."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(
            f"{repo_id} has no revision {reference.revision!r}: give a branch, a tag or a commit on the hub."
        ) from error
    except Exception as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise NotFoundError(_not_found(repo_id, is_refused=status == 403)) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise  # the disk's trouble, not the hub's
        cause = str(error).strip().partition("\n")[0] or "no answer in time"
        raise ModelLoadError(
            f"Could not get {reference} from {constants.ENDPOINT} ({cause}): check the network, or give a local folder."
        ) from error


def _not_found(repo_id: str, *, is_refused: bool) -> str:
    if is_refused:
        return f"The hub refuses {repo_id}: check the spelling, and that your token and proxy allow it."
    return (
        f"There is no model {repo_id} on the hub, and no folder {Path(repo_id).absolute()}: "
        "check the spelling, or set HF_TOKEN if it is private."
    )
