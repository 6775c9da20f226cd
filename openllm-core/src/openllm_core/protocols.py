"""The shapes of a model, of its handle and of the hooks that a subclass of `openllm.LLM` may override."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from openllm_core.configuration import LLMConfig
from openllm_core.schemas import EmbeddingsOutput, GenerationOutput


@runtime_checkable
class LLMRunnable(Protocol):
    """What a runner drives. `openllm.LLM` is one."""

    def generate(self, prompt: str, **kwargs: Any) -> GenerationOutput: ...

    async def agenerate(self, prompt: str, **kwargs: Any) -> GenerationOutput: ...

    def generate_iterator(self, prompt: str, **kwargs: Any) -> Iterator[GenerationOutput]: ...

    def agenerate_iterator(self, prompt: str, **kwargs: Any) -> AsyncIterator[GenerationOutput]: ...

    def embeddings(self, texts: Sequence[str]) -> EmbeddingsOutput: ...


@runtime_checkable
class LLMRunner(Protocol):
    """A handle on a model, for a BentoML service or for LangChain. `openllm.Runner` gives one."""

    @property
    def config(self) -> LLMConfig: ...

    @property
    def backend(self) -> str: ...

    @property
    def llm_type(self) -> str: ...

    @property
    def identifying_params(self) -> Mapping[str, str]: ...

    @property
    def supports_embeddings(self) -> bool: ...

    def __call__(self, prompt: str, **kwargs: Any) -> str: ...

    def init_local(self) -> None:
        """Load the model in this process."""


class import_model_protocol(Protocol):
    """Put a model's files in the store under `tag`, and return the entry."""

    def __call__(self, model_id: str, tag: str, **kwargs: Any) -> Any: ...


class load_model_protocol(Protocol):
    """Return the transformers model."""

    def __call__(self, **kwargs: Any) -> Any: ...


class load_tokenizer_protocol(Protocol):
    """Return the transformers tokenizer."""

    def __call__(self, **kwargs: Any) -> Any: ...


class llm_post_init_protocol(Protocol):
    """Finish setting up an `LLM`, before any weights load."""

    def __call__(self) -> None: ...
