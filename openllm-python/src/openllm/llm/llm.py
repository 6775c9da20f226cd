"""`LLM`: a model to call from Python. Each blocking method runs its async twin."""

import functools
import json
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, overload

import attrs

from openllm import store
from openllm.lanes import in_lane, size_of
from openllm.llm import blocking
from openllm.llm.batches import naming_position, run_batch, when_there_is_room
from openllm.llm.hooks import REQUEST_HOOKS, SIZE_FIELDS, HookedPipeline, is_in_hook, marked_as_hook
from openllm.llm.loader import Loader
from openllm.llm.pipeline import Pipeline, encode_text, read_token_ids
from openllm.llm.request import GenerationRequest, Keywords, Prompt, salted
from openllm.llm.settings import LLMSettings
from openllm.llm.streams import ChatStream, GenerationStream
from openllm.llm.traits import Traits
from openllm.text.image_spans import pictures_of
from openllm.text.images.picture import DEFAULT_CAPS, ImageCaps
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.literal_text import control_tokens, cut_markers
from openllm.text.templates.messages import Message
from openllm.text.templates.tools import Tool
from openllm_core.backend import BackendStats
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import ForbiddenAttributeError, OpenLLMException, ValidationError
from openllm_core.schemas import ChatOutput, EmbeddingsOutput, GenerationOutput, RerankOutput

T = TypeVar("T")
Messages = str | Sequence[Message]

_CONVERSATION_KEYWORDS = frozenset(
    [
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "add_generation_prompt",
        "continue_final_message",
        "chat_template_kwargs",
        "image_caps",
    ]
)
_HOOK_FOR = {
    "model": "override load_model",
    "tokenizer": "override load_tokenizer",
    "config_class": "set it",
    "import_kwargs": "set it",
}


