"""One chat request's prompt, the constraint on its reply, and how that reply is read."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import attrs

from openllm.text.replies.declared import DeclaredParser
from openllm.text.replies.formats import HERMES, Framing
from openllm.text.replies.grammar import ReplyGrammar
from openllm.text.replies.lark_writer import LarkWriter
from openllm.text.replies.parser import Parser, ReplyFormat, ReplyParser
from openllm.text.response_format import Structure
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.content import text_in
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.templates.tools import ToolUse
from openllm_core.backend import Constraint


class Demand(NamedTuple):
    name: str
    param: str


class ChatPlan(NamedTuple):
    prompt: ChatPrompt
    constraints: tuple[Constraint | None, ...]
    """To be tried in turn. The last holds all that the caller demands."""
    new_parser: Callable[[], Parser]
    parse: Callable[[str], Any] | None = None
    """Makes the `parsed` of a whole answer."""
    demand: Demand | None = None
    """What a refusal of the last constraint must name, unless that is `response_format`."""


def plan_chat(chat_format: ChatFormat, conversation: Conversation, structure: Structure) -> ChatPlan:
    use, answer = conversation.tool_use, structure.constraint
    prompt = chat_format.render(attrs.evolve(conversation, tools=()) if use.mode == "none" else conversation)
    must_call, calls = use.mode == "forced", chat_format.call_formats if use.callable else ()
    budget = conversation.thinking_budget if chat_format.framing.thought_open else None
    prompt.has_free_answer = not (must_call or answer)
    reply = ReplyFormat(
        framing=chat_format.framing,
        calls=calls or ((HERMES,) if use.callable and (must_call or answer) else ()),
        tools=use.callable,
        parallel=use.parallel,
        starts_thinking=prompt.is_thinking,
        is_continued=prompt.is_unfinished,
        must_call=must_call,
        has_answer_format=answer is not None,
        # Such a call must not get around a grammar, which cannot both watch for it and count the thoughts.
        may_call_in_thoughts=prompt.has_free_answer and not (use.strict and budget is not None),
    )
    new_parser: Callable[[], Parser] = partial(ReplyParser, reply)
    if declared := prompt.has_free_answer and chat_format.response_template:
        new_parser = partial(DeclaredParser, reply, declared, str(prompt))
    if declared or reply.calls or reply.framing != Framing():
        prompt.new_parser = new_parser
        shown = str(declared).replace("\\", "") + "".join(reply.notations)
        prompt.marker_ids = frozenset(id_ for text, id_ in chat_format.reply_markers.items() if text in shown)

    new_lark = partial(LarkWriter, chat_format.reply_markers, chat_format.tag_ids)
    if reply.calls:
        prompt.call_token = new_lark().first_token(reply.calls[0].lead)
    is_json = answer is not None and answer.kind == "json_schema" and not must_call
    begun = _begun_json(conversation, prompt, chat_format.framing) if is_json else ""

    def constraint(checked: Collection[str]) -> Constraint | None:
        if not (reply.calls or begun or budget is not None or (answer and reply.framing != Framing())):
            return answer
        return ReplyGrammar(reply, new_lark(), checked=checked, strict=use.strict).constraint(answer, begun, budget)

    # A grammar fixes the order of the keys, so a model that calls of its own accord writes them as it likes.
    # Beside a strict tool, though, it would have to write them as JSON, and not as the pairs that it knows.
    checks_all = must_call or answer or (use.strict and any(form.pairs for form in reply.calls[:1]))
    constraints = [constraint(use.callable)] if checks_all else []
    constraints.append(constraint(use.strict))
    if prompt.has_free_answer and not use.strict and budget is None:
        constraints.append(None)
    parse = structure.parse and partial(_parse_whole, structure.parse, begun)
    return ChatPlan(prompt, tuple(dict.fromkeys(constraints)), new_parser, parse, None if answer else _demand(use))


def _demand(use: ToolUse) -> Demand:
    if use.mode == "forced":
        return Demand("A forced call", "tool_choice")
    return Demand("strict", "tools") if use.strict else Demand("A thinking budget", "chat_template_kwargs")


def _begun_json(conversation: Conversation, prompt: ChatPrompt, framing: Framing) -> str:
    """The start of the answer, if the message that is continued holds one."""
    if not prompt.is_unfinished or prompt.is_thinking:
        return ""
    text = text_in(conversation.messages[-1]["content"]).lstrip()
    if framing.thought_open and text.startswith(framing.thought_open):
        text = text.partition(framing.thought_close)[2].lstrip()
    return text if text.startswith(("{", "[", '"')) else ""


def _parse_whole(parse: Callable[[str], Any], begun: str, rest: str) -> Any:
    return parse(begun + rest)
