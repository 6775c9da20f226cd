"""A loaded model as a server offers it, over any transport."""

import time
from collections.abc import Sequence

from openllm.llm.llm import LLM
from openllm.server.errors import Failure, describe
from openllm.server.metrics import EngineSampler
from openllm.server.response_store import ResponseStore
from openllm.settings import ServerSettings
from openllm_core.exceptions import NotFoundError
from openllm_core.schemas import MetadataOutput


class ServedModel:
    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm = llm
        self.timeout = settings.server_timeout
        self.created = int(time.time())
        self.names = tuple(dict.fromkeys([*settings.served_model_name, llm.model_id]))
        """What the base model is listed as. The first is the name in replies."""
        self.adapters = llm.adapters
        self.sampler = EngineSampler(llm.stats)
        self.responses = ResponseStore()

    def find_adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if model in self.adapters:
            return model
        if not model or model in self.names or model == self.llm.llm_type:
            return None
        raise _not_served(model, [*self.names, *self.adapters])

    def name_side_model(self, model: str | None, model_id: str | None) -> str:
        """The name for a reply of the embedder or reranker `model_id`. The base model's names lead to it too."""
        if model_id is None:
            return self.names[0]
        if model and model not in (model_id, model_id.replace("/", "--"), self.llm.llm_type, *self.names):
            raise _not_served(model, [model_id])
        return (model or self.names[0]) if model_id == self.llm.model_id else model_id

    def describe(self, error: Exception, request_id: str) -> Failure:
        """A failure that leaves the engine dead is one to try elsewhere."""
        failure = describe(error, request_id)
        if failure.status == 500 and not self.llm.stats().healthy:
            return Failure(503, "not_ready", failure.message)
        return failure

    def metadata(self) -> MetadataOutput:
        config = self.llm.config
        return MetadataOutput(
            model_id=self.llm.model_id,
            model_name=config["model_name"],
            backend=self.llm.backend,
            timeout=self.timeout,
            configuration=config.model_dump_json(),
            supports_embeddings=True,
            tag=self.llm.tag,
            runner=self.llm.runner_name,
        )


def _not_served(model: str, offered: Sequence[str]) -> NotFoundError:
    return NotFoundError(f"The model {model[:200]!r} is not served here: ask for {' or '.join(offered)}.")
