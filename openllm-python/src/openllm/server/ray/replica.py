"""A replica: one copy of the model in a Ray actor, which runs the routes for the front."""

import asyncio
import contextlib
import gc
import itertools
import json
import logging
import os
import re
import time
import uuid
from collections.abc import AsyncIterator, Sequence

import psutil
import ray
from filelock import FileLock, Timeout
from starlette.types import Message

from openllm.llm.llm import LLM
from openllm.machine.devices import Placement, detect_machine
from openllm.patches import bind_ray_replica_to
from openllm.server import metrics
from openllm.server.access import new_record
from openllm.server.addresses import is_loopback
from openllm.server.catalog.catalog import Catalog
from openllm.server.http import ndjson, sse
from openllm.server.http.app import create_router
from openllm.server.logs import configure_logging
from openllm.server.process.channel import one_line
from openllm.server.process.loading import load_llm
from openllm.server.process.supervisor import Loaded
from openllm.server.ray.messages import Brief, Call, Ending, Report
from openllm_core import exceptions

logger = logging.getLogger("openllm.server")

_LOAD_FAILURE = re.compile(r'\{"kind": "\w+", "error": ".*"\}')


class Replica:
    _catalog: Catalog

    async def __init__(self, brief: Brief) -> None:  # type: ignore[misc]  # Ray awaits it.
        self._id = uuid.uuid4().hex
        try:
            if is_loopback(host := ray.util.get_node_ip_address()):
                bind_ray_replica_to(host)
            brief.adopt()
            configure_logging(debug=brief.settings.server.debug)
            # On another thread, so that Ray can stop a replica that is still loading.
            llm = await asyncio.to_thread(self._load, brief)
        except Exception as error:
            logger.debug("The model did not load.", exc_info=error)
            raise RuntimeError(json.dumps({"kind": type(error).__name__, "error": one_line(error)})) from None
        self._catalog = Catalog.of_one(llm, brief.settings.server)
        self._app = create_router(lambda: self._catalog)
        gc.freeze()

    async def __del__(self) -> None:
        """Ray awaits this once the replica's requests have ended."""
        if catalog := vars(self).pop("_catalog", None):
            await asyncio.to_thread(catalog.close)

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this."""
        if not self._catalog.is_ready:
            raise RuntimeError("The engine has failed.")

    async def describe(self) -> Loaded:
        return self._catalog.summary

    async def image_room(self) -> int:
        return self._catalog.image_room

    async def report(self) -> Report:
        self._catalog.sample()
        return Report(self._id, list(metrics.all_workers().collect()))

    async def answer(self, call: Call) -> AsyncIterator[bytes | Ending]:
        """Cancelling this ends the work."""
        scope, io = dict(call.scope), _AsgiIo(call.body)
        record = new_record(scope, call.id)
        record.caller = call.caller
        work = asyncio.ensure_future(self._app(scope, io.receive, io.send))
        work.add_done_callback(lambda _: io.has_news.set())
        try:
            while not work.done():
                await io.has_news.wait()
                io.has_news.clear()
                # Each item costs a call between processes, so events that have piled up go as one.
                if io.is_stream and not work.done():
                    yield io.take_output()
            await work
        finally:
            work.cancel()
        failure = record.failure
        yield Ending(
            status=io.status,
            headers=io.headers,
            body=io.take_output(),
            failure=None if failure is None else (failure.status, failure.code, failure.message),
            model=record.model,
            usage=record.usage,
            report=await self.report(),
        )

    def _load(self, brief: Brief) -> LLM:
        placement = self._take_seat(brief) if brief.seats else _placement_by_ray(brief)
        if placement.cores and hasattr(os, "sched_setaffinity"):
            for thread in psutil.Process().threads():  # Ray's have started already, and will start others.
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, placement.cores)
        return load_llm(brief.settings, placement)

    def _take_seat(self, brief: Brief) -> Placement:
        """The lock lasts as long as the process, so a replacement gets the share of the replica that died."""
        for path in itertools.cycle(brief.seats):
            self._seat = FileLock(path, thread_local=False)
            with contextlib.suppress(Timeout):
                self._seat.acquire(blocking=False)
                break
            time.sleep(0.05)
        return brief.seats[path]


def load_failure_in(text: str) -> Exception | None:
    """What a replica raised as it loaded. Ray hands it on only within the text of a traceback."""
    if (found := _LOAD_FAILURE.search(text)) is None:
        return None
    report = json.loads(found[0])
    error: Exception = getattr(exceptions, report["kind"], exceptions.ModelLoadError)(report["error"])
    return error


class _AsgiIo:
    """The server's end of one ASGI request."""

    def __init__(self, body: bytes) -> None:
        self._input: asyncio.Queue[Message] = asyncio.Queue()
        self._input.put_nowait({"type": "http.request", "body": body})
        self._output: list[bytes] = []
        self.has_news = asyncio.Event()
        self.status = 500
        self.headers: Sequence[tuple[bytes, bytes]] = ()
        self.is_stream = False

    async def receive(self) -> Message:
        return await self._input.get()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], message["headers"]
            content_type = dict(self.headers).get(b"content-type", b"").decode()
            self.is_stream = content_type in (sse.FORMAT.content_type, ndjson.FORMAT.content_type)
        else:
            self._output.append(message.get("body", b""))
        self.has_news.set()

    def take_output(self) -> bytes:
        output, self._output = self._output, []
        return b"".join(output)


def _placement_by_ray(brief: Brief) -> Placement:
    if not brief.reservation.num_gpus:
        return Placement(num_threads=brief.reservation.num_cpus)
    machine = detect_machine()  # Ray has hidden the other GPUs.
    return Placement(num_threads=brief.reservation.num_cpus, gpus=machine.gpus, gpu_variable=machine.gpu_variable)
