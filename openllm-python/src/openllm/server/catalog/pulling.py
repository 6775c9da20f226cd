"""Downloads a hub model into the store for a client, and tells how far it is."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor

from openllm import store
from openllm.store.progress import Progress, watching_downloads

_REPORT_SECONDS = 0.1
_threads = ThreadPoolExecutor(2, thread_name_prefix="openllm-pull")
"""Further pulls wait. In the event loop's own pool they would hold up loads."""


class _Abandoned(BaseException):
    """No `Exception`, which the download would take for the network's trouble, and try again."""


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
