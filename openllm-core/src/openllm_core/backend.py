"""What an inference backend is: token ids in, token ids out. All text handling lies above it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal, Protocol

import attrs

from openllm_core.engine_config import EngineConfig
from openllm_core.generation import GenerationConfig

FinishReason = Literal["stop", "length"]

Logprobs = dict[int, float]
"""One position's log-probabilities by token id: the likeliest tokens, and always the one that stands there."""


@attrs.frozen
class Constraint:
    """A language that the output must belong to."""

    kind: Literal["json_schema", "regex", "grammar", "reply"]
    source: str
    """The schema as JSON, the pattern, or a Lark or GBNF grammar. A `reply` is what a chat makes of these."""


@attrs.frozen(kw_only=True, eq=False)
class PromptImage:
    """An image, and the tokens of a prompt that stand for it."""

    digest: bytes
    """Two images with the same digest look the same to the model."""
    start: int
    end: int
    """Between these, each of the model's image tokens takes a row of the encoded image. Others mark its edges."""
    placeholder: Sequence[int]
    """What the chat template wrote there, for a backend that prepares images itself."""
    picture: Callable[[], Any]
    """Gives it as an upright Pillow image in RGB."""
    inputs: Mapping[str, Any]
    """The arrays that the model's processor made of it.

    transformers' processor takes a prompt whole. All its images then have the same arrays, and the first one's span
    covers the others, whose own are empty.
    """


@attrs.frozen(kw_only=True)
class Request:
    """A checked prompt that fits the context, and how to continue it."""

    id: str
    token_ids: Sequence[int]
    config: GenerationConfig
    """Final values: `max_new_tokens` is set, and `eos_token_id` holds every id that ends the model's turn."""
    images: Sequence[PromptImage] = ()
    """In the order of the prompt, for a backend with the capability `images`."""
    adapter: str | None = None
    constraint: Constraint | None = None
    cache_salt: bytes = b""
    """Only requests with the same salt may share a cached prefix: a hit tells what another request held."""
    marks: Sequence[int] = ()
    """Positions at which later prompts are likely to part from this one, for a backend with the capability `marks`."""
    marked_token: int | None = None
    """Where the reply has this token, they are likely to part from it too."""


@attrs.define(kw_only=True)
class Event:
    """One or more new tokens of one choice. A token that ends the choice is among them."""

    index: int
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    """On a choice's first event, if asked for. The prompt's first token has None."""


class TokenStream(Protocol):
    """The events of a request's `n` choices. It ends when every choice has finished or been stopped."""

    def __aiter__(self) -> "TokenStream": ...

    async def __anext__(self) -> Event: ...

    def stop(self, index: int) -> None:
        """End one choice early, as when its text reaches a stop string."""

    async def aclose(self) -> None:
        """Abort whatever still runs."""


@attrs.frozen(kw_only=True)
class BackendStats:
    """Gauges, and counters since the start. What a backend cannot know stays 0."""

    num_running: int = 0
    num_waiting: int = 0
    num_blocks: int = 0
    num_used_blocks: int = 0
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    healthy: bool = True


class Backend(Protocol):
    """A loaded model. Its methods may be called from any thread and any event loop."""

    @property
    def capabilities(self) -> frozenset[str]:
        """The generation fields that it honours, and `constraint`, `adapter`, `images` and `marks` if it does.

        With `whole_prompts`, each image's `inputs` must be what transformers' processor makes of the whole prompt.
        """

    @property
    def context_length(self) -> int:
        """The most tokens a request may hold: prompt and output together, or each alone for an encoder-decoder."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def model(self) -> Any:
        """The model or engine object of the library underneath."""

    async def submit(self, request: Request) -> TokenStream:
        """Queue a request. A refusal is raised here, so that it comes before any event."""

    def stats(self) -> BackendStats: ...

    def close(self) -> None:
        """Fail what still runs, and free the model."""


Reading = Callable[[], AbstractContextManager[None]]
"""Gives a context in which to read files. It raises if they have changed since they were opened, or do so within it."""


@attrs.frozen
class ModelFiles:
    """A checkpoint on disk."""

    path: Path
    cache_dir: Path
    """Where files derived from it (packed, quantised, converted) belong. It may not exist yet."""
    may_change: bool = False
    """Whether it lies in a user's folder, where it may be overwritten. Nothing may then stay mapped from it."""
    reading: Reading = attrs.field(default=nullcontext, eq=False, repr=False)
    """A backend is made within it. It needs it again to put a file in `cache_dir`, or to read the checkpoint later."""
    projector: Path | None = None
    """The `mmproj` file, with the image tower of a GGUF model."""


@attrs.frozen(kw_only=True)
class ModelSpec:
    """All that a backend needs to load. Every file is on disk already."""

    files: ModelFiles
    engine: EngineConfig = attrs.Factory(EngineConfig)
    draft: ModelFiles | None = None
    adapters: Mapping[str, Path] = attrs.Factory(dict)
    trust_remote_code: bool = False
    loader_kwargs: Mapping[str, Any] = attrs.Factory(dict)
    """Keywords for the library's own loader, such as `device_map`."""
    load_model: Callable[..., Any] | None = None
    """A user's replacement for that loader. It takes the loader's keywords and returns the model."""
    tokenizer_json: Callable[[], str] | None = None
    """Gives the tokenizer in the `tokenizers` format, from which constraints learn each token's bytes."""


BackendFactory = Callable[[ModelSpec], Backend]
"""What an entry point in the group `openllm.backends` refers to."""
