"""Downloads a hub model into the store for a client, and tells how far it is."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from openllm import store
from openllm.server.catalog.offers import plain_name
from openllm.store.progress import Progress, watching_downloads
from openllm.store.references import HubReference, parse_reference
from openllm_core.exceptions import ValidationError

_REPORT_SECONDS = 0.1
_threads = ThreadPoolExecutor(2, thread_name_prefix="openllm-pull")
"""Further pulls wait. In the event loop's own pool they would hold up loads."""


class _Abandoned(BaseException):
    """No `Exception`, which the download would take for the network's trouble, and try again."""


def checked_hub_id(text: str) -> str:
    """A client must not reach this machine's folders, nor Ollama's, by naming them."""
    model_id = plain_name(text.strip())
    with contextlib.suppress(ValidationError, ValueError, OSError):
        if isinstance(reference := parse_reference(model_id), HubReference) and "/" in reference.repo_id:
            return model_id
    raise ValidationError(
        f"{text[:200]!r} is not a Hugging Face id: give ORG/NAME, or ORG/NAME:Q4_K_M for a GGUF file.", param="model"
    )


async def pull(hub_id: str) -> AsyncGenerator[Progress, None]:
    """Closing it ends the download, and a later one goes on from there."""
    latest: dict[str, Progress] = {}
    abandoned = threading.Event()

    def note(progress: Progress) -> None:
        if abandoned.is_set():
            raise _Abandoned
        latest[progress.file] = progress

    def download() -> None:
        with contextlib.suppress(_Abandoned), watching_downloads(note):
            store.import_model(hub_id)

    work = asyncio.wrap_future(_threads.submit(download))
    try:
        while not work.done() or latest:
            await asyncio.wait([work], timeout=_REPORT_SECONDS)
            for file in list(latest):
                yield latest.pop(file)
        work.result()
    finally:
        abandoned.set()
        work.cancel()
