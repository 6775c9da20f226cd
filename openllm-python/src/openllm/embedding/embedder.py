"""Texts to vectors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openllm.embedding.batcher import Batcher, Input
from openllm.embedding.recipe import read_recipe
from openllm.lanes import in_lane
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import EmbeddingsOutput

_FEW_VECTORS = 16
"""So few become lists sooner than another thread wakes."""


class Embedder:
    """Loads the model at once. Of `engine` it takes the device and the threads."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False, engine: EngineConfig | None = None) -> None:
        from openllm.embedding.encoder import Encoder
        from openllm.embedding.head import Head
        from openllm.runners.pytorch.model import loading

        with loading(files.path):
            self._recipe = read_recipe(files.path)
            encoder = Encoder(
                self._recipe, engine or EngineConfig(), classify=False, trust_remote_code=trust_remote_code
            )
            is_causal = encoder.architecture.endswith("ForCausalLM") and getattr(encoder.config, "is_causal", True)
            head = Head(self._recipe.stages, "lasttoken" if is_causal else "mean").to(encoder.device)
            head.requires_grad_(False)
            width = self._recipe.settings.get("truncate_dim")

            def compute(batch: list[Input]) -> list[NDArray[np.float32]]:
                vectors = head(*encoder.forward(batch), [item.num_prompt_tokens for item in batch])
                return list(vectors[:, :width].cpu().numpy())

            self.num_dimensions = len(compute([Input([0])])[0])
        self.max_length = encoder.max_length
        self._encoder, self._head = encoder, head
        self._batcher = Batcher(compute, encoder.max_batch_tokens)

    async def embed(
        self,
        inputs: Sequence[str] | Sequence[Sequence[int]],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> EmbeddingsOutput:
        """`dimensions` keeps the start of each vector, which is scaled to length 1 again if the model normalises."""
        if dimensions is not None and not (isinstance(dimensions, int) and 1 <= dimensions <= self.num_dimensions):
            message = f"dimensions must be from 1 to {self.num_dimensions}, not {dimensions!r}."
            raise ValidationError(message, param="dimensions")
        if isinstance(inputs, str | bytes) or not len(inputs):
            raise ValidationError("input must be a list of one text or more.", param="input")
        prompt = self._recipe.prompt(prompt_name)
        are_texts = [isinstance(item, str) for item in inputs]
        if not any(are_texts) and prompt_name is not None:
            raise ValidationError("prompt_name applies to texts, not to token ids.", param="prompt_name")
        encode = functools.partial(self._encode_texts, prompt) if all(are_texts) else self._encoder.accept_tokens
        results = await self._batcher.run(
            [operator.length_hint(item) for item in inputs],
            lambda part: encode(inputs[part], first=part.start, truncate=truncate, param="input"),
        )
        vectors = [vector for _, vector in results]
        if len(vectors) <= _FEW_VECTORS:
            embeddings = self._as_lists(vectors, dimensions)
        else:
            embeddings = await in_lane(len(vectors) * len(vectors[0]), lambda: self._as_lists(vectors, dimensions))
        return EmbeddingsOutput(embeddings=embeddings, num_tokens=sum(len(item.token_ids) for item, _ in results))

    def _encode_texts(
        self, prompt: str, texts: Sequence[Any], *, first: int, truncate: bool, param: str
    ) -> list[Input]:
        encoded = self._encoder.tokenize([prompt + text for text in texts], first=first, truncate=truncate, param=param)
        if not prompt or self._head.includes_prompt:
            return encoded
        count = self._encoder.count_prompt_tokens(prompt)
        # At least one token is pooled, even of an empty text.
        return [item._replace(num_prompt_tokens=min(count, len(item.token_ids) - 1)) for item in encoded]

    def _as_lists(self, vectors: list[NDArray[np.float32]], dimensions: int | None) -> list[list[float]]:
        matrix = np.stack(vectors)[:, :dimensions]
        if dimensions is not None and self._head.normalizes:
            matrix /= np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-12)
        return [row.tolist() for row in matrix]  # Row by row, so that the event loop gets turns at the GIL.
