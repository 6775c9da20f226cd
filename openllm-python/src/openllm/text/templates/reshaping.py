"""Ways to reshape a conversation for a template. None loses any text, and none changes a turn for what comes later."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from openllm.text.replies.formats import CallFormat, to_json
from openllm.text.replies.reply import CALL_ID_LENGTH
from openllm.text.templates.messages import Message

Messages = Sequence[Message]
Reshape = Callable[[Messages], Messages]

FILLER = "..."
"""Stands where a template insists on a turn or a text, and there is none."""
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")


def with_system_text(messages: Messages, text: str) -> Messages:
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [_joined(first, {"content": text}), *others]


def attach_late_system_text(messages: Messages) -> Messages:
    """It stays in its place, so that the prompt before it is still cached."""
    shaped: list[Message] = []
    for message in messages:
        if message["role"] != "system" or not shaped or shaped[-1]["role"] == "system":
            shaped.append(message)
        elif shaped[-1]["role"] == "assistant":
            shaped.append({**message, "role": "user"})
        else:
            shaped.append(_joined(shaped.pop(), message))
    return shaped


def merge_system_texts(messages: Messages) -> Messages:
    return _merged(messages, lambda role: role == "system")


def without_system_role(messages: Messages) -> Messages:
    count = len(list(itertools.takewhile(lambda message: message["role"] == "system", messages)))
    as_user = [{**message, "role": "user"} for message in messages[:count]]
    return (
        [*merge_repeated_roles([*as_user, *messages[count : count + 1]]), *messages[count + 1 :]] if count else messages
    )


def without_system_role_after_user(messages: Messages) -> Messages:
    """Some templates put the system's text into the last message, and only if that is the user's."""
    return messages if messages[-1]["role"] == "user" else without_system_role(messages)


def add_empty_thoughts(messages: Messages) -> Messages:
    return [{"reasoning_content": "", **m} if m["role"] == "assistant" else m for m in messages]


def merge_repeated_roles(messages: Messages) -> Messages:
    return _merged(messages, lambda role: role in ("user", "assistant"))


def separate_repeated_roles(messages: Messages) -> Messages:
    """Two of the user's messages are merged, and an empty turn goes between two of the assistant's."""
    return _with_fillers(_merged(messages, lambda role: role == "user"), {("assistant", "assistant"): "user"})


def start_with_user(messages: Messages) -> Messages:
    start = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": FILLER}, *messages[start:]]


def answer_before_user(messages: Messages) -> Messages:
    return _with_fillers(messages, {("tool", "user"): "assistant"})


def fill_empty_texts(messages: Messages) -> Messages:
    return [m if m["content"].strip() or "tool_calls" in m else {**m, "content": FILLER} for m in messages]


def sort_results(messages: Messages) -> Messages:
    """Into the order of their calls, for a template that does not say which result is whose."""
    shaped: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        ids = [call.get("id") for call in shaped[-1].get("tool_calls", ())] if is_result and shaped else []
        shaped += sorted(group, key=lambda m: ids.index(id_) if (id_ := m.get("tool_call_id")) in ids else len(ids))
    return shaped


def pair_results(messages: Messages) -> Messages:
    """Each call gets one result, right after it. Any other result becomes the user's text."""
    shaped: list[Message] = []
    calls: list[Mapping[str, Any]] = []
    for is_result, group in itertools.groupby([*messages, {"role": ""}], lambda message: message["role"] == "tool"):
        left = list(group)
        for message in [] if is_result else left:
            shaped += [_result_of(call, []) for call in calls if message["role"]]
            shaped.append(message)
            calls = message.get("tool_calls", [])
        if is_result:
            shaped += [_result_of(call, left) for call in calls]
            shaped += results_as_text(left)
            calls = []
    return shaped[:-1]


def _result_of(call: Mapping[str, Any], results: list[Message]) -> Message:
    """It is taken out of the `results`."""
    for wanted in (call.get("id"), None):
        for place, result in enumerate(results):
            if result.get("tool_call_id") == wanted:
                return results.pop(place)
    return {"role": "tool", "tool_call_id": call.get("id"), "content": FILLER}


