"""What every client does, whatever its transport. The synchronous clients run this code too."""

import json
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from openllm_client import bodies, replies
from openllm_client.base_client import BaseClient
from openllm_client.bodies import Message, ResponseFormat
from openllm_client.errors import ServerTimeoutError
from openllm_client.transport import Operation, StreamOperation, TryAgain, delay_before_retry
from openllm_core import ChatOutput, CompletionChunk, EmbeddingsOutput, GenerationOutput, LLMConfig, MetadataOutput
from openllm_core.exceptions import GenerationError, OpenLLMException

_PROBE_TIMEOUT = 5.0
_PROBE_INTERVAL = 0.2


class AsyncClient(BaseClient):
    """The methods of `AsyncHTTPClient` and its kin. `generation` stands for any field of `GenerationConfig`."""

    _known_metadata: MetadataOutput | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the client's connections."""
        await self._transport.aclose()

    @property
    def helpers(self) -> "AsyncHelpers":
        return AsyncHelpers(self)

    @property
    async def metadata(self) -> MetadataOutput:
        """What the server serves. It is asked once."""
        if self._known_metadata is None:
            body = bodies.without_unset(model=self._options.model) or None
            self._known_metadata = replies.read(await self._call("metadata", body), MetadataOutput)
        return self._known_metadata

    @property
    async def model_name(self) -> str:
        return (await self.metadata).model_name

    @property
    async def model_id(self) -> str:
        return (await self.metadata).model_id

    @property
    async def backend(self) -> str:
        return (await self.metadata).backend

    @property
    async def configuration(self) -> dict[str, Any]:
        return dict(json.loads((await self.metadata).configuration))

    async def query(self, /, prompt: str, **generation: Any) -> str:
        """The text that continues the prompt."""
        return (await self.generate(prompt, **generation)).outputs[0].text

    async def generate(
        self,
        /,
        prompt: str,
        llm_config: LLMConfig | Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        adapter_name: str | None = None,
        **generation: Any,
    ) -> GenerationOutput:
        """Continue the prompt. What is not set here takes the server's default."""
        body = bodies.generation(prompt, llm_config, stop, adapter_name, generation)
        return replies.read(await self._call("generate", body), GenerationOutput)

    async def generate_iterator(
        self,
        /,
        prompt: str,
        llm_config: LLMConfig | Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        adapter_name: str | None = None,
        **generation: Any,
    ) -> AsyncGenerator[GenerationOutput, None]:
        """Yield the deltas of `generate`. Closing the iterator stops the server's work."""
        body = bodies.generation(prompt, llm_config, stop, adapter_name, generation)
        async with aclosing(self._stream("generate", body)) as events:
            async for event in events:
                yield replies.read(event, GenerationOutput)

    async def generate_stream(
        self,
        /,
        prompt: str,
        llm_config: LLMConfig | Mapping[str, Any] | None = None,
        stop: str | Sequence[str] | None = None,
        adapter_name: str | None = None,
        **generation: Any,
    ) -> AsyncGenerator[CompletionChunk, None]:
        """Yield the pieces of text of `generate_iterator`, each with its choice's `index`."""
        async with aclosing(self.generate_iterator(prompt, llm_config, stop, adapter_name, **generation)) as deltas:
            async for delta in deltas:
                for chunk in delta.outputs:
                    yield chunk

    async def chat(
        self,
        /,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: ResponseFormat | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter_name: str | None = None,
        **generation: Any,
    ) -> ChatOutput:
        """The assistant's next turn. Messages and tools have OpenAI's shape.

        A part of a message may also be `{"type": "image", "image": X}`, with bytes, a `Path` or a Pillow image.
        """
        body = bodies.chat(messages, tools, tool_choice, response_format, chat_template_kwargs, generation)
        body |= bodies.without_unset(model=adapter_name)
        return replies.read_chat(await self._call("chat", body), response_format)

    async def chat_iterator(
        self,
        /,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: ResponseFormat | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        adapter_name: str | None = None,
        **generation: Any,
    ) -> AsyncGenerator[ChatOutput, None]:
        """Yield the deltas of `chat`. The last one has the usage."""
        body = bodies.chat(messages, tools, tool_choice, response_format, chat_template_kwargs, generation)
        body |= bodies.without_unset(model=adapter_name, stream=True, stream_options={"include_usage": True})
        async with aclosing(self._stream("chat", body)) as events:
            async for event in events:
                yield replies.read_chat_delta(event)

    async def embed(self, texts: str | Sequence[str]) -> EmbeddingsOutput:
        """One vector for each text."""
        body = [texts] if isinstance(texts, str) else list(texts)
        if not self._options.model:
            return replies.read(await self._call("embed", body), EmbeddingsOutput)
        return replies.read_embeddings(await self._call("embed", {"input": body}))  # Only OpenAI's form names a model.

    async def health(self) -> bool:
        """Whether the server is ready now. A server that cannot be reached is not."""
        try:
            return await self._probe() is None
        except OpenLLMException:
            return False

    async def wait_until_server_ready(self, timeout: float | None = None) -> None:
        """Return once the server is ready. Give up after `timeout` seconds, or else after the client's timeout."""
        timeout = self._options.timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        while problem := await self._probe():
            if time.monotonic() >= deadline:
                raise ServerTimeoutError(f"The server is not ready after {timeout:g} s: {problem}")
            await self._transport.sleep(_PROBE_INTERVAL)

    async def _probe(self) -> OpenLLMException | None:
        """Why the server is not ready yet. A failure that waiting cannot cure is raised."""
        try:
            await self._transport.call("health", timeout=min(self._options.timeout, _PROBE_TIMEOUT))
        except TryAgain as failure:
            return failure.error
        except (ServerTimeoutError, GenerationError) as error:
            return error
        return None

    async def _call(self, operation: Operation, body: Any = None) -> Any:
        num_retries = 0
        while True:
            try:
                return await self._transport.call(operation, body)
            except TryAgain as failure:
                await self._back_off(failure, num_retries)
            num_retries += 1

    async def _stream(self, operation: StreamOperation, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        num_retries = 0
        while True:
            try:
                async with aclosing(self._transport.stream(operation, body)) as events:
                    async for event in events:
                        yield event
                return
            except TryAgain as failure:
                await self._back_off(failure, num_retries)
            num_retries += 1

    async def _back_off(self, failure: TryAgain, num_retries: int) -> None:
        delay = delay_before_retry(failure, num_retries, self._options)
        if delay is None:
            raise failure.error from failure.__cause__
        await self._transport.sleep(delay)


class AsyncHelpers:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client

    async def messages(
        self, messages: Sequence[Message], add_generation_prompt: bool | None = None, *, adapter_name: str | None = None
    ) -> str:
        """The prompt that the server's chat template, or the adapter's, makes of the messages."""
        body = bodies.without_unset(
            messages=list(messages), add_generation_prompt=add_generation_prompt, adapter_name=adapter_name
        )
        return str(await self._client._call("render_chat", body))
