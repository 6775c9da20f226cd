"""A handle on an `LLM`, for a user's own BentoML service and for LangChain."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import attrs

from openllm_core.configuration import LLMConfig

if TYPE_CHECKING:
    from openllm.llm import LLM

T = TypeVar("T")


@attrs.frozen
class RunnerMethod(Generic[T]):
    run: Callable[..., T]
    async_run: Callable[..., Awaitable[T]]

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        return self.run(*args, **kwargs)


class ModelRunner:
    """The model runs in the process that calls it, where concurrent calls share a batch."""

    supports_embeddings = True

    def __init__(self, llm: "LLM") -> None:
        self.llm = llm
        self.name = f"llm-{llm.config.start_name}-runner"
        self.run = llm.predict
        self.async_run = llm.apredict
        self.generate = RunnerMethod(llm.generate, llm.agenerate)
        self.generate_one = RunnerMethod(llm.generate_one, llm.agenerate_one)
        self.generate_iterator = llm.generate_iterator
        self.agenerate_iterator = llm.agenerate_iterator
        self.embeddings = self.embed = RunnerMethod(llm.embeddings, llm.aembeddings)

    def __call__(self, prompt: str, **kwargs: Any) -> str:
        return self.llm(prompt, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.name} for {self.llm.model_id}>"

    def init_local(self, quiet: bool = False) -> None:
        """Load the model now. `quiet` is taken for the sake of code written for BentoML's old runners."""
        self.llm.load()

    @property
    def config(self) -> LLMConfig:
        return self.llm.config

    @property
    def backend(self) -> str:
        return self.llm.backend

    @property
    def llm_type(self) -> str:
        return self.llm.llm_type

    @property
    def identifying_params(self) -> Mapping[str, str]:
        return self.llm.identifying_params

    @property
    def has_adapters(self) -> bool:
        return bool(self.peft_adapters)

    @property
    def peft_adapters(self) -> Mapping[str, str]:
        """Each adapter's type, by its name."""
        return self.llm.adapters
