"""How one model chats: the prompt that a conversation becomes, and what its replies look like."""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import attrs

from openllm.text.replies.reply import THINKING_TAGS, ReplyFormat
from openllm.text.replies.tool_formats import MISTRAL, TAGGED, detect_tool_format, read_bare_calls, read_forced_calls
from openllm.text.response_format import Structure, schema_constraint, schema_of
from openllm.text.templates.messages import (
    Message,
    check_input,
    read_messages,
    with_short_call_ids,
    without_system_role,
)
from openllm.text.templates.template import FAMILY_TEMPLATE, PLAIN_STOPS, PLAIN_TEMPLATE, ChatTemplate
from openllm.text.templates.tools import (
    NO_TOOL_USE,
    Tool,
    ToolChoice,
    ToolUse,
    calls_schema,
    plan_tool_use,
    spell_out_tools,
)
from openllm.text.templates.turn_end import TurnEnd, find_turn_end
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError

_OUR_VARIABLES = ("messages", "tools", "add_generation_prompt")
_MARK = "\ue000mark\ue000"


@attrs.frozen(kw_only=True)
class Conversation:
    """Checked messages, all else that goes into the prompt, and the tools that the reply may call."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_use: ToolUse = NO_TOOL_USE
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    variables: Mapping[str, Any] = attrs.Factory(dict)

    @classmethod
    def read(
        cls,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """From OpenAI's shapes. The cost follows their size."""
        check_input(tools, "tools")
        check_input(chat_template_kwargs, "chat_template_kwargs")
        return cls(
            tool_use=plan_tool_use(tools, tool_choice, parallel_tool_calls),
            tools=tools or (),
            messages=read_messages(messages),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=chat_template_kwargs or {},
        )

    def __attrs_post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            message = "add_generation_prompt and continue_final_message exclude each other: set one."
            raise ValidationError(message, param="continue_final_message")
        if not isinstance(self.variables, Mapping) or any(name in self.variables for name in _OUR_VARIABLES):
            message = f"chat_template_kwargs must be a dict, without {', '.join(_OUR_VARIABLES)}."
            raise ValidationError(message, param="chat_template_kwargs")


class ChatPrompt(str):
    """A rendered conversation. It is a string, so that it can pass through a subclass's `generate`."""

    has_special_tokens: bool = True
    markers: tuple[str, ...] = ()
    """What the reply's parser must see, even where it is a special token."""
    call: str = ""
    """The marker that opens a tool call."""
    turn_ends: tuple[str, ...] = ()
    is_unfinished: bool = False
    """It ends within a message's text, which the reply continues."""
    forks: tuple[int, ...] = ()
    """How many of its characters later prompts are likely to share."""


class ChatPlan(NamedTuple):
    prompt: ChatPrompt
    constraint: Constraint | None
    reply_format: ReplyFormat
    parse: Callable[[str], Any] | None = None
    """Makes the `parsed` of a whole answer."""