class LLM:
    """A language model, whose weights load on first use. It may be shared among threads and event loops.

    `model_id` is a hub id, `id:revision`, a folder or a family's name. `settings` are the model and engine flags of
    `openllm start`, and defaults for any generation field. The `kwargs` of a call are generation fields,
    `response_format`, `adapter_name` and `request_id`, and for a completion `suffix` and `other_files`. An unknown
    keyword is an error in both places.
    """

    config_class: ClassVar[type[LLMConfig] | None] = None
    """The family. Unset, it follows the model's id."""
    import_kwargs: ClassVar[Mapping[str, Any]] = {}
    """Keywords for the model's loader, and with the prefix `_tokenizer_` for the tokenizer's."""

    def __init__(
        self, model_id: str | os.PathLike[str] | None = None, llm_config: LLMConfig | None = None, **settings: Any
    ) -> None:
        keywords = {"model_id": model_id and os.fspath(model_id), **settings}
        hooks = [_override(self, name) for name in ("import_model", "load_model", "load_tokenizer")]
        read = LLMSettings.read(keywords, llm_config, self.config_class, self.import_kwargs, hooks[1] is not None)
        self._loader = Loader(read, *hooks, variant=type(self).__name__)
        engine = read.engine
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
            self._loader.limit_batch_size(max_batch_size)
        return ModelRunner(self)

    def load(self) -> None:
        """Load now what would otherwise load on first use."""
        self._loader.load()

    def close(self) -> None:
        """Fail what still runs, and free the models."""
        self._loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_id!r})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in _HOOK_FOR:
            raise ForbiddenAttributeError(f"{name} cannot be assigned: {_HOOK_FOR[name]} in a subclass.")
        super().__setattr__(name, value)

    @property
    def model_id(self) -> str:
        return self._loader.settings.model_id

    @property
    def llm_type(self) -> str:
        """The id as one word, `org--name`."""
        return self.model_id.replace("\\", "/").strip("./").replace("/", "--")

    @property
    def config(self) -> LLMConfig:
        """It holds the checkpoint's own defaults from when the files have been found."""
        return self._loader.config()

    @property
    def backend(self) -> str:
        return self._loader.backend_name()

    @property
    def runner_name(self) -> str:
        """How the `pt` backend computes a step, once it is loaded: fused, paged or plain. Otherwise it is empty."""
        return self._loader.runner_name()

    @property
    def model(self) -> Any:
        """The transformers model on `pt`, and the native engine elsewhere."""
        return self._loader.pipeline().backend.model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._loader.transformers_tokenizer()

    @property
    def tag(self) -> str:
        return self.make_tag()

    @property
    def identifying_params(self) -> dict[str, str]:
        config = self.config
        return {"configuration": config.model_dump_json(), "model_ids": json.dumps(config.family.model_ids)}

    @property
    def adapters(self) -> dict[str, str]:
        """Each adapter's type, by its name."""
        return self._loader.adapter_types()

    @property
    def context_length(self) -> int:
        return self._loader.context_length()

    @property
    def supports_generation(self) -> bool:
        """False for an embedding model or a cross-encoder."""
        return self._loader.generates()

    @property
    def embedding_model_id(self) -> str:
        return self._loader.embedding_model_id()

    @property
    def rerank_model_id(self) -> str | None:
        return self._loader.rerank_model_id()

    def stats(self) -> BackendStats:
        pipeline = self._loader.loaded_pipeline.value
        return pipeline.backend.stats() if pipeline else BackendStats()

    def make_tag(self) -> str:
        """The tag that the model has in the store, or would get. No weights are downloaded."""
        return self._loader.tag()

    def ensure_pretrained_exists(self) -> store.StoredModel:
        """The model's entry in the store, downloaded if need be."""
        return self._loader.stored()

    def tokenize(self, text: str, add_special_tokens: bool = True, *, parse_special: bool = True) -> list[int]:
        """The ids that `generate` would give the model. Without `parse_special`, control tokens' names stay text."""
        tokenizer = self._loader.tokenizer()
        if pictures_of(text) and parse_special:
            return self._loader.sight().tokenize(text, salted())
        text = text if parse_special else cut_markers(text, control_tokens(tokenizer))
        return encode_text(tokenizer, text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        token_ids = read_token_ids(token_ids, self._loader.vocab_size(), param="tokens")
        return self._loader.tokenizer().decode(token_ids, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What one token adds to a text, which may be part of a character."""
        [token_id] = read_token_ids([token_id], self._loader.vocab_size(), param="token_id")
        return self._loader.tokenizer().token_bytes(token_id)

    def prepare_for_training(self, adapter_type: str = "lora", **peft_kwargs: Any) -> tuple[Any, Any]:
        """A PEFT model and its tokenizer. They are copies, so this `LLM` goes on answering as before."""
        return self._loader.for_training(adapter_type, peft_kwargs)

    # Hooks

    def llm_post_init(self) -> None:
        """Hook: finish setting up, before any weights load."""

    def import_model(self, model_id: str, tag: str, **kwargs: Any) -> Any:
        """Hook: put the model in the store under `tag` and return the entry. It runs while that tag is missing."""
        return self._loader.store_as(model_id, tag)

    def load_model(self, **kwargs: Any) -> Any:
        """Hook: return the transformers model. `kwargs` are those for its `from_pretrained`."""
        return self._loader.load_transformers_model(kwargs)

    def load_tokenizer(self, **kwargs: Any) -> Any:
        """Hook: return the transformers tokenizer. `kwargs` are those for its `from_pretrained`."""
        return self._loader.load_transformers_tokenizer(**kwargs)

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
        """Continue a text or a list of token ids, or fill the gap between a text and a `suffix`. It is also a hook."""
        self._load_here()
        return blocking.run(self.agenerate(prompt, **kwargs))

    async def agenerate(self, prompt: Prompt, **kwargs: Any) -> GenerationOutput:
        return await (await self._open_generation(prompt, kwargs, ["generate"])).collect()

    def generate_iterator(self, prompt: Prompt, **kwargs: Any) -> Generator[GenerationOutput, None, None]:
        """Yield what is new. Closing or dropping the iterator aborts the work."""
        self._load_here()
        return blocking.iterate(self.agenerate_iterator(prompt, **kwargs))

    async def agenerate_iterator(self, prompt: Prompt, **kwargs: Any) -> AsyncGenerator[GenerationOutput, None]:
        async with aclosing(await self._open_generation(prompt, kwargs, ["generate"])) as stream:
            async for delta in stream:
                yield delta

    def generate_batch(self, prompts: Sequence[Prompt], **kwargs: Any) -> list[GenerationOutput]:
        """Continue any number of prompts, as many at once as the engine takes. The results are in their order."""
        self._load_here()
        return blocking.run(self.agenerate_batch(prompts, **kwargs))

    async def agenerate_batch(self, prompts: Sequence[Prompt], **kwargs: Any) -> list[GenerationOutput]:
        if not isinstance(prompts, list | tuple):
            raise ValidationError(f"prompts must be a list, not {type(prompts).__name__}.", param="prompts")
        pipeline = await pipeline_of(self, ["generate"], read_first=SIZE_FIELDS)
        shared: GenerationRequest[Prompt] = pipeline.read("", kwargs)
        requests = [
            attrs.evolve(shared, prompt=prompt, id=shared.id and f"{shared.id}-{position}")
            for position, prompt in enumerate(prompts)
        ]
        return await pipeline.batch(requests) if requests else []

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
        return await self._open_generation(prompt, kwargs, REQUEST_HOOKS)

    # Chat

    def chat(self, messages: Messages, **kwargs: Any) -> ChatOutput:
        """The assistant's next message. The keywords are those of `open_chat`."""
        self._load_here()
        return blocking.run(self.achat(messages, **kwargs))

    async def achat(self, messages: Messages, **kwargs: Any) -> ChatOutput:
        pipeline, request = await self._read_chat(messages, kwargs, read_first=["n"])
        _refuse_several_choices(request)
        return (await (await pipeline.chat(request)).collect())[0]

    @overload
    def chat_batch(
        self, conversations: Sequence[Messages], *, return_exceptions: Literal[False] = False, **kwargs: Any
    ) -> list[ChatOutput]: ...

    @overload
    def chat_batch(
        self, conversations: Sequence[Messages], *, return_exceptions: bool, **kwargs: Any
    ) -> list[ChatOutput | OpenLLMException]: ...

    def chat_batch(self, conversations: Sequence[Messages], *, return_exceptions: bool = False, **kwargs: Any) -> Any:
        """`chat` for any number of conversations, as many at once as the engine takes. The replies are in their order.

        All are checked before any runs. With `return_exceptions`, one that fails has its error in its reply's place.
        """
        self._load_here()
        return blocking.run(self.achat_batch(conversations, return_exceptions=return_exceptions, **kwargs))

    @overload
    async def achat_batch(
        self, conversations: Sequence[Messages], *, return_exceptions: Literal[False] = False, **kwargs: Any
    ) -> list[ChatOutput]: ...

    @overload
    async def achat_batch(
        self, conversations: Sequence[Messages], *, return_exceptions: bool, **kwargs: Any
    ) -> list[ChatOutput | OpenLLMException]: ...

    async def achat_batch(
        self, conversations: Sequence[Messages], *, return_exceptions: bool = False, **kwargs: Any
    ) -> Any:
        if not isinstance(conversations, list | tuple) or any(isinstance(each, Mapping) for each in conversations):
            message = "conversations must be a list, of which each item is a text or a list of messages."
            raise ValidationError(message, param="conversations")
        own = _take_conversation_keywords(kwargs)
        pipeline = await pipeline_of(self, read_first=SIZE_FIELDS)
        shared = pipeline.read(Conversation.read("?"), kwargs)
        _refuse_several_choices(shared)

        async def read(position: int) -> GenerationRequest[Conversation]:
            conversation = await _read_conversation(conversations[position], own)
            return attrs.evolve(shared, prompt=conversation, id=shared.id and f"{shared.id}-{position}")

        async def finish(position: int) -> ChatOutput | OpenLLMException:
            try:
                with naming_position("conversations", position):
                    chat = checked.pop(position, None) or functools.partial(pipeline.chat, await read(position))
                    return (await (await when_there_is_room(chat)).collect())[0]
            except OpenLLMException as error:
                if return_exceptions:
                    return error
                raise

        positions = range(len(conversations))
        checked: dict[int, Callable[[], Awaitable[ChatStream]]] = {}
        for position in () if return_exceptions else positions:
            with naming_position("conversations", position):
                request = await read(position)
                chat = await when_there_is_room(functools.partial(pipeline.check_chat, request))
            if not request.prompt.pictures:  # Images are read again, so that a batch never holds all of them.
                checked[position] = chat
        return await run_batch(positions, finish, window=pipeline.batch_places // shared.width)

    def chat_iterator(self, messages: Messages, **kwargs: Any) -> Generator[ChatOutput, None, None]:
        self._load_here()
        return blocking.iterate(self.achat_iterator(messages, **kwargs))

    async def achat_iterator(self, messages: Messages, **kwargs: Any) -> AsyncGenerator[ChatOutput, None]:
        async with aclosing(await self.open_chat(messages, **kwargs)) as stream:
            async for delta in stream:
                yield delta

    async def open_chat(self, messages: Messages, **kwargs: Any) -> ChatStream:
        """Like `open_generation`. Messages, tools, `tool_choice` and `response_format` have OpenAI's shapes.

        It also takes the keywords of `render_chat`, `tool_choice` and `parallel_tool_calls`.
        """
        pipeline, request = await self._read_chat(messages, kwargs)
        return await pipeline.chat(request)

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Tool] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_caps: ImageCaps = DEFAULT_CAPS,
        adapter_name: str | None = None,
    ) -> str:
        """The prompt that `chat` would give the model, with the template's placeholder for each image."""
        conversation = Conversation.read(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            image_caps=image_caps,
        )
        return self._loader.chat_format(adapter_name).render(conversation)

    def tokenize_chat(self, messages: Messages, **kwargs: Any) -> list[int]:
        """The token ids of `render_chat`, with all those that stand for its images."""
        return self.tokenize(self.render_chat(messages, **kwargs))

    # Embeddings

    def embeddings(self, texts: str | Sequence[str] | Sequence[Sequence[int]], **kwargs: Any) -> EmbeddingsOutput:
        """A vector for each text. The keywords are those of `aembeddings`."""
        self._loader.embedder()
        return blocking.run(self.aembeddings(texts, **kwargs))

    async def aembeddings(
        self,
        texts: str | Sequence[str] | Sequence[Sequence[int]],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> EmbeddingsOutput:
        embedder = await self._loader.loaded_embedder.without_blocking(self._loader.embedder)
        inputs = [texts] if isinstance(texts, str) else texts
        return await embedder.embed(inputs, prompt_name=prompt_name, truncate=truncate, dimensions=dimensions)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        """How well each document answers the query, the best first."""
        self._loader.reranker()
        return blocking.run(self.arerank(query, documents, truncate=truncate))

    async def arerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> RerankOutput:
        reranker = await self._loader.loaded_reranker.without_blocking(self._loader.reranker)
        return await reranker.rerank(query, documents, truncate=truncate)

    def _load_here(self) -> None:
        """In the caller's thread, where Ctrl-C can end a download."""
        self._loader.pipeline()

    async def _open_generation(self, prompt: Prompt, keywords: Keywords, hook_names: Sequence[str]) -> GenerationStream:
        pipeline = await pipeline_of(self, hook_names)
        return await pipeline.generate(pipeline.read(prompt, keywords))

    async def _read_chat(
        self, messages: Messages, keywords: dict[str, Any], read_first: Sequence[str] = ()
    ) -> tuple[Pipeline | HookedPipeline, GenerationRequest[Conversation]]:
        conversation = await _read_conversation(messages, _take_conversation_keywords(keywords))
        pipeline = await pipeline_of(self, read_first=read_first)
        return pipeline, pipeline.read(conversation, keywords)


async def pipeline_of(
    llm: LLM, hook_names: Sequence[str] = REQUEST_HOOKS, *, read_first: Sequence[str] = ()
) -> Pipeline | HookedPipeline:
    """What answers its requests, loaded if need be. Those of the named hooks that its class overrides wrap it."""
    pipeline = await llm._loader.loaded_pipeline.without_blocking(llm._loader.pipeline)
    hooks = [_override(llm, name) if name in hook_names else None for name in REQUEST_HOOKS]
    if not any(hooks) or is_in_hook(llm):
        return pipeline
    return HookedPipeline(pipeline, llm._places_in_hooks, read_first, *hooks)


def identity_of(llm: LLM) -> dict[str, str]:
    """What its answers depend on, by names for people. The files are downloaded if need be, and not loaded."""
    return {"the model's class": type(llm).__qualname__, **llm._loader.identity()}


def _take_conversation_keywords(keywords: dict[str, Any]) -> Keywords:
    return {name: keywords.pop(name) for name in _CONVERSATION_KEYWORDS & keywords.keys()}


async def _read_conversation(messages: Messages, keywords: Keywords) -> Conversation:
    return await in_lane(size_of(messages, keywords), lambda: Conversation.read(messages, **keywords))


def _refuse_several_choices(request: GenerationRequest[Conversation]) -> None:
    if request.config.n > 1:
        raise ValidationError("chat gives one choice. For several, use chat_iterator or open_chat.", param="n")


def traits_of(llm: LLM, adapter: str | None = None) -> Traits:
    return Traits(llm._loader, adapter)


def _override(llm: LLM, name: str) -> Callable[..., Any] | None:
    """A subclass's own version of a hook, if it has one."""
    return None if getattr(type(llm), name) is getattr(LLM, name) else getattr(llm, name)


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
