"""`LLM`: a model to call from Python. Each blocking method runs its async twin."""

import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Generic, Self, TypeVar

import attrs

from openllm.lanes import in_lane, size_of
from openllm.llm import blocking
from openllm.llm.base import LoadableModel
from openllm.llm.chat_stream import ChatStream
from openllm.llm.hooks import REQUEST_HOOKS, RequestHooks, is_in_hook, marked_as_hook
from openllm.llm.pipeline import Prompt
from openllm.llm.requests import Requests, read_conversation
from openllm.llm.streams import GenerationStream
from openllm.text.templates.chat_format import Conversation
from openllm.text.templates.messages import Message
from openllm.text.templates.tools import Tool, ToolChoice, ToolUse, plan_tool_use
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import ChatOutput, EmbeddingsOutput, GenerationOutput, RerankOutput

T = TypeVar("T")
Messages = str | Sequence[Message]


class LLM(LoadableModel):
    """A language model, whose weights load on first use. It may be shared among threads and event loops.

    `model_id` is a hub id, `id:revision`, a folder or a family's name. `settings` are the model and engine flags of
    `openllm start`, and defaults for any generation field. The `kwargs` of a call are generation fields,
    `response_format`, `adapter_name` and `request_id`. An unknown keyword is an error in both places.
    """

    def __init__(
        self, model_id: str | os.PathLike[str] | None = None, llm_config: LLMConfig | None = None, **settings: Any
    ) -> None:
        super().__init__(llm_config, {"model_id": model_id and os.fspath(model_id), **settings})
        engine = self._parts.engine
        self._places_in_hooks = threading.Semaphore(engine.max_num_seqs + engine.max_queue)
        self.llm_post_init()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in REQUEST_HOOKS:
            if getattr(cls, name) is not getattr(LLM, name):
                setattr(cls, name, marked_as_hook(getattr(cls, name)))

    @classmethod
    def from_pretrained(
        cls, model_id: str | os.PathLike[str] | None = None, llm_config: LLMConfig | None = None, **settings: Any
    ) -> Self:
        return cls(model_id, llm_config, **settings)

    def to_runner(self, *, max_batch_size: int | None = None) -> "ModelRunner":
        """A handle for a BentoML service or LangChain. `max_batch_size` caps the requests that run at once."""
        if max_batch_size is not None:
            self._parts.limit_batch_size(max_batch_size)
        return ModelRunner(self)

    # Hooks

    def llm_post_init(self) -> None:
        """Hook: finish setting up, before any weights load."""

    def sanitize_parameters(self, prompt: str, **kwargs: Any) -> tuple[str, dict[str, Any], dict[str, Any]]:
        """Hook: give the prompt, the keywords for `generate`, and those for `postprocess_generate`."""
        return prompt, kwargs, {}

    def postprocess_generate(self, prompt: str, result: GenerationOutput, **kwargs: Any) -> str:
        """Hook: give the answer's text."""
        return result.outputs[0].text

    # Completion

    def __call__(self, prompt: str, **kwargs: Any) -> str:
        return self.predict(prompt, **kwargs)

    def predict(self, prompt: str, **kwargs: Any) -> str:
        """The text of `sanitize_parameters`, then `generate`, then `postprocess_generate`."""
        self._load_here()
        return blocking.run(self.apredict(prompt, **kwargs))

    async def apredict(self, prompt: str, **kwargs: Any) -> str:
        stream = await self.open_generation(prompt, **kwargs)
        return (await stream.collect()).outputs[0].text

    def generate(self, prompt: Prompt, **kwargs: Any) -> GenerationOutput:
        """Continue a text or a list of token ids. It is also a hook."""
        self._load_here()
        return blocking.run(self.agenerate(prompt, **kwargs))

    async def agenerate(self, prompt: Prompt, **kwargs: Any) -> GenerationOutput:
        stream = await self._requests("generate").open_generation(prompt, kwargs)
        return await stream.collect()

    def generate_iterator(self, prompt: Prompt, **kwargs: Any) -> Generator[GenerationOutput, None, None]:
        """Yield what is new. Closing or dropping the iterator aborts the work."""
        self._load_here()
        return blocking.iterate(self.agenerate_iterator(prompt, **kwargs))

    async def agenerate_iterator(self, prompt: Prompt, **kwargs: Any) -> AsyncGenerator[GenerationOutput, None]:
        async with aclosing(await self._requests("generate").open_generation(prompt, kwargs)) as stream:
            async for delta in stream:
                yield delta

    def generate_batch(self, prompts: Sequence[Prompt], **kwargs: Any) -> list[GenerationOutput]:
        """Continue any number of prompts, as many at once as the engine takes. The results are in their order."""
        self._load_here()
        return blocking.run(self.agenerate_batch(prompts, **kwargs))

    async def agenerate_batch(self, prompts: Sequence[Prompt], **kwargs: Any) -> list[GenerationOutput]:
        return await self._requests("generate").batch(prompts, kwargs)

    def generate_one(self, prompt: str, stop: Sequence[str] | None = None, **kwargs: Any) -> list[dict[str, str]]:
        """The answer in the shape of a transformers pipeline's."""
        self._load_here()
        return blocking.run(self.agenerate_one(prompt, stop, **kwargs))

    async def agenerate_one(
        self, prompt: str, stop: Sequence[str] | None = None, **kwargs: Any
    ) -> list[dict[str, str]]:
        stream = await self.open_generation(prompt, stop=stop, **kwargs)
        return [{"generated_text": choice.text} for choice in (await stream.collect()).outputs]

    async def open_generation(self, prompt: Prompt, **kwargs: Any) -> GenerationStream:
        """Check and queue a request as the server does, through every hook. A refusal comes before any delta."""
        return await self._requests(*REQUEST_HOOKS).open_generation(prompt, kwargs)

    # Chat

    def chat(self, messages: Messages, **kwargs: Any) -> ChatOutput:
        """The assistant's next message. The keywords are those of `open_chat`."""
        self._load_here()
        return blocking.run(self.achat(messages, **kwargs))

    async def achat(self, messages: Messages, **kwargs: Any) -> ChatOutput:
        if self.config.generation_config.updated(n=kwargs.get("num_return_sequences") or kwargs.get("n")).n > 1:
            raise ValidationError("chat gives one choice. For several, use chat_iterator or open_chat.", param="n")
        stream = await self.open_chat(messages, **kwargs)
        return (await stream.collect())[0]

    def chat_iterator(self, messages: Messages, **kwargs: Any) -> Generator[ChatOutput, None, None]:
        self._load_here()
        return blocking.iterate(self.achat_iterator(messages, **kwargs))

    async def achat_iterator(self, messages: Messages, **kwargs: Any) -> AsyncGenerator[ChatOutput, None]:
        async with aclosing(await self.open_chat(messages, **kwargs)) as stream:
            async for delta in stream:
                yield delta

    async def open_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> ChatStream:
        """Like `open_generation`. Messages, tools, `tool_choice` and `response_format` have OpenAI's shapes."""

        def read() -> tuple[Conversation, ToolUse]:
            conversation = read_conversation(
                messages, tools, add_generation_prompt, continue_final_message, chat_template_kwargs
            )
            return conversation, plan_tool_use(tools, tool_choice, parallel_tool_calls)

        conversation, use = await in_lane(size_of(messages, tools, chat_template_kwargs), read)
        return await self._requests(*REQUEST_HOOKS).open_chat(conversation, use, kwargs)

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Tool] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter_name: str | None = None,
    ) -> str:
        """The prompt that `chat` would give the model."""
        return self._parts.chat_format(adapter_name).render(
            read_conversation(messages, tools, add_generation_prompt, continue_final_message, chat_template_kwargs)
        )

    def tokenize_chat(self, messages: Messages, **kwargs: Any) -> list[int]:
        """The token ids of `render_chat`."""
        return self.tokenize(self.render_chat(messages, **kwargs))

    # Embeddings

    def embeddings(self, texts: str | Sequence[str] | Sequence[Sequence[int]], **kwargs: Any) -> EmbeddingsOutput:
        """A vector for each text. The keywords are those of `aembeddings`."""
        self._parts.embedder()
        return blocking.run(self.aembeddings(texts, **kwargs))

    async def aembeddings(
        self,
        texts: str | Sequence[str] | Sequence[Sequence[int]],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> EmbeddingsOutput:
        embedder = await self._parts.loaded_embedder.without_blocking(self._parts.embedder)
        inputs = [texts] if isinstance(texts, str) else texts
        return await embedder.embed(inputs, prompt_name=prompt_name, truncate=truncate, dimensions=dimensions)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        """How well each document answers the query, the best first."""
        self._parts.reranker()
        return blocking.run(self.arerank(query, documents, truncate=truncate))

    async def arerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        reranker = await self._parts.loaded_reranker.without_blocking(self._parts.reranker)
        return await reranker.rerank(query, documents, truncate=truncate)

    def _load_here(self) -> None:
        """In the caller's thread, where Ctrl-C can end a download."""
        self._parts.pipeline()

    def _requests(self, *hook_names: str) -> Requests:
        applied = () if is_in_hook(self) else hook_names
        sanitize, generate, postprocess = (
            self._override(name, LLM) if name in applied else None for name in REQUEST_HOOKS
        )
        return Requests(self._parts, RequestHooks(sanitize, generate, postprocess, self._places_in_hooks))


@attrs.frozen
class RunnerMethod(Generic[T]):
    run: Callable[..., T]
    async_run: Callable[..., Awaitable[T]]

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        return self.run(*args, **kwargs)


class ModelRunner:
    """A handle for a user's own BentoML service, or for LangChain. The model runs in the process that calls it."""

    supports_embeddings = True

    def __init__(self, llm: LLM) -> None:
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

    def init_local(self) -> None:
        """Load the model now."""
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
