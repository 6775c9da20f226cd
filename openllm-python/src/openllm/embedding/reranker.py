"""Score documents against a query with a cross-encoder."""

from collections.abc import Sequence

import numpy as np

from openllm.embedding.batcher import Batcher
from openllm.embedding.layers import activation
from openllm.embedding.recipe import Recipe, following, read_recipe, unsupported
from openllm.embedding.transformer import Input, Work
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import RerankOutput, RerankResult

_USUAL_LABELS = 2
"""What transformers assumes."""


class Reranker:
    """Loads the model at once."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False, engine: EngineConfig | None = None) -> None:
        from openllm.embedding.choose import load_transformer
        from openllm.embedding.inputs import InputReader
        from openllm.runners.fused.encoder import finish

        with following(files.path):
            self._recipe = recipe = read_recipe(files.path)
            config = recipe.config
            if not recipe.is_cross_encoder:
                raise unsupported(files.path, "it is not a cross-encoder with a classification head")
            if (count := config.get("num_labels") or len(config.get("id2label") or ()) or _USUAL_LABELS) != 1:
                raise unsupported(files.path, f"it gives {count} scores for a pair, not one")
            squash = activation(_activation_name(recipe), files.path)
            transformer = load_transformer(files, recipe, engine or EngineConfig(), "score", trust_remote_code)
            self._reader = InputReader(recipe, transformer, trust_remote_code)

        def compute(batch: Sequence[Input]) -> Work[list[float]]:
            logits = yield from transformer.run(batch)
            return list(squash(np.array(logits))[:, 0].tolist())

        finish(compute([Input([0])]))  # One step now brings the weights into memory.
        self.max_length, self.runner_name = self._reader.max_length, transformer.runner_name
        self._batcher = Batcher(compute, transformer.max_batch_tokens, is_padded=transformer.is_padded)

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        """The best document comes first. Equal scores keep the documents' order."""
        if not isinstance(query, str):
            raise ValidationError("query must be a string.", param="query")
        if isinstance(documents, str) or not len(documents) or not all(isinstance(text, str) for text in documents):
            raise ValidationError("documents must be a list of one string or more.", param="documents")
        query = self._recipe.prompt(None) + query

        def encode(part: slice) -> list[Input]:
            texts = list(documents[part])
            return self._reader.tokenize(
                [query] * len(texts), texts, first=part.start, truncate=truncate, param="documents"
            )

        scored = await self._batcher.run([len(query) + len(text) for text in documents], encode)
        results = [RerankResult(index, score) for index, (_, score) in enumerate(scored)]
        results.sort(key=lambda result: -result.relevance_score)
        return RerankOutput(results=results, num_tokens=sum(len(pair.token_ids) for pair, _ in scored))


def _activation_name(recipe: Recipe) -> str:
    """sentence-transformers has kept it in three places over the years."""
    return str(
        recipe.settings.get("activation_fn")
        or recipe.config.get("sentence_transformers", {}).get("activation_fn")
        or recipe.config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