class ChatFormat:
    def __init__(self, templates: Mapping[str, str], constants: Mapping[str, str]) -> None:
        """`templates` are by name, and with none the prompt is a plain transcript. They may use the `constants`."""
        self.writes_special_tokens = "default" in templates
        """A checkpoint's template writes BOS where the model wants it. Ours leave that to the tokenizer."""
        self.turn_end = TurnEnd(stops=() if "default" in templates else PLAIN_STOPS)
        self._default = ChatTemplate(templates.get("default", PLAIN_TEMPLATE), constants)
        for_tools = templates.get("tool_use")
        self._for_tools = ChatTemplate(for_tools, constants) if for_tools else self._default
        self._tool_format = detect_tool_format(self._for_tools.source)
        source = self._default.source
        self._thinking = next((tags for tags in THINKING_TAGS if (tags.answer or tags.close) in source), None)

    @classmethod
    def for_model(
        cls, templates: Mapping[str, str], constants: Mapping[str, str], tokenizer: Tokenizer, end_ids: Collection[int]
    ) -> Self:
        """It also learns how the template ends a turn, where that is not with one of the model's `end_ids`."""
        chat_format = cls(templates, constants)
        if "default" in templates:
            chat_format.turn_end = find_turn_end(chat_format._default, tokenizer, end_ids)
        return chat_format

    @classmethod
    def for_instructions(cls, instruction_format: str, system_message: str | None) -> Self:
        """For a family whose format has `{instruction}` and perhaps `{system_message}`."""
        constants = {"instruction_format": instruction_format, "system_message": system_message or ""}
        chat_format = cls({"default": FAMILY_TEMPLATE}, constants)
        chat_format.writes_special_tokens = False
        return chat_format

    def render(self, conversation: Conversation) -> ChatPrompt:
        return self._as_prompt(self._render(conversation))

    def _as_prompt(self, text: str) -> ChatPrompt:
        prompt = ChatPrompt(text)
        prompt.has_special_tokens = self.writes_special_tokens
        return prompt

    def _render(self, conversation: Conversation) -> str:
        messages, tools = conversation.messages, conversation.tools
        template = self._default
        if self._tool_format is None:
            try:
                messages, tools = spell_out_tools(messages, tools), ()
            except TypeError as error:
                raise ValidationError(f"Tools and their calls must be JSON: {error}.", param="tools") from error
        elif tools or any("tool_calls" in message for message in messages):
            template = self._for_tools
        if self._tool_format is MISTRAL:
            messages = [with_short_call_ids(message) for message in messages]
        if not self._has_system_role:
            messages = without_system_role(messages)
        variables = {**conversation.variables, "tools": tools or None}
        if conversation.continue_final_message:
            return _render_unfinished(template, messages, variables)
        opens_reply = conversation.add_generation_prompt is not False
        return template.render({**variables, "messages": messages, "add_generation_prompt": opens_reply})

    def plan(self, conversation: Conversation, structure: Structure) -> ChatPlan:
        use = conversation.tool_use
        if use.mode == "none":
            conversation = attrs.evolve(conversation, tools=())
        if use.mode == "forced" or structure.constraint:
            return self._plan_constrained(conversation, structure)
        prompt = self.render(conversation)
        prompt.markers, prompt.turn_ends = self._thinking.markers if self._thinking else (), self.turn_end.stops
        prompt.is_unfinished = bool(conversation.continue_final_message and conversation.messages[-1]["content"])
        reply = ReplyFormat(thinking=self._thinking, starts_thinking=self._is_thinking(prompt))
        if use.mode == "auto":
            tool_format = self._tool_format or TAGGED
            reply = reply._replace(read_body=tool_format.read_body, tools=use.callable, parallel=use.parallel)
            prompt.markers += tool_format.markers
            prompt.call = tool_format.markers[0]
        return ChatPlan(prompt, None, reply)

    def _plan_constrained(self, conversation: Conversation, structure: Structure) -> ChatPlan:
        use, constraint = conversation.tool_use, structure.constraint
        # A constraint holds from the first token, so the prompt must not lead the model to expect thinking.
        text = self._render(attrs.evolve(conversation, variables={**conversation.variables, "enable_thinking": False}))
        if self._thinking and self._is_thinking(text):
            text += f"\n{self._thinking.close}\n\n"
        elif self._thinking and self._thinking.answer:
            speaker, channel, rest = self._thinking.answer.partition("<|channel|>")
            text += channel + rest if text.endswith(speaker) else ""
        prompt = self._as_prompt(text)
        if use.mode == "forced":
            reply = ReplyFormat(read_forced_calls, use.callable, use.parallel)
            return ChatPlan(prompt, schema_constraint(calls_schema(use)), reply)
        if use.mode == "auto" and constraint and constraint.kind == "json_schema":
            either = schema_constraint(calls_schema(use, or_answer=schema_of(constraint)))
            return ChatPlan(prompt, either, ReplyFormat(read_bare_calls, use.callable, use.parallel), structure.parse)
        return ChatPlan(prompt, constraint, ReplyFormat(), structure.parse)

    def forks(self, conversation: Conversation, prompt: str) -> tuple[int, ...]:
        """Where the prompt parts from a new conversation's, and from its own once the user speaks after a tool loop.

        Some templates then drop the thoughts of the whole loop.
        """
        messages, question = conversation.messages, {"role": "user", "content": _MARK}
        sequels = [[*itertools.takewhile(lambda message: message["role"] == "system", messages), question]]
        if messages[-1]["role"] == "tool":
            sequels.append([*messages, {"role": "assistant", "content": _MARK}, question])
        forks = []
        for sequel in sequels:
            with contextlib.suppress(ValidationError):
                text = self._render(attrs.evolve(conversation, messages=sequel, continue_final_message=None))
                forks.append(common_length(text, prompt))
        return tuple(forks)

    def _is_thinking(self, prompt: str) -> bool:
        return self._thinking is not None and prompt.rstrip().endswith(self._thinking.open)

    @cached_property
    def _has_system_role(self) -> bool:
        messages = [{"role": "system", "content": _MARK}, {"role": "user", "content": "Hello"}]
        return _MARK in (self._default.probe(messages, add_generation_prompt=True) or "")


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: first[:length] != second[:length])


def _render_unfinished(template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Render up to the end of the last message's text, and leave out whatever would close its turn."""
    *earlier, last = messages
    marked = [*earlier, {**last, "content": last["content"] + _MARK}]
    prompt, found, _ = template.render({**variables, "messages": marked, "add_generation_prompt": False}).rpartition(
        _MARK
    )
    if not found:
        message = "The chat template leaves the last message out, so it cannot be continued."
        raise ValidationError(message, param="continue_final_message")
    return prompt
