"""Ollama's routes about its models: lists, facts, downloads and deletion. None of them loads a model."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, NotRequired

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.llm.llm import traits_of
from openllm.llm.ollama import OPTION_FIELDS
from openllm.server.catalog.catalog import Catalog, ModelStatus
from openllm.server.catalog.offers import Choice, OfferedModel
from openllm.server.exchange import Exchange
from openllm.server.http import ndjson, sse
from openllm.server.http.body import Body, Refusals
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.ollama.details import Details, TensorShape, details_of, model_info, tensors_of
from openllm.server.http.dialects.ollama.replies import OLLAMA_ERRORS, timestamp
from openllm.server.http.route import GET, Route
from openllm.store.progress import Progress
from openllm_core.exceptions import ModelLoadError, ValidationError

API_VERSION = "0.24.0"
"""The release of Ollama that this dialect is tested with. Clients choose their features by it."""

_FOR_EVER = timedelta(days=36500)
_TAKES_A_SUFFIX = "{# It fills the gap before a {{ .Suffix }} too. #}"
"""Continue looks for that word in a template. To Jinja this is a comment."""


class NamedModel(Body):
    model: str = ""
    name: str = ""
    """The older spelling of `model`."""

    @property
    def wanted(self) -> str:
        if not (self.model or self.name):
            raise ValidationError("model is required.", param="model")
        return self.model or self.name


class ShowRequest(NamedModel):
    refused: ClassVar[Refusals] = (("template", ("",)),)

    system: str = ""
    """Shown in the place of the model's."""
    options: JsonObject = Field(default_factory=dict)
    """Shown in the Modelfile, over the model's."""
    verbose: bool = False
    """List its tensors too."""


class PullRequest(NamedModel):
    stream: bool = True


class Version(TypedDict):
    version: str


class Listed(TypedDict):
    name: str
    model: str
    size: int
    digest: str
    details: Details


class Stored(Listed):
    modified_at: str


class Running(Listed):
    expires_at: str
    size_vram: int
    context_length: int


class StoredList(TypedDict):
    models: list[Stored]


class RunningList(TypedDict):
    models: list[Running]


class Shown(TypedDict):
    modelfile: str
    parameters: str
    template: str
    system: str
    details: Details
    model_info: dict[str, Any]
    capabilities: list[str]
    modified_at: str
    tensors: NotRequired[list[TensorShape]]


class PullStatus(TypedDict):
    status: str
    digest: NotRequired[str]
    total: NotRequired[int]
    completed: NotRequired[int]


async def version(exchange: Exchange, body: None) -> Version:
    """The version of Ollama's API."""
    return {"version": API_VERSION}


async def list_stored(exchange: Exchange, body: None) -> StoredList:
    """Every name that a request's `model` may have."""
    models = [status.model for status in await exchange.catalog.statuses()]

    def describe() -> Iterator[Stored]:
        for model in models:
            for name in model.listed_names:
                yield {**_listed(model, name, model.size), "modified_at": timestamp(model.created.timestamp())}

    return {"models": await asyncio.to_thread(list, describe())}


async def list_running(exchange: Exchange, body: None) -> RunningList:
    """The models that are in memory."""
    statuses = [status for status in await exchange.catalog.statuses() if status.state != "stored"]
    return {"models": await asyncio.to_thread(list, (_running(exchange.catalog, status) for status in statuses))}


def _listed(model: OfferedModel, name: str, size: int) -> Listed:
    name = name if ":" in name else f"{name}:latest"  # Clients look for a name in the form that Ollama lists.
    return {"name": name, "model": name, "size": size, "digest": model.digest, "details": details_of(model)}


def _running(catalog: Catalog, status: ModelStatus) -> Running:
    expiry = status.expires_at or datetime.now(UTC) + _FOR_EVER
    return {
        **_listed(status.model, status.model.name, status.memory),
        "expires_at": timestamp(time.time() if status.is_leaving else expiry.timestamp()),
        "size_vram": 0,
        "context_length": catalog.context_length_of(status.model),
    }


