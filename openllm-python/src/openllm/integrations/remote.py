"""A served model as an `Endpoint`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from openllm.integrations.endpoint import Description, Options
from openllm.llm import blocking
from openllm.text.templates.messages import Message
from openllm.text.templates.tools import Tool
from openllm_client import AsyncHTTPClient, bodies, replies
from openllm_client.transport import Operation
from openllm_core.exceptions import NotFoundError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import ChatOutput, GenerationOutput

_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class _Client(AsyncHTTPClient):
    """The client's retries and errors, for the routes and fields that its own methods leave out."""

    async def ask(self, operation: Operation, body: Any = None) -> Any:
        return await self._call(operation, body)

    def chat_events(self, body: Options) -> AsyncGenerator[Any, None]:
        return self._stream("chat", {**body, "stream": True, "stream_options": {"include_usage": True}})


class Remote:
    """It keeps no connection open between calls, so there is nothing to close."""

    def __init__(
        self, address: str | None, timeout: float, api_key: str | None, max_retries: int, model: str | None = None
    ) -> None:
        self._arguments = (address, timeout, api_key, max_retries)
        self._model = model
        self._client = _Client(address, timeout, api_key=api_key, max_retries=max_retries, model=model)

    @property
    def label(self) -> str:
        return self._client.address

    def for_model(self, name: str) -> "Remote":
        return Remote(*self._arguments, model=name)

    def describe(self) -> Description:
        models = self._ask("models")["data"]
        owners = {model["id"]: model["parent"] or model.get("alias_of") or model["id"] for model in models}
        if self._model and self._model not in owners:
            raise NotFoundError(f"The model {self._model!r} is not served there: ask for {' or '.join(owners)}.")
        defaults = blocking.run(self._configuration())["generation_config"]
        default = min(models, key=lambda model: model.get("kind", "generates") != "generates")
        own = [model for model in models if owners[model["id"]] == owners[self._model or default["id"]]]
        return Description(
            names=[model["id"] for model in own if not model["parent"]],
            adapters=[model["id"] for model in own if model["parent"]],
            context_length=own[0]["max_model_len"],
            max_new_tokens=defaults["max_new_tokens"],
        )

    def embedding_model_id(self) -> str:
        return str(self._ask("embed", {"input": "?"})["model"])  # Only a reply names it.

    def render_chat(self, messages: Sequence[Message], adapter: str | None) -> str:
        return blocking.run(self._client.helpers.messages(messages, adapter_name=adapter))

    def tokenize(self, text: str) -> list[int]:
        return list(self._ask("tokenize", {"prompt": text, "add_special_tokens": False})["tokens"])

    def tokenize_chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, adapter: str | None
    ) -> list[int]:
        return list(self._ask("tokenize", {"messages": messages, "tools": tools, "model": adapter})["tokens"])

    def generate(self, prompt: str, options: Options) -> AsyncGenerator[GenerationOutput, None]:
        return self._client.generate_iterator(prompt, **options)

    async def chat(self, messages: Sequence[Message], options: Options) -> AsyncGenerator[ChatOutput, None]:
        settings = dict(options)
        body = {name: settings.pop(name, None) for name in _CHAT_OPTIONS}
        body |= {"messages": messages, "model": settings.pop("adapter_name", None)}
        body |= GenerationConfig.checked(settings)  # The route would ignore a misspelt key.
        async with aclosing(self._client.chat_events(bodies.without_unset(**body))) as events:
            async for event in events:
                yield replies.read_chat_delta(event)

    async def embed(self, texts: Sequence[str], options: Options) -> list[list[float]]:
        reply = await self._client.ask("embed", {"input": texts, **options})
        return [item["embedding"] for item in reply["data"]]

    def _ask(self, operation: Operation, body: Any = None) -> Any:
        return blocking.run(self._client.ask(operation, body))

    async def _configuration(self) -> dict[str, Any]:
        return await self._client.configuration
