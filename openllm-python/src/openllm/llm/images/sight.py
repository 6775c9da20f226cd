"""Whether a model takes images on its backend. The rest of `llm` gets at them only through this."""

import contextlib
import logging
from collections.abc import Callable
from typing import TypeAlias

from openllm.llm.images.prepared import SeenPrompt
from openllm.llm.images.spliced import SplicedPrompts
from openllm.llm.images.whole import WholePrompts
from openllm.llm.once import Once
from openllm_core.backend import Backend
from openllm_core.exceptions import OpenLLMException, UnsupportedError

logger = logging.getLogger("openllm")

BLIND_BACKENDS = ("ggml", "ctranslate", "flax", "tf")

_Prompts: TypeAlias = SplicedPrompts | WholePrompts


class Sight:
    """It answers before the weights are loaded too. If the model cannot see, all but `is_able` raise the reason."""

    def __init__(self, model_id: str, backend_name: str, find: Callable[[bool], _Prompts]) -> None:
        """`find` is `find_prompts`, which has yet to be told whether the backend needs whole prompts."""
        self._model_id = model_id
        self._backend_name = backend_name
        self._find = find
        self._found = Once[_Prompts | str]()
        """A text says what the model lacks."""
        self._has_capability = True
        self._needs_whole = False

    def attach(self, backend: Backend) -> None:
        """The processor's files are read with the weights, since a user's folder may be overwritten afterwards."""
        self._has_capability = "images" in backend.capabilities
        self._needs_whole = "whole_prompts" in backend.capabilities
        if self._needs_whole and not isinstance(self._found.value, WholePrompts):
            self._found.take()
        # For the fused runner that could import torch, which its text does not need.
        if self.is_able() and getattr(backend, "runner_name", None) != "fused":
            try:
                self.placeholder()
            except OpenLLMException as error:
                logger.warning("Requests cannot hold images. %s", error)

    def is_able(self) -> bool:
        with contextlib.suppress(OpenLLMException):  # The first image gets the reason.
            return self._has_capability and bool(self._prompts())
        return False

    def placeholder(self) -> str:
        return self._prompts().placeholder

    def tokenize(self, prompt: str, salt: bytes, max_tokens: int | None = None) -> list[int]:
        """A prompt that is over `max_tokens` may be refused with some of its images undecoded."""
        return self._prompts().tokenize(prompt, salt, max_tokens)

    def process(self, prompt: str, salt: bytes, backend: Backend) -> SeenPrompt:
        prompts = self._prompts()
        seen = prompts.process(prompt, salt, backend.context_length)
        if isinstance(prompts, WholePrompts):
            return seen._replace(token_ids=_with_stand_ins(seen.token_ids, backend.vocab_size))
        return seen

    def _prompts(self) -> _Prompts:
        if self._backend_name in BLIND_BACKENDS:
            cure = "Use the pt or the vllm backend, with a model that sees."
            raise UnsupportedError(f"The {self._backend_name} backend takes no images. {cure}", param="messages")
        if isinstance(found := self._found.get(self._prompts_or_lack), str):
            raise UnsupportedError(found, param="messages")
        if not self._has_capability:
            cure = "leave them out" if self._backend_name == "pt" else "use the pt backend"
            message = f"The {self._backend_name} backend cannot give images to {self._model_id}: {cure}."
            raise UnsupportedError(message, param="messages")
        return found

    def _prompts_or_lack(self) -> _Prompts | str:
        try:
            return self._find(self._needs_whole)
        except UnsupportedError as error:
            return str(error)


def _with_stand_ins(token_ids: list[int], vocab_size: int) -> list[int]:
    """For the sampler. Mllama's image token has no logit, so another of the prompt stands in for it."""
    stand_in = next((token_id for token_id in token_ids if token_id < vocab_size), 0)
    return [token_id if token_id < vocab_size else stand_in for token_id in token_ids]
