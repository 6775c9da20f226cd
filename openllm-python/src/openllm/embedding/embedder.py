"""Texts to vectors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from openllm.embedding.batcher import Batcher
from openllm.embedding.layers import normalize
from openllm.embedding.recipe import following, read_recipe
from openllm.embedding.transformer import Floats, Input, Work
from openllm.lanes import in_lane
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import EmbeddingsOutput

_FEW_VECTORS = 16
"""So few become lists sooner than another thread wakes."""


class Embedder:
    """Loads the model at once."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False, engine: EngineConfig | None = None) -> None:
        from openllm.embedding.choose import load_transformer
        from openllm.embedding.head import Head
        from openllm.embedding.inputs import InputReader
        from openllm.runners.fused.encoder import finish

        with following(files.path):
            self._recipe = recipe = read_recipe(files.path)
            is_causal = recipe.class_name.endswith("ForCausalLM") and recipe.config.get("is_causal", True)
            self._head = head = Head(recipe.stages, "lasttoken" if is_causal else "mean")
            transformer = load_transformer(files, recipe, engine or EngineConfig(), head.task, trust_remote_code)
            self._reader = InputReader(recipe, transformer, trust_remote_code)

            def compute(batch: Sequence[Input]) -> Work[list[Floats]]:
                states = yield from transformer.run(batch)
                vectors = head(states, [item.num_prompt_tokens for item in batch])
                return list(vectors[:, : recipe.settings.get("truncate_dim")])

            self.num_dimensions = len(finish(compute([Input([0])]))[0])
        self.max_length, self.runner_name = self._reader.max_length, transformer.runner_name
        self._batcher = Batcher(compute, transformer.max_batch_tokens, is_padded=transformer.is_padded)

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
        encode = functools.partial(self._encode_texts, prompt) if all(are_texts) else self._reader.accept_tokens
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
        encoded = self._reader.tokenize([prompt + text for text in texts], first=first, truncate=truncate, param=param)
        if not prompt or self._head.includes_prompt:
            return encoded
        count = self._reader.count_prompt_tokens(prompt)
        # At least one token is pooled, even of an empty text.
        return [item._replace(num_prompt_tokens=min(count, len(item.token_ids) - 1)) for item in encoded]

    def _as_lists(self, vectors: list[Floats], dimensions: int | None) -> list[list[float]]:
        matrix = np.array(vectors)[:, :dimensions]
        if dimensions is not None and self._head.normalizes:
            matrix = normalize(matrix)
        return [row.tolist() for row in matrix]  # Row by row, so that the event loop gets turns at the GIL.
