"""Opening a generation, a chat or a batch, through a subclass's hooks where it has any."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from openllm.lanes import in_lane, size_of
from openllm.llm.batch import run_batch
from openllm.llm.chat_stream import ChatStream
from openllm.llm.hooks import Keywords, RequestHooks
from openllm.llm.parts import Parts
from openllm.llm.pipeline import Pipeline, Prompt
from openllm.llm.prompts import read_token_ids
from openllm.llm.streams import GenerationStream
from openllm.text.response_format import read_response_format
from openllm.text.templates.chat_format import Conversation
from openllm.text.templates.messages import Message, read_messages
from openllm.text.templates.template_inputs import check_input
from openllm.text.templates.tools import Tool, ToolUse, read_tools
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import GenerationOutput


def read_conversation(
    messages: str | Sequence[Message],
    tools: Sequence[Tool] | None,
    add_generation_prompt: bool | None,
    continue_final_message: bool | None,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> Conversation:
    check_input(tools, "tools")
    check_input(chat_template_kwargs, "chat_template_kwargs")
    read_tools(tools)
    return Conversation(
        messages=read_messages(messages),
        tools=tools or (),
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables=chat_template_kwargs or {},
    )


def _width(config: LLMConfig, keywords: Keywords) -> int:
    """How many of the engine's places one request takes."""
    known = GenerationConfig.keywords()
    asked = config.generation_config.updated(**{name: value for name, value in keywords.items() if name in known})
    return max(asked.n, asked.best_of or 1, asked.num_beams)


@attrs.frozen
class Requests:
    _parts: Parts
    _hooks: RequestHooks

    async def open_generation(self, prompt: Prompt, keywords: Keywords) -> GenerationStream:
        pipeline = await self._pipeline()
        for_postprocess: Keywords = {}
        if self._hooks.sanitize_parameters:
            text = _as_text(prompt, pipeline)
            sanitized, keywords, for_postprocess = await self._hooks.sanitize(text, keywords)
            prompt = prompt if sanitized == text else sanitized  # Ids may not survive a trip through text.
        return await self._open(pipeline, prompt, keywords, for_postprocess)

    async def open_chat(self, conversation: Conversation, use: ToolUse, keywords: Keywords) -> ChatStream:
        pipeline = await self._pipeline()
        for_postprocess: Keywords = {}
        if self._hooks.sanitize_parameters:
            messages, keywords, for_postprocess = await self._hooks.sanitize_chat(conversation.messages, keywords)
            conversation = attrs.evolve(conversation, messages=messages)
        structure = read_response_format(keywords.get("response_format"))
        adapter = keywords.get("adapter_name")
        size = size_of(conversation.messages, conversation.tools, conversation.variables, keywords)
        plan = await in_lane(size, lambda: self._parts.chat_format(adapter).plan(conversation, use, structure))
        keywords = {**keywords, "response_format": plan.constraint}
        try:
            stream = await self._open(pipeline, plan.prompt, keywords, for_postprocess)
        except ValidationError as error:
            if use.mode == "forced" and error.param == "response_format":
                raise type(error)(f"A call of these tools cannot be forced. {error}", param="tools") from error
            raise
        return ChatStream(stream, plan.reply_format, None if use.mode == "forced" else structure.parse)

    async def batch(self, prompts: Sequence[Prompt], keywords: Keywords) -> list[GenerationOutput]:
        if not isinstance(prompts, list | tuple):
            raise ValidationError(f"prompts must be a list, not {type(prompts).__name__}.", param="prompts")
        pipeline = await self._pipeline()
        name = keywords.get("request_id")
        calls = [
            (prompt, {**keywords, "request_id": f"{name}-{position}"} if name else keywords)
            for position, prompt in enumerate(prompts)
        ]
        engine, width = self._parts.engine, _width(self._parts.files.config(), keywords)
        if self._hooks.generate:
            window = max(1, engine.max_num_seqs // width)
            return await run_batch(calls, lambda call: self._open(pipeline, *call, {}), window=window)
        # Every prompt is checked first, so that a bad one does not waste the work on the others.
        jobs = await in_lane(size_of(prompts), lambda: [pipeline.prepare(*call) for call in calls])
        # As many wait as run: a place that comes free is then filled in the same step, and other callers have room.
        num_sequences = engine.max_num_seqs + min(engine.max_num_seqs, engine.max_queue // 2)
        return await run_batch(jobs, pipeline.submit_when_there_is_room, window=max(1, num_sequences // width))

    async def _open(
        self, pipeline: Pipeline, prompt: Prompt, keywords: Keywords, for_postprocess: Keywords
    ) -> GenerationStream:
        if self._hooks.generate:
            text = _as_text(prompt, pipeline)
            return await self._hooks.open_own_generate(text, keywords, for_postprocess, pipeline.tokenizer)
        return self._hooks.postprocessed(await pipeline.open(prompt, keywords), for_postprocess)

    async def _pipeline(self) -> Pipeline:
        return await self._parts.loaded_pipeline.without_blocking(self._parts.pipeline)


def _as_text(prompt: Prompt, pipeline: Pipeline) -> str:
    if isinstance(prompt, str):
        return prompt
    token_ids = read_token_ids(prompt, pipeline.backend.vocab_size, param="prompt")
    return pipeline.tokenizer.decode(token_ids, skip_special_tokens=False)
