"""A request to generate. Whoever makes it, its keywords are parsed and checked here, once."""

import contextlib
import contextvars
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import attrs

from openllm.text.infill import Surroundings
from openllm.text.response_format import Structure, read_response_format
from openllm.text.templates.conversation import Conversation
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import NotFoundError, UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.suggestions import did_you_mean

Prompt = str | Sequence[int]
Keywords = Mapping[str, Any]
P = TypeVar("P", Prompt, Conversation)

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")

_scope: contextvars.ContextVar[bytes] = contextvars.ContextVar("cache_scope", default=b"")


@attrs.frozen(kw_only=True)
class GenerationRequest(Generic[P]):
    """What a caller asks for. `Pipeline` makes a backend's `Request` of it, which has token ids and final values."""

    prompt: P
    around: Surroundings | None = None
    """If the reply is to fill a gap, of which the prompt is the prefix."""
    config: GenerationConfig
    """The caller's settings, over the model's defaults."""
    given: frozenset[str]
    """The fields that the caller set."""
    is_limit_a_ceiling: bool = False
    """Whether a `max_new_tokens` that was given shrinks to the room in the context, as a default does."""
    structure: Structure
    adapter: str | None
    cache_salt: bytes
    id: str | None
    for_hooks: Keywords = attrs.Factory(dict)
    """The caller's own keywords, only if a subclass has hooks that take them."""

    @property
    def width(self) -> int:
        """How many of the engine's places it takes."""
        return max(self.config.n, self.config.best_of or 1, self.config.num_beams)

    def with_ceiling(self, max_new_tokens: int) -> Self:
        config = self.config.updated(max_new_tokens=max_new_tokens)
        return attrs.evolve(self, config=config, given=self.given | {"max_new_tokens"}, is_limit_a_ceiling=True)


def read_request(
    prompt: P, keywords: Keywords, model: LLMConfig, adapters: Collection[str], salts: Sequence[object] = ()
) -> GenerationRequest[P]:
    """`salts` narrow who shares a cached prefix with it, as the keyword `cache_salt` does."""
    fields = {name: value for name, value in keywords.items() if name not in model.own_fields}
    request_id = fields.pop("request_id", None)
    if (adapter := fields.pop("adapter_name", None)) is not None:
        check_adapter(adapter, adapters)
    cache_salt = salted(*salts, fields.pop("cache_salt", None))
    structure = read_response_format(fields.pop("response_format", None))
    around = Surroundings.read(fields.pop("suffix", None), fields.pop("other_files", None))
    given, defaults = GenerationConfig.checked(fields), model.generation_config
    if fields.get("do_sample") is True and not defaults.temperature:
        given.setdefault("temperature", 1.0)
    config = defaults.updated(**given)
    _refuse_sampled_beams(config, defaults)
    return GenerationRequest(
        prompt=prompt,
        around=around,
        config=config,
        given=frozenset(given),
        structure=structure,
        adapter=adapter,
        cache_salt=cache_salt,
        id=request_id,
    )


def check_adapter(name: object, loaded: Collection[str]) -> None:
    if not isinstance(name, str) or name not in loaded:
        name = str(name)[:200]  # Looking for a near miss costs time for each character.
        hint = did_you_mean(name, loaded) or f" Loaded: {', '.join(loaded) or 'none'}."
        raise NotFoundError(f"There is no adapter named {name!r}.{hint}")


def _refuse_sampled_beams(config: GenerationConfig, defaults: GenerationConfig) -> None:
    """Defaults pass, since most checkpoints have some, and clients send a whole config back."""
    if config.num_beams == 1 or not config.temperature:
        return
    for name, value in config.changed_values().items():
        if name in _SAMPLING_FIELDS and value != getattr(defaults, name):
            message = f"A beam search does not sample, so {name} cannot apply: leave it out, or set num_beams to 1."
            raise UnsupportedError(message, param=name)


def salted(*salts: object) -> bytes:
    """The current scope, narrowed by each of the salts that is not None.

    Only requests with one salt share a cached prefix: a hit shows in the time, and so tells what another sent.
    """
    scope = _scope.get()
    for salt in salts:
        if salt is None:
            continue
        if not isinstance(salt, str) or not salt:
            raise ValidationError("cache_salt must be a string that is not empty.", param="cache_salt")
        scope = hashlib.sha256(scope.hex().encode() + b"/" + salt.encode(errors="surrogatepass")).digest()
    return scope


@contextlib.contextmanager
def cache_scope(salt: bytes) -> Iterator[None]:
    """Salt every request that is made within, also by a hook that passes no keyword on."""
    token = _scope.set(salt)
    try:
        yield
    finally:
        _scope.reset(token)
