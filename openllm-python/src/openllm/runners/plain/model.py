"""Take one sequence forward, or back, on a transformers model with or without a PEFT adapter."""

import contextlib
import enum
import inspect
import logging
from typing import Any

import attrs
import torch
from transformers import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from openllm.runners.pytorch.limits import rope_switch
from openllm.runners.pytorch.opening import opening_of
from openllm.runners.pytorch.probe import PROBE_LENGTH, agree, probe_tokens
from openllm.runners.step import Chunk
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Resume(enum.Enum):
    """How a model goes on from its cache, the fastest way first."""

    BY_CHUNK = enum.auto()
    BY_TOKEN = enum.auto()
    """Some recurrent models read their state only when they are given a single token."""
    NEVER = enum.auto()
    """The whole sequence is computed for each token, as for code that was written for an older kind of cache."""


@attrs.define
class SequenceState:
    token_ids: list[int] = attrs.Factory(list)
    cache: Any = None
    num_cached: int = 0
    """The decoder's tokens that `cache` holds."""
    encoded: torch.Tensor | None = None


class PlainModel:
    """`adapted` is the PEFT model around `model`. It makes a sequence's first pass, which adds its virtual tokens."""

    def __init__(
        self, model: Any, *, coarse: bool, adapted: Any = None, num_virtual_tokens: int = 0, use_cache: bool = True
    ) -> None:
        self._model = model
        self._opener = model if adapted is None else adapted
        self._num_virtual_tokens = num_virtual_tokens
        self._device = model.device
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), "cache")
        self._rope_switch = rope_switch(model.config)
        self._opening = list(opening_of(model))
        self.num_reserved_positions = num_virtual_tokens + max(0, len(self._opening) - 1)
        self._resume = Resume.NEVER
        expected = self._trial()
        if expected.isnan().any():
            raise FloatingPointError("its logits are NaN")
        self.vocab_size = expected.shape[-1]
        if use_cache:
            self._choose_resume(expected, coarse=coarse)

    @torch.inference_mode()
    def run(self, state: SequenceState, chunk: Chunk) -> torch.Tensor | None:
        """The chunk's rows of logits, if it wants any."""
        state.token_ids[chunk.start :] = chunk.token_ids
        prompt, tokens, num_valid = [], state.token_ids, chunk.start
        if self._opening:  # An encoder-decoder: the decoder's opening takes the place of the prompt's last token.
            num_prompt = chunk.num_prompt_tokens
            if chunk.num_logits > max(0, len(tokens) - num_prompt + 1):
                raise UnsupportedError("An encoder-decoder gives no logits for its prompt.", param="prompt_logprobs")
            prompt, tokens = tokens[:num_prompt], self._opening + tokens[num_prompt:]
            num_valid = len(self._opening) + chunk.start - num_prompt if chunk.start >= num_prompt else 0
        _step_back(state, num_valid)
        if not chunk.num_logits and (self._opening or self._resume is not Resume.BY_CHUNK):
            return None  # An encoder needs its whole input, and for the others one later pass is cheaper.
        rows = self._advance(state, prompt, tokens, chunk.num_logits)
        return rows if chunk.num_logits else None

    def _advance(self, state: SequenceState, prompt: list[int], tokens: list[int], num_logits: int) -> torch.Tensor:
        """Compute what the cache lacks of the decoder's `tokens`, and return at least one of the last rows."""
        switch = None if self._rope_switch is None else self._rope_switch - self._num_virtual_tokens
        if switch is not None and state.num_cached <= switch < len(tokens):
            # Past the switch the cached keys are wrong. Earlier rows stay those of a sequence that ends there.
            num_early = num_logits - (len(tokens) - switch)
            early = [self._advance(state, prompt, tokens[:switch], num_early)] if num_early > 0 else []
            _step_back(state, 0)
            return torch.cat([*early, self._forward(state, prompt, tokens, num_logits - max(0, num_early))])
        if state.cache is None or self._resume is Resume.BY_CHUNK:
            return self._forward(state, prompt, tokens[state.num_cached :], num_logits)
        rows = [self._forward(state, prompt, [token], 1) for token in tokens[state.num_cached :]]
        return torch.cat(rows[-max(1, num_logits) :])

    def _forward(self, state: SequenceState, prompt: list[int], new_tokens: list[int], num_logits: int) -> torch.Tensor:
        num_rows, use_cache = max(1, num_logits), self._resume is not Resume.NEVER
        inputs: dict[str, Any] = {"use_cache": use_cache, "return_dict": True}
        inputs["decoder_input_ids" if self._opening else "input_ids"] = self._tensor(new_tokens)
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = num_rows
        if state.cache is None:
            output = self._opener(**inputs, **({"input_ids": self._tensor(prompt)} if self._opening else {}))
            state.encoded = output.get("encoder_last_hidden_state")
        else:
            output = self._model(**inputs, **self._history(state, len(new_tokens)))
        if use_cache:
            state.cache = next(output[name] for name in _CACHE_NAMES if name in output)
            state.num_cached += len(new_tokens)
        logits: torch.Tensor = output.logits[0, -num_rows:]
        return logits

    def _history(self, state: SequenceState, num_new: int) -> dict[str, Any]:
        inputs = {self._cache_name: state.cache}
        if self._opening:
            inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=state.encoded)
        elif "position_ids" in self._parameters:
            start = self._num_virtual_tokens + state.num_cached
            inputs["position_ids"] = self._tensor(list(range(start, start + num_new)))
        return inputs

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor([values], device=self._device)

    def _trial(self) -> torch.Tensor:
        """The last rows of a short sequence, which arrives in three chunks unless there is no cache."""
        size = PROBE_LENGTH
        tokens, state = probe_tokens(self._model, size + 4), SequenceState()
        spans = (0, size), (size, size + 3), (size + 3, size + 4)
        chunks = [Chunk(0, tokens[start:end], start, (), end - max(start, size - 1), size) for start, end in spans]
        if self._resume is Resume.NEVER:
            chunks = [Chunk(0, tokens, 0, (), 5, size)]
        return torch.cat([rows for chunk in chunks if (rows := self.run(state, chunk)) is not None])

    def _choose_resume(self, expected: torch.Tensor, *, coarse: bool) -> None:
        # Coarse rounding could hide a forgotten recurrent state, so there we do not risk a chunk.
        is_recurrent = any("conv1d" in name or name.endswith(".conv") for name, _ in self._model.named_modules())
        for resume in (Resume.BY_TOKEN,) if coarse and is_recurrent else (Resume.BY_CHUNK, Resume.BY_TOKEN):
            self._resume = resume
            with contextlib.suppress(Exception):  # Code from a checkpoint may fail in any way.
                if agree(self._trial(), expected, coarse=coarse):
                    return
        self._resume = Resume.NEVER
        logger.warning(
            "%s's cache does not reproduce its logits, so each token is computed from the start, which is slow.",
            type(self._model).__name__,
        )


def _step_back(state: SequenceState, num_valid: int) -> None:
    """Leave at most `num_valid` tokens in the cache. One that cannot be cut is dropped, to be computed again."""
    if state.num_cached <= num_valid:
        return
    layers = getattr(getattr(state.cache, "self_attention_cache", state.cache), "layers", None)
    # Sliding and recurrent layers have already forgotten what they would go back to.
    if num_valid and layers and all(type(layer) is DynamicLayer for layer in layers):
        state.cache.crop(num_valid - state.num_cached)
        state.num_cached = num_valid
    else:
        state.cache, state.num_cached, state.encoded = None, 0, None
