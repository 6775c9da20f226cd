"""How one model chats: the prompt that a conversation becomes, and what its replies look like."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import attrs

from openllm.text.replies.declared import check_response_template
from openllm.text.replies.formats import FRAMINGS, CallFormat, Framing
from openllm.text.templates.content import text_in
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.fitting import Fitting, probe_messages
from openllm.text.templates.literal_text import Guards
from openllm.text.templates.messages import Message
from openllm.text.templates.placing import Placing, marked, numbers_in
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.templates.template import FAMILY_TEMPLATE, PLAIN_STOPS, PLAIN_TEMPLATE, PROBE_TOOLS, ChatTemplate
from openllm.text.templates.tools import teach_tools, with_all_fields
from openllm.text.templates.turn_end import TurnEnd, find_turn_end
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.exceptions import UnsupportedError, ValidationError

_MARK = "\ue000mark\ue000"
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TAG = re.compile(r"[<\[\]｜].+[>\]\[｜]")


class ChatFormat:
    def __init__(
        self,
        templates: Mapping[str, str],
        constants: Mapping[str, str],
        tokenizer: Tokenizer | None = None,
        response_template: Mapping[str, Any] | None = None,
    ) -> None:
        """`templates` are by name, and with none the prompt is a plain transcript. They may use the `constants`."""
        self.writes_special_tokens = "default" in templates
        """A checkpoint's template writes BOS where the model wants it. Ours leave that to the tokenizer."""
        self.source = templates.get("default", "")
        self.turn_end = TurnEnd(stops=() if "default" in templates else PLAIN_STOPS)
        self.response_template = response_template
        self.image_placeholder: Callable[[], str] = _refuse_images
        """It is asked only for a conversation with images, and raises if the model takes none."""
        self._tokenizer = tokenizer
        self._default = ChatTemplate(templates.get("default", PLAIN_TEMPLATE), constants)
        for_tools = templates.get("tool_use")
        self._for_tools = ChatTemplate(for_tools, constants) if for_tools else self._default
        if response_template:
            check_response_template(response_template)
        has_own_calls = "tool_calls" in (response_template or {}).get("fields", ())
        self._fittings = {each: Fitting(each, has_own_calls=has_own_calls) for each in (self._default, self._for_tools)}
        self._placings: dict[ChatTemplate, Placing] = {}

    @classmethod
    def for_model(
        cls, templates: Mapping[str, str], constants: Mapping[str, str], tokenizer: Tokenizer, end_ids: Collection[int]
    ) -> Self:
        """It also learns how the template ends a turn, where that is not with one of the model's `end_ids`."""
        is_own = templates == tokenizer.chat_templates
        chat_format = cls(templates, constants, tokenizer, tokenizer.response_template if is_own else None)
        if "default" in templates:
            chat_format.turn_end = find_turn_end(chat_format._default, tokenizer, end_ids)
        return chat_format

    @classmethod
    def for_instructions(
        cls, instruction_format: str, system_message: str | None, tokenizer: Tokenizer | None = None
    ) -> Self:
        """For a family whose format has `{instruction}` and perhaps `{system_message}`."""
        constants = {"instruction_format": instruction_format, "system_message": system_message or ""}
        chat_format = cls({"default": FAMILY_TEMPLATE}, constants, tokenizer)
        chat_format.writes_special_tokens = False
        return chat_format

    @property
    def call_formats(self) -> tuple[CallFormat, ...]:
        return self._fittings[self._for_tools].formats

    @cached_property
    def framing(self) -> Framing:
        shown = self._shown
        return next((each for each in FRAMINGS if (each.sign or each.thought_close) in shown), Framing())

    @cached_property
    def markers(self) -> Mapping[str, int]:
        """The ids of the tokens that only the template and the model may write."""
        if (tokenizer := self._tokenizer) is None:
            return {}
        shown = "\n".join([self._shown, self._notations, "<tool_response></tool_response>"])
        return {
            text: token_id
            for text, token_id in tokenizer.added_tokens.items()
            if token_id in tokenizer.special_ids or (_TAG.fullmatch(text) and text in shown)
        }

    @cached_property
    def reply_markers(self) -> Mapping[str, int]:
        """Those of them that a reply may hold."""
        return {text: token_id for text, token_id in self.markers.items() if text in self._notations}

    @cached_property
    def tag_ids(self) -> frozenset[int]:
        """The special tokens, and the added ones that look like them."""
        if (tokenizer := self._tokenizer) is None:
            return frozenset()
        tags = (id_ for text, id_ in tokenizer.added_tokens.items() if text.startswith("<") and text.endswith(">"))
        return tokenizer.special_ids.union(tags)

    def render(self, conversation: Conversation) -> ChatPrompt:
        pictures = conversation.pictures
        placeholder = self.image_placeholder() if pictures else ""
        guarded, order = self._render(conversation, placeholder)
        text, cuts = (self._image_guards if pictures else self._guards).take_out(guarded)
        prompt = ChatPrompt(text)
        prompt.pictures, prompt.placeholder = [pictures[number] for number in order], placeholder
        prompt.cuts, prompt.has_special_tokens, prompt.turn_ends = cuts, self.writes_special_tokens, self.turn_end.stops
        last = conversation.messages[-1]
        prompt.is_unfinished = bool(conversation.continue_final_message and (last["content"] or _thoughts_of(last)))
        prompt.is_thinking = self._is_thinking(guarded) or self._unfinished_thoughts(conversation) is not None
        return prompt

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
                text = self.render(attrs.evolve(conversation, messages=sequel, continue_final_message=None))
                forks.append(common_length(text, prompt))
        return tuple(forks)

    def _render(self, conversation: Conversation, placeholder: str) -> tuple[str, list[int]]:
        """With guards in all that the caller wrote. The numbers say which image each placeholder stands for."""
        thoughts = self._unfinished_thoughts(conversation)
        if thoughts is not None:
            earlier = attrs.evolve(conversation, messages=conversation.messages[:-1], continue_final_message=None)
            opening, order = self._render(earlier, placeholder)
            return self._opened(opening) + str(self._guards.put_in(thoughts)), order
        numbers = itertools.count()
        messages = [self._guarded(message, numbers) for message in conversation.messages]
        num_images = next(numbers)
        if conversation.continue_final_message:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + _MARK}
        opens_reply = conversation.add_generation_prompt is not False and not conversation.continue_final_message
        refusals = []
        try:
            for template, variables in self._attempts(conversation, messages, placeholder):
                order = numbers_in(variables["messages"]) if placeholder else []
                if placeholder:
                    variables["messages"] = self._placing(template, placeholder).written(variables["messages"])
                try:
                    prompt = template.render({**variables, "add_generation_prompt": opens_reply})
                    prompt = _up_to_mark(prompt) if conversation.continue_final_message else prompt
                    if placeholder:
                        _check_images(prompt.count(placeholder), len(order), num_images)
                    return prompt, order
                except ValidationError as error:
                    if isinstance(error.__cause__, OverflowError):
                        raise
                    refusals.append(error)
        except TypeError as error:
            raise ValidationError(f"Tools and their calls must be JSON: {error}.", param="tools") from error
        raise refusals[0]

    def _attempts(
        self, conversation: Conversation, messages: Sequence[Message], placeholder: str
    ) -> Iterator[tuple[ChatTemplate, dict[str, Any]]]:
        """No probe foresees every schema and every order of turns, so a refusal is met with plainer input."""
        tools = self._guards.put_in(conversation.tools)
        template = self._for_tools if tools or any("tool_calls" in each for each in messages) else self._default
        fitting, variables = self._fittings[template], dict(conversation.variables)
        placing = self._placing(template, placeholder) if placeholder else None
        messages = placing.moved(messages) if placing else messages
        if "documents" in variables:
            variables["documents"] = self._guards.put_in(variables["documents"])
        if (effort := variables.get("reasoning_effort")) in _EFFORTS:
            variables["reasoning_effort"] = self._nearest_efforts[effort]
        if fitting.lists_tools or not tools:
            yield template, {**variables, "messages": fitting.fit(messages), "tools": tools or None}
        if tools:
            if fitting.lists_tools:
                yield template, {**variables, "messages": fitting.fit(messages), "tools": with_all_fields(tools)}
            messages = teach_tools(messages, tools, fitting.written_format)
            yield template, {**variables, "messages": fitting.fit(messages)}
        messages = placing.moved(messages, is_plain=True) if placing else messages
        yield template, {**variables, "messages": fitting.fit(messages, is_plain=True)}

    def _placing(self, template: ChatTemplate, placeholder: str) -> Placing:
        return self._placings.setdefault(template, Placing(template, self._fittings[template], placeholder))

    def _guarded(self, message: Message, numbers: Iterator[int]) -> Message:
        """Its images become marks. Thoughts that come back at the start of a reply's text keep their markers."""
        guarded: dict[str, Any] = self._guards.put_in(message)
        guarded["content"] = marked(guarded["content"], numbers)
        opening, closing = self.framing.thought_open, self.framing.thought_close
        if opening and message["role"] == "assistant" and text_in(message["content"]).lstrip().startswith(opening):
            for marker in (opening, closing):
                guarded["content"] = guarded["content"].replace(self._guards.put_in(marker), marker, 1)
        return guarded

    def _unfinished_thoughts(self, conversation: Conversation) -> str | None:
        """Those within which a last message ends, if it is to be continued."""
        *earlier, last = conversation.messages
        opening, closing = self.framing.thought_open, self.framing.thought_close
        if not (conversation.continue_final_message and opening and earlier and last["role"] == "assistant"):
            return None
        if not isinstance(last["content"], str):  # It has images, and so an answer.
            return None
        text = last["content"].lstrip()
        if text.startswith(opening) and closing not in text:
            return text.removeprefix(opening)
        return None if text else _thoughts_of(last)

    def _opened(self, prompt: str) -> str:
        if self._is_thinking(prompt):
            return prompt
        empty_thoughts = rf"{re.escape(self.framing.thought_open)}\s*{re.escape(self.framing.thought_close)}\s*\Z"
        return re.sub(empty_thoughts, "", prompt) + self.framing.thought_open

    def _is_thinking(self, guarded: str) -> bool:
        return bool(self.framing.thought_open) and guarded.rstrip().endswith(self.framing.thought_open)

    @cached_property
    def _guards(self) -> Guards:
        return Guards(self.markers)

    @cached_property
    def _image_guards(self) -> Guards:
        """A placeholder need not be a special token."""
        return Guards([*self.markers, self.image_placeholder()])

    @cached_property
    def _shown(self) -> str:
        """The templates' sources, and what they write, since some put their markers together from parts."""
        probes = (self._for_tools.probe(probe_messages(shape), tools=PROBE_TOOLS) for shape in ("U A", "U C1 R1"))
        return "\n".join([self._default.source, self._for_tools.source, *filter(None, probes)])

    @cached_property
    def _notations(self) -> str:
        notations = [*self.framing.notations, *(each for form in self.call_formats for each in form.notations)]
        return "\0".join([*notations, str(self.response_template).replace("\\", "")])

    @cached_property
    def _nearest_efforts(self) -> dict[str, str]:
        """Of two as near, the higher."""
        probes = [self._default.probe(probe_messages("U"), reasoning_effort=effort) for effort in _EFFORTS]
        taken = [rank for rank, prompt in reversed(list(enumerate(probes))) if prompt is not None]
        nearest = [min(taken, key=lambda other: abs(other - rank), default=rank) for rank in range(len(_EFFORTS))]
        return {effort: _EFFORTS[rank] for effort, rank in zip(_EFFORTS, nearest, strict=True)}


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: first[:length] != second[:length])


def _refuse_images() -> NoReturn:
    raise UnsupportedError("This model takes only text.", param="messages")


def _check_images(num_shown: int, num_given: int, num_images: int) -> None:
    if not num_shown == num_given == num_images:
        raise ValidationError(
            f"The chat template has places for {num_shown} images, but the messages hold {num_images}. Give them in "
            "the user's messages, and not in one that is continued.",
            param="messages",
        )


def _thoughts_of(message: Message) -> str | None:
    return thoughts if isinstance(thoughts := message.get("reasoning_content"), str) else None


def _up_to_mark(prompt: str) -> str:
    """Up to the end of the last message's text, without whatever would close its turn."""
    start, found, _ = prompt.rpartition(_MARK)
    if not found:
        message = "The chat template leaves the last message out, so it cannot be continued."
        raise ValidationError(message, param="continue_final_message")
    return start
