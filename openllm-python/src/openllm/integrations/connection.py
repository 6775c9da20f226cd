"""The seam under every adapter: one way to ask a model, wherever it runs, and one shape of answer."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing
from typing import Any

import attrs

from openllm.integrations.endpoint import Description, Endpoint, Options
from openllm.llm import blocking
from openllm.llm.once import Once
from openllm.llm.streams import join_deltas
from openllm.text.templates.messages import Message
from openllm_core.exceptions import NotFoundError
from openllm_core.schemas import ChatOutput, GenerationOutput, Usage

Prompt = str | Sequence[Message]
"""A text to continue as it is, or a conversation to answer."""

_NUM_PROMPTS_AT_ONCE = 64
"""The engine's default batch. The others wait here, not in a queue that other callers need."""


class Connection:
    """A reply is a `ChatOutput`, for a text too.

    In a stream only the last delta has `finish_reason` and `usage`, and only a call's first piece its id and name.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._endpoints: dict[str, Endpoint] = {}
        self._descriptions: dict[str | None, Once[Description]] = {}
        self._has_chat_template: dict[tuple[str | None, str | None], bool] = {}

    def endpoint_for(self, options: Options) -> Endpoint:
        """That of the `model` among the options."""
        if not (name := options.get("model")):
            return self.endpoint
        return self._endpoints.get(name) or self._endpoints.setdefault(name, self.endpoint.for_model(name))

    def describe(self, options: Options) -> Description:
        return self._description(options).get(self.endpoint_for(options).describe)

    def _description(self, options: Options) -> Once[Description]:
        return self._descriptions.setdefault(options.get("model"), Once())

    def has_chat_template(self, options: Options) -> bool:
        """Whether the model has a format of its own for conversations, not just the plain transcript."""
        from openllm.text.templates.chat_format import ChatFormat
        from openllm.text.templates.conversation import Conversation

        probe = [{"role": "user", "content": "Hello"}]
        adapter = self.adapter(options)
        if (key := (options.get("model"), adapter)) not in self._has_chat_template:
            plain = ChatFormat({}, {}).render(Conversation(messages=probe))
            self._has_chat_template[key] = self.endpoint_for(options).render_chat(probe, adapter) != plain
        return self._has_chat_template[key]

    def adapter(self, options: Options) -> str | None:
        """The adapter that a call with these options would go to. Only `model` needs the model loaded to tell."""
        return (_with_adapter(options, self.describe(options)) if options.get("model") else options).get("adapter_name")

    def model_name(self, options: Options) -> str:
        return str(options.get("model") or self.describe(options).names[0])

    # Each blocking method loads the model first, in the caller's thread, where Ctrl-C can end a download.

    def stream(self, prompt: Prompt, options: Options) -> Generator[ChatOutput, None, None]:
        self.describe(options)
        return blocking.iterate(self.astream(prompt, options))

    def reply(self, prompt: Prompt, options: Options) -> ChatOutput:
        self.describe(options)
        return blocking.run(self.areply(prompt, options))

    def replies(self, prompts: Sequence[Prompt], options: Options) -> list[ChatOutput]:
        self.describe(options)
        return blocking.run(self.areplies(prompts, options))

    async def astream(self, prompt: Prompt, options: Options) -> AsyncGenerator[ChatOutput, None]:
        description = await self._description(options).without_blocking(functools.partial(self.describe, options))
        endpoint, options = self.endpoint_for(options), _with_adapter(options, description)
        if isinstance(prompt, str):
            deltas = _from_generation(endpoint.generate(prompt, options))
        else:
            deltas = _from_chat(endpoint.chat(prompt, options))
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta

    async def areply(self, prompt: Prompt, options: Options) -> ChatOutput:
        return join_deltas([delta async for delta in self.astream(prompt, options)])

    async def areplies(self, prompts: Sequence[Prompt], options: Options) -> list[ChatOutput]:
        """They share the engine's batch. If one fails, the others are aborted."""
        places = asyncio.Semaphore(_NUM_PROMPTS_AT_ONCE)

        async def answer(prompt: Prompt) -> ChatOutput:
            async with places:
                return await self.areply(prompt, options)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(answer(prompt)) for prompt in prompts]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]


def _with_adapter(options: Options, description: Description) -> dict[str, Any]:
    """`model` means what it does in a request to the server."""
    others = dict(options)
    model = others.pop("model", None)
    if model in description.adapters:
        return {"adapter_name": model, **others}
    if model and model not in description.names:
        offered = " or ".join([*description.names, *description.adapters])
        raise NotFoundError(f"The model {model!r} is not loaded: ask for {offered}, or leave `model` out.")
    return others


async def _from_generation(outputs: AsyncGenerator[GenerationOutput, None]) -> AsyncGenerator[ChatOutput, None]:
    usage, end = Usage(), ChatOutput()
    async with aclosing(outputs):
        async for output in outputs:
            usage.prompt_tokens = usage.prompt_tokens or len(output.prompt_token_ids or ())
            usage.cached_tokens = usage.cached_tokens or output.num_cached_tokens
            for chunk in output.outputs:
                usage.completion_tokens += len(chunk.token_ids)
                end.finish_reason = chunk.finish_reason
                if chunk.text:
                    yield ChatOutput(text=chunk.text)
    yield attrs.evolve(end, usage=usage)


async def _from_chat(deltas: AsyncGenerator[ChatOutput, None]) -> AsyncGenerator[ChatOutput, None]:
    end, calls_begun = ChatOutput(), set[int]()
    async with aclosing(deltas):
        async for delta in deltas:
            end.finish_reason = delta.finish_reason or end.finish_reason
            end.usage = delta.usage or end.usage
            pieces = []
            for piece in delta.tool_calls:
                pieces.append(attrs.evolve(piece, id="", name="") if piece.index in calls_begun else piece)
                calls_begun.add(piece.index)
            if delta.text or delta.reasoning or pieces:
                yield ChatOutput(text=delta.text, reasoning=delta.reasoning, tool_calls=pieces)
    yield end