def one_call_a_turn(messages: Messages) -> Messages:
    shaped: list[Message] = []
    waiting: list[Message] = []
    for message in pair_results(messages):
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": calls[:1]}
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
        elif message["role"] == "tool" and shaped[-1]["role"] == "tool":
            shaped.append(waiting.pop(0))
        shaped.append(message)
    return [*shaped, *waiting]


def split_text_from_calls(messages: Messages, *, filler: bool = False) -> Messages:
    shaped: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            shaped.append({"role": "assistant", "content": message["content"]})
            shaped += [{"role": "user", "content": FILLER}] * filler
            shaped.append({**message, "content": ""})
        else:
            shaped.append(message)
    return shaped


def calls_as_text(messages: Messages, form: CallFormat, *, only_beside_text: bool = False) -> Messages:
    shaped = []
    for message in map(dict, messages):
        if "tool_calls" in message and (message["content"].strip() or not only_beside_text):
            message["content"] = "\n".join(filter(None, [message["content"], form.write(message.pop("tool_calls"))]))
        shaped.append(message)
    return shaped


def results_as_text(messages: Messages) -> Messages:
    """A result names its tool, or a small model takes it for an example that the user gives, and calls again."""
    shaped: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            names = {c.get("id"): c["function"]["name"] for m in shaped for c in m.get("tool_calls", ())}
            texts = (_result_text(names.get(m.get("tool_call_id")), m["content"]) for m in group)
            shaped.append({"role": "user", "content": "\n".join(texts)})
        else:
            shaped += group
    return shaped


def _result_text(name: str | None, content: str) -> str:
    return f"<tool_response>\n{to_json({'name': name, 'content': content}) if name else content}\n</tool_response>"


def name_results(messages: Messages) -> Messages:
    names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
    return [{"name": names.get(m.get("tool_call_id"), "tool"), **m} if m["role"] == "tool" else m for m in messages]


def shorten_call_ids(messages: Messages) -> Messages:
    """Mistral's templates refuse the ids that another model's API gave out."""
    renamed = _with_calls(messages, lambda call: {**call, "id": _short_id(call.get("id"))})
    return [{**m, "tool_call_id": _short_id(m.get("tool_call_id"))} if m["role"] == "tool" else m for m in renamed]


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and len(call_id) == CALL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:CALL_ID_LENGTH]


def arguments_as_json(messages: Messages) -> Messages:
    return _with_arguments(messages, lambda given: given if isinstance(given, str) else to_json(given))


def arguments_as_objects(messages: Messages) -> Messages:
    """Those of a call that a limit cut short are no object."""
    return _with_arguments(messages, lambda given: given if isinstance(given, Mapping) else {"arguments": given})


def _with_arguments(messages: Messages, change: Callable[[Any], Any]) -> Messages:
    def changed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**call, "function": {**call["function"], "arguments": change(call["function"]["arguments"])}}

    return _with_calls(messages, changed)


def _with_calls(messages: Messages, change: Callable[[Mapping[str, Any]], Mapping[str, Any]]) -> Messages:
    return [{**m, "tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _with_fillers(messages: Messages, between: Mapping[tuple[str, str], str]) -> Messages:
    shaped = list(messages[:1])
    for before, message in itertools.pairwise(messages):
        if role := between.get((before["role"], message["role"])):
            shaped.append({"role": role, "content": FILLER})
        shaped.append(message)
    return shaped


def _merged(messages: Messages, is_merged: Callable[[str], bool]) -> Messages:
    shaped: list[Message] = []
    for (role, has_calls), group in itertools.groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        alike = list(group)
        shaped += [_joined(*alike)] if is_merged(role) and not has_calls else alike
    return shaped


def _joined(*messages: Message) -> Message:
    keys = ["content", *(key for key in _THOUGHTS if any(isinstance(m.get(key), str) for m in messages))]
    texts = {key: "\n\n".join(text for m in messages if isinstance(text := m.get(key), str) and text) for key in keys}
    return {**messages[0], **texts}
