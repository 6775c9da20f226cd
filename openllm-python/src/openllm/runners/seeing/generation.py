"""One sequence with images, taken forward as transformers' own `generate` would take it."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from openllm_core.exceptions import UnsupportedError

_ONE_SEQUENCE = {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "max_new_tokens": 1}
_GROWING_CACHE = {"use_cache": True, "cache_implementation": None}


class _Prepared(BaseException):
    """Leaves `generate` where its loop would begin."""


class Generation:
    """`generate` runs the tower, and makes the positions, masks and cache that are this model's own. We do its loop.

    A model keeps some of that on itself, such as the offset of its M-RoPE, so no other sequence may use it.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, inputs: Mapping[str, Any]) -> None:
        inputs = {name: _placed(value, model) for name, value in inputs.items()}
        try:
            model.generate(**inputs, **_ONE_SEQUENCE, **_GROWING_CACHE, custom_generate=self._take_over)
        except _Prepared:
            return
        raise UnsupportedError(f"{type(model).__name__} has a way of its own to generate, which OpenLLM cannot follow.")

    def _take_over(
        self, model: Any, input_ids: torch.Tensor, logits_processor: Any, stopping_criteria: Any, **keywords: Any
    ) -> NoReturn:
        self._model = model  # It may be the language model within.
        self._token_ids = input_ids
        self._forced_id = keywords.pop("generation_config").forced_bos_token_id
        self._keywords = keywords
        raise _Prepared

    @torch.inference_mode()
    def read_prompt(self, num_logits: int) -> torch.Tensor:
        """The last rows of its logits."""
        rows = self._forward(num_logits, is_first_iteration=True)
        if self._model.config.is_encoder_decoder and self._forced_id is not None:
            rows = self.append([self._forced_id])
        return rows[len(rows) - num_logits :]

    @torch.inference_mode()
    def append(self, token_ids: Sequence[int]) -> torch.Tensor:
        """A row for each. They go in one by one, since that is all that every model's own methods are written for."""
        rows = []
        for token_id in token_ids:
            self._token_ids = torch.cat([self._token_ids, self._token_ids.new_tensor([[token_id]])], dim=-1)
            rows.append(self._forward(1, next_sequence_length=1))
        return torch.cat(rows)

    def _forward(self, num_logits: int, **step: Any) -> torch.Tensor:
        model, num_rows = self._model, max(1, num_logits)
        if "logits_to_keep" in self._keywords:
            self._keywords["logits_to_keep"] = num_rows
        output = model(
            **model.prepare_inputs_for_generation(self._token_ids, **step, **self._keywords), return_dict=True
        )
        # Despite its underscore, this is the method by which a model says how its masks and positions grow.
        self._keywords = model._update_model_kwargs_for_generation(
            output, self._keywords, is_encoder_decoder=model.config.is_encoder_decoder
        )
        rows: torch.Tensor = output.logits[0, -num_rows:].float().cpu()
        return rows


def _placed(value: Any, model: Any) -> Any:
    if isinstance(value, list):
        return [_placed(each, model) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        return value.to(model.device, model.dtype)
    return value.to(model.device, copy=True)  # Some models write into their token ids.
