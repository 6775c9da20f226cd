"""Score documents against a query with a cross-encoder."""

from collections.abc import Sequence
from typing import Any

from openllm.embedding.batcher import Batcher, Input
from openllm.embedding.recipe import Recipe, read_json, read_recipe, unsupported
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import RerankOutput, RerankResult


class Reranker:
    """Loads the model at once. Of `engine` it takes the device and the threads."""

    def __init__(self, files: ModelFiles, trust_remote_code: bool = False, engine: EngineConfig | None = None) -> None:
        from openllm.embedding.encoder import Encoder
        from openllm.embedding.head import activation
        from openllm.runners.pytorch.model import loading

        with loading(files.path):
            self._recipe = read_recipe(files.path)
            config = read_json(self._recipe.transformer_path / "config.json", {})
            if self._recipe.stages or not (config.get("architectures") or [""])[0].endswith("SequenceClassification"):
                raise unsupported(files.path, "it is not a cross-encoder with a classification head")
            encoder = Encoder(
                self._recipe, engine or EngineConfig(), classify=True, trust_remote_code=trust_remote_code
            )
        if encoder.config.num_labels != 1:
            raise unsupported(files.path, f"it gives {encoder.config.num_labels} scores for a pair, not one")
        squash = activation(_activation_name(self._recipe, config), files.path)

        def compute(batch: list[Input]) -> list[float]:
            logits, _ = encoder.forward(batch)
            return list(squash(logits)[:, 0].tolist())

        self.max_length = encoder.max_length
        self._encoder = encoder
        self._batcher = Batcher(compute, encoder.max_batch_tokens)

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        """The best document comes first. Equal scores keep the documents' order."""
        if not isinstance(query, str):
            raise ValidationError("query must be a string.", param="query")
        if isinstance(documents, str) or not len(documents) or not all(isinstance(text, str) for text in documents):
            raise ValidationError("documents must be a list of one string or more.", param="documents")
        query = self._recipe.prompt(None) + query

        def encode(part: slice) -> list[Input]:
            texts = list(documents[part])
            return self._encoder.tokenize(
                [query] * len(texts), texts, first=part.start, truncate=truncate, param="documents"
            )

        scored = await self._batcher.run([len(query) + len(text) for text in documents], encode)
        results = [RerankResult(index, score) for index, (_, score) in enumerate(scored)]
        results.sort(key=lambda result: -result.relevance_score)
        return RerankOutput(results=results, num_tokens=sum(len(pair.token_ids) for pair, _ in scored))


def _activation_name(recipe: Recipe, config: dict[str, Any]) -> str:
    """sentence-transformers has kept it in three places over the years."""
    return str(
        recipe.settings.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
