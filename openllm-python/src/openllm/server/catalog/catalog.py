"""The models of one server. It lends them to requests, and loads and unloads them as `Admission` decides."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakKeyDictionary

import psutil

from openllm.embedding import Kind
from openllm.llm.llm import LLM
from openllm.server import images, metrics
from openllm.server.catalog import loading, pulling
from openllm.server.catalog.admission import Admission, Ticket
from openllm.server.catalog.offers import Choice, OfferedModel, Offers, offer_of
from openllm.server.errors import Failure
from openllm.server.process.channel import one_line
from openllm.server.process.supervisor import Loaded
from openllm.server.response_store import ResponseStore
from openllm.server.served import ServedModel
from openllm.settings import CatalogSettings, ServerSettings
from openllm.store.progress import Progress
from openllm.store.pruning import plan_pruning
from openllm.store.references import checked_hub_id
from openllm_core.exceptions import NotFoundError, OpenLLMException, UnsupportedError, ValidationError

logger = logging.getLogger("openllm.server")

RETRY_SECONDS = 5.0
"""For so long a failed load is not tried again, since each try may send other models away."""
_LINGER_SECONDS = 1.0
"""A model's last request may still be sending its reply when the model leaves, and holds its tokenizer until then."""
_FOR_EVER = timedelta(days=36500).total_seconds()

ModelTicket = Ticket[OfferedModel]


class ModelStatus(NamedTuple):
    model: OfferedModel
    state: Literal["stored", "loading", "loaded"] = "stored"
    memory: int = 0
    expires_at: datetime | None = None
    """If no further request comes. None if it stays."""
    num_running: int = 0
    num_waiting: int = 0
    is_leaving: bool = False
    problem: str | None = None
    """Why it cannot be loaded, if that is known without trying."""