async def show(exchange: Exchange, body: ShowRequest) -> Shown:
    """A model's template, its defaults and what it can do."""
    choice = await exchange.catalog.find(body.wanted)
    if problem := choice.model.problem:
        raise ModelLoadError(f"{choice.model.name} cannot be loaded. {problem}")
    return await asyncio.to_thread(_shown, exchange.catalog, choice, body)


def _shown(catalog: Catalog, choice: Choice, body: ShowRequest) -> Shown:
    model, context_length = choice.model, catalog.context_length_of(choice.model)
    template, system, parameters = "", "", {"num_ctx": context_length}
    capabilities = ["embedding"] if model.kind == "embeds" else []
    if model.kind == "generates":
        llm = catalog.llm_of(model)
        traits = traits_of(llm, choice.adapter)
        able = {"completion": True, "tools": False, "insert": traits.fills_gaps()}
        if traits.chats():
            able |= {"tools": True, "thinking": traits.thinks()}  # A template that knows no tools is taught them.
            able["vision"] = catalog.image_caps.max_count > 0 and traits.sees()
            template, system = traits.template(), traits.system_text()
        capabilities = [name for name, is_able in able.items() if is_able]
        template = _TAKES_A_SUFFIX * able["insert"] + template
        defaults = llm.config.generation_config.changed_values()
        parameters |= {option: defaults[field] for option, field in OPTION_FIELDS.items() if field in defaults}
    shown: Shown = {
        "modelfile": "\n".join(
            [f"FROM {model.name}", *(f"PARAMETER {line}" for line in _lines(parameters | body.options))]
        ),
        "parameters": "\n".join(_lines(parameters)),
        "template": template,
        "system": body.system or system,
        "details": details_of(model),
        "model_info": {"general.basename": choice.name, **model_info(model, context_length)},
        "capabilities": capabilities,
        "modified_at": timestamp(model.created.timestamp()),
    }
    if body.verbose:
        shown["tensors"] = tensors_of(model.path)
    return shown


def _lines(parameters: Mapping[str, object]) -> Iterator[str]:
    for name, values in parameters.items():
        for value in values if isinstance(values, tuple | list) else [values]:
            yield f"{name} {json.dumps(value)}"


async def pull(exchange: Exchange, body: PullRequest) -> PullStatus | sse.Events:
    """Download a model from Hugging Face, and offer it. It needs --allow-pull."""
    statuses = _pull_statuses(exchange.catalog.pull(body.wanted))
    if body.stream:
        return _pull_lines(exchange, statuses)
    return [status async for status in statuses][-1]


async def _pull_statuses(steps: AsyncGenerator[Progress, None]) -> AsyncGenerator[PullStatus, None]:
    async with aclosing(steps):
        yield {"status": "pulling manifest"}
        async for file, completed, total in steps:
            digest = hashlib.sha256(file.encode()).hexdigest()  # Clients keep a bar for each, and check nothing.
            yield {"status": f"pulling {file}", "digest": f"sha256:{digest}", "total": total, "completed": completed}
    yield {"status": "success"}


async def _pull_lines(exchange: Exchange, statuses: AsyncGenerator[PullStatus, None]) -> sse.Events:
    latest = b""
    exchange.idle_events = lambda: latest
    async with aclosing(statuses):
        async for status in statuses:
            yield (latest := ndjson.line(status))


async def delete(exchange: Exchange, body: NamedModel) -> Response:
    """Take a model out of the store. It needs --allow-pull."""
    await exchange.catalog.delete(body.wanted)
    return Response()


ROUTES = (
    Route("/api/version", version, GET, reply=Version, errors=OLLAMA_ERRORS),
    Route("/api/tags", list_stored, GET, reply=StoredList, errors=OLLAMA_ERRORS),
    Route("/api/ps", list_running, GET, reply=RunningList, errors=OLLAMA_ERRORS),
    Route("/api/show", show, body=ShowRequest, reply=Shown, errors=OLLAMA_ERRORS),
    Route("/api/pull", pull, body=PullRequest, reply=PullStatus, event=PullStatus, errors=OLLAMA_ERRORS),
    Route("/api/delete", delete, ("DELETE",), body=NamedModel, errors=OLLAMA_ERRORS),
)
