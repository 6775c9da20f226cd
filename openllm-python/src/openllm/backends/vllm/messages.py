"""What the backend and its host process tell each other, as pickles over a socket pair that only they hold."""

import contextlib
import pickle
import socket
from collections.abc import Generator
from typing import Any, NamedTuple

from openllm.backends.vllm.images import Pictures
from openllm_core.backend import BackendStats, Event, ModelSpec, Request
from openllm_core.exceptions import OpenLLMException


class Load(NamedTuple):
    """The first message down. It is answered by `Loaded`, or by an error."""

    spec: ModelSpec
    num_gpus: int
    has_tokenizer: bool


class Loaded(NamedTuple):
    context_length: int
    vocab_size: int
    capabilities: frozenset[str]
    stats: BackendStats
    description: str
    warnings: list[str]


class Start(NamedTuple):
    """It is answered by a `Verdict`, before any of its events."""

    job_id: int
    request: Request
    lark: str | None
    """The request's constraint, as we have translated and tried it."""
    pictures: Pictures | None = None
    """In place of the request's own images."""


class Stop(NamedTuple):
    job_id: int
    indices: list[int]


class Verdict(NamedTuple):
    job_id: int
    refusal: OpenLLMException | None


class Step(NamedTuple):
    """All that one step of the engine made, by job id."""

    news: list[tuple[int, Event | OpenLLMException]]
    stats: BackendStats


def send(channel: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):  # The other end has gone, and whoever reads the channel acts on that.
        channel.sendall(pickle.dumps(message))


def receive(channel: socket.socket) -> Generator[Any, None, None]:
    """Every message, until the other end closes or dies."""
    with channel.makefile("rb") as incoming, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            yield pickle.load(incoming)