class Catalog:
    """For one event loop."""

    def __init__(
        self,
        offers: Offers,
        server: ServerSettings,
        settings: CatalogSettings,
        find_offers: Callable[[], Offers] | None = None,
    ) -> None:
        """`find_offers` looks again, and may block. Without it the models neither change nor leave."""
        self.offers = offers
        self.timeout = server.server_timeout
        self.image_caps = images.caps_of(server)
        self.responses = ResponseStore()
        self._allows_pull = settings.allow_pull
        self._find_offers = find_offers
        self._admission = Admission[OfferedModel](settings.memory_budget or math.inf, settings.max_wait)
        self._served: dict[OfferedModel, ServedModel] = {}
        self._answers: dict[ModelTicket, asyncio.Future[ServedModel]] = {}
        self._departures: dict[OfferedModel, asyncio.Event] = {}
        self._failures = WeakKeyDictionary[OfferedModel, tuple[float, str]]()
        self._doomed_tags: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._survey_lock = asyncio.Lock()
        self._survey_time = -math.inf
        metrics.BUDGET.set(settings.memory_budget or 0)

    @classmethod
    def of_one(cls, llm: LLM, server: ServerSettings) -> Self:
        """That of `start`, whose model is loaded already and stays."""
        model = offer_of(llm, server.served_model_name)
        catalog = cls(Offers([model]), server, CatalogSettings())
        catalog._take_in(model, llm)
        return catalog

    def close(self) -> None:
        for served in list(self._served.values()):
            served.llm.close()

    # What it has

    @property
    def is_ready(self) -> bool:
        """Where models come and go, one whose engine has failed is simply loaded again."""
        return self._find_offers is not None or all(served.is_healthy for served in self._served.values())

    @property
    def image_room(self) -> int:
        """What images may add to a body, before it is known which model it names."""
        may_see = self._find_offers is not None or any(served.takes_images for served in self._served.values())
        return images.body_room(self.image_caps) if may_see else 0

    @property
    def summary(self) -> Loaded:
        """For the words with which the server starts."""
        models = self.offers.models
        if self._find_offers is None:
            return Loaded(models[0].name, models[0].kind == "generates")
        return Loaded(f"{len(models)} model{'s' * (len(models) != 1)}", generates=True)

    async def find(self, name: str | None, kind: Kind | None = None) -> Choice:
        """The store is looked at again unless the model is in memory, so what is pulled or pruned counts at once."""
        with contextlib.suppress(OpenLLMException):
            if (choice := self.offers.choose(name, kind)).model in self._admission.residents:
                return choice
        await self._survey()
        return self.offers.choose(name, kind)

    async def statuses(self) -> list[ModelStatus]:
        await self._survey()
        return [self.status_of(model) for model in self.offers.models]

    def status_of(self, model: OfferedModel) -> ModelStatus:
        num_waiting = len(self._admission.waiting_for(model))
        if (resident := self._admission.residents.get(model)) is None:
            return ModelStatus(model, num_waiting=num_waiting, problem=model.problem or self._why_too_large(model))
        left = resident.expiry - (resident.last_used if resident.running else time.monotonic())
        is_loading = resident.phase == "loading"
        return ModelStatus(
            model,
            "loading" if is_loading else "loaded",
            memory=model.memory or psutil.Process().memory_info().rss,
            expires_at=None if is_loading or left > _FOR_EVER else datetime.now(UTC) + timedelta(seconds=max(left, 0)),
            num_running=len(resident.running),
            num_waiting=num_waiting,
            is_leaving=resident.is_leaving,
        )

    def context_length_of(self, model: OfferedModel) -> int:
        """An estimate, until it is loaded."""
        return served.context_length if (served := self._served.get(model)) else model.context_length

    def takes_images(self, model: OfferedModel) -> bool:
        served = self._served.get(model)
        return served.takes_images if served else model.takes_images and self.image_caps.max_count > 0

    def llm_of(self, model: OfferedModel) -> LLM:
        """For its template, its tokenizer and its defaults. It may not be loaded, and then must not be made to."""
        return served.llm if (served := self._served.get(model)) else loading.new_llm(model)

    def sample(self) -> None:
        """Bring the metrics up to date."""
        for served in self._served.values():
            served.metrics.sample()

    # Lending

    @contextlib.asynccontextmanager
    async def hold(self, model: OfferedModel, keep_alive: float | None = None) -> AsyncIterator[ServedModel]:
        """Wait until it is loaded. It does not leave before the block ends."""
        self._check_loadable(model)
        ticket = Ticket(model, time.monotonic(), keep_alive if self._find_offers else None)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._admission.ask(ticket)
        try:
            self._act()
            with metrics.waiting_for(model.name):
                served = await answer
            yield served
        finally:
            del self._answers[ticket]
            self._admission.leave(ticket, time.monotonic())
            if self._find_offers and model in self._served and not self._served[model].is_healthy:
                self._admission.stop(model)
            self._act()

    async def unload(self, name: str) -> OfferedModel:
        """Return once its running requests have finished and it has left."""
        model = (await self.find(name)).model
        if self._find_offers is None:
            message = (
                f"{model.name} stays for as long as `openllm start` runs: stop the server, or use `openllm serve`."
            )
            raise UnsupportedError(message, param="model")
        await self._send_away(model)
        return model

    def _why_too_large(self, model: OfferedModel) -> str | None:
        if model.memory <= (budget := self._admission.budget):
            return None
        return (
            f"It needs {_in_gib(model.memory)} of memory, and the budget is {_in_gib(budget)}: raise --memory-budget, "
            "lower its max_model_len, or quantise it."
        )

    def _check_loadable(self, model: OfferedModel) -> None:
        if too_large := self._why_too_large(model):
            raise Failure(507, "insufficient_memory", f"{model.name} does not fit. {too_large}", param="model")
        until, reason = self._failures.get(model, (0.0, ""))
        if model.problem or time.monotonic() < until:
            raise _not_loaded(model, model.problem or reason)

    def _act(self) -> None:
        plan = self._admission.plan(now := time.monotonic())
        for ticket in plan.admitted:
            if not (answer := self._answers[ticket]).cancelled():
                answer.set_result(self._served[ticket.model])
        for model in plan.loads:
            self._begin(self._load(model))
        for model, reason in plan.unloads.items():
            self._begin(self._unload(model, reason))
        if self._timer is not None:
            self._timer.cancel()
        if plan.next_time < now + _FOR_EVER:
            self._timer = asyncio.get_running_loop().call_later(plan.next_time - now, self._act)

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        """Apart from the request that caused it, which may hang up."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _load(self, model: OfferedModel) -> None:
        logger.info("Loading %s, which takes %s of the budget.", model.name, _in_gib(model.memory))
        start = time.monotonic()
        try:
            if model.tag in self._doomed_tags:
                raise NotFoundError("It is being deleted.")
            self._take_in(model, await asyncio.to_thread(loading.load, model))
        except Exception as error:
            reason = one_line(error)
            logger.debug("%s did not load.", model.name, exc_info=error)
        else:
            logger.info("Loaded %s in %.2f s.", model.name, time.monotonic() - start)
            self._act()
            return
        logger.warning("%s did not load: %s", model.name, reason)
        metrics.LOAD_FAILURES.labels(model.name).inc()
        await asyncio.to_thread(loading.give_memory_back)
        self._failures[model] = time.monotonic() + RETRY_SECONDS, reason
        for ticket in self._admission.failed(model):
            if not (answer := self._answers[ticket]).cancelled():
                answer.set_exception(_not_loaded(model, reason))
        self._see_off(model)

    def _take_in(self, model: OfferedModel, llm: LLM) -> None:
        self._served[model] = ServedModel(llm, model.name, model.memory, self.timeout, self.image_caps)
        self._admission.loaded(model, time.monotonic())

    async def _unload(self, model: OfferedModel, reason: str) -> None:
        try:
            await self._served.pop(model).close()
        except Exception:
            logger.exception("%s did not close cleanly.", model.name)
        await asyncio.to_thread(loading.give_memory_back)
        logger.info("Unloaded %s, since %s.", model.name, reason)
        self._admission.unloaded(model)
        self._see_off(model)
        await asyncio.sleep(_LINGER_SECONDS)
        await asyncio.to_thread(loading.give_memory_back)

    def _see_off(self, model: OfferedModel) -> None:
        if departure := self._departures.pop(model, None):
            departure.set()
        self._act()

    async def _send_away(self, model: OfferedModel) -> None:
        if model in self._admission.residents:
            departure = self._departures.setdefault(model, asyncio.Event())
            self._admission.stop(model)
            self._act()
            await departure.wait()

    # The store

    def pull(self, text: str) -> AsyncGenerator[Progress, None]:
        """A refusal is raised by the call, and the hub's errors as it is read."""
        self._check_may_change_store()
        return self._pull(checked_hub_id(text))

    async def delete(self, name: str) -> None:
        """Take a model out of the store, once its running requests have finished."""
        self._check_may_change_store()
        if not name:  # It would mean the default one.
            raise ValidationError("Name the model to delete.", param="model")
        await self._survey()
        model = self.offers.choose(name, None).model
        for user in self.offers.models:
            if user.is_declared and model.tag in await asyncio.to_thread(loading.needed_tags, user):
                message = f"The server's file of models needs {name[:200]}, as {user.name}: take it out there first."
                raise ValidationError(message, param="model")
        pruning = await asyncio.to_thread(plan_pruning, model.tag)
        self._doomed_tags.add(model.tag)
        try:
            await self._send_away(model)
            await asyncio.to_thread(pruning.carry_out)
        finally:
            self._doomed_tags.discard(model.tag)
        logger.info("Deleted %s.", model.name)
        await self._survey()

    async def _pull(self, hub_id: str) -> AsyncGenerator[Progress, None]:
        async with contextlib.aclosing(pulling.pull(hub_id)) as steps:
            async for progress in steps:
                yield progress
        logger.info("Pulled %s.", hub_id)
        await self._survey()

    def _check_may_change_store(self) -> None:
        if not self._allows_pull:
            message = "This server neither downloads nor deletes models: that needs `openllm serve --allow-pull`."
            raise Failure(403, "pull_not_allowed", message)

    async def _survey(self) -> None:
        """Callers that come together share one look, provided that it begins after they came."""
        if self._find_offers is not None:
            # Shielded, or a caller that hangs up would free the lock while its thread still looks.
            await asyncio.shield(self._survey_since(time.monotonic(), self._find_offers))

    async def _survey_since(self, since: float, find_offers: Callable[[], Offers]) -> None:
        async with self._survey_lock:
            if self._survey_time <= since:
                self._survey_time = time.monotonic()
                self.offers = await asyncio.to_thread(find_offers)
                for model in self._admission.residents.keys() - set(self.offers.models):
                    self._admission.stop(model)
                self._act()


def _not_loaded(model: OfferedModel, reason: str) -> Failure:
    return Failure(500, "model_load_failed", f"{model.name} cannot be loaded. {reason}", param="model")


def _in_gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
