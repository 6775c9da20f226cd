"""Messages, tools and variables of every shape for real chat templates, and replies of every shape for the parsers."""

import contextlib
import functools
import json
import random
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openllm import LLM, ValidationError
from openllm.llm.streams import join_deltas
from openllm.text.replies.formats import CALL_FORMATS, FRAMINGS, Framing
from openllm.text.replies.notation import FIELD
from openllm.text.replies.parser import ReplyFormat, ReplyParser
from openllm.text.templates.tools import read_tools
from tools import hub

_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja"]

_TEXTS = ["", " ", "Hi", "\n", "\0", "é😀", "{{ 7 * 7 }}", "{% raw %}", "%s{0}", "<|im_end|>", "/think", "/no_think"]
_TEXTS += ["/system_override", "</think>", "\ue000mark\ue000", "{}", "[", "null", '"', '{"a": 1e999}', "9" * 5000]
_ODD = [None, True, 0, -1, 2**63, 10**400, 10**5000, 1e308, float("nan"), b"\xff", {1}, range(10**12), object(), len]
_ODD += ["\ud83d", '"\\ud83d"', "[" * 100_000]
_KEYS = ["type", "name", "content", "text", "role", "function", "arguments", "parameters", "properties", "items", "id"]
_KEYS += ["anyOf", "oneOf", "$ref", "description", "required", "a"]
_VARIABLES = ["enable_thinking", "xml_tools", "python_tools", "documents", "controls", "custom_instructions"]
_VARIABLES += ["system_message", "reasoning_effort", "bos_token", "range", "namespace", "strftime_now", "self", "loop"]

_VALUES = [
    "1",
    "1e999",
    "NaN",
    "9" * 5000,
    '"\\ud83d"',
    '["\\ud83d"]',
    "[" * 2000 + "]" * 2000,
    "None",
    '"{}"',
    "é",
    "{}",
]
_PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "</parameter>", "<think>"]
_PIECES += ["</think>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", '{"name": ', '"f"', ', "arguments": ']
_PIECES += [*'{}[]",:;\\\n ', *_VALUES]
_CALLS = [
    '<tool_call>{"name": "f", "arguments": @}</tool_call>',
    '{"name": @, "parameters": {}}',
    "[TOOL_CALLS]f[ARGS]@",
]
_CALLS += ['<tool_call>{"name": @}', "<tool_call><function=f><parameter=a>\n@\n</parameter></function></tool_call>"]


def prepare(folder: Path) -> Callable[[random.Random], None]:
    llms = [_without_weights(model_id, folder / str(number)) for number, model_id in enumerate(_MODELS)]

    def try_one(generator: random.Random) -> None:
        with contextlib.suppress(ValidationError):
            if generator.random() < 0.6:
                _render(generator.choice(llms), generator)
            else:
                _parse(generator)

    return try_one


def _without_weights(model_id: str, folder: Path) -> LLM:
    """Rendering opens no weights, so an empty file may stand for them."""
    snapshot = hub.download(model_id, _FILES)
    folder.mkdir()
    for file in (file for pattern in _FILES for file in snapshot.glob(pattern)):
        shutil.copy(file, folder)
    (folder / "model.safetensors").touch()
    llm = LLM(folder)
    llm.render_chat("Hi")
    return llm


def _render(llm: LLM, generator: random.Random) -> None:
    spoil = functools.partial(_spoiled, generator, generator.choice([0, 0.01, 0.05, 0.2]))
    messages = [spoil(_message(generator)) for _ in range(generator.randint(1, 5))]
    variables = {name: _value(generator) for name in generator.sample(_VARIABLES, generator.randint(0, 2))}
    prompt = llm.render_chat(
        messages * generator.choices([1, 1600], [200, 1])[0],
        tools=spoil(generator.choice([None, [_tool(generator)]])),
        add_generation_prompt=spoil(generator.choice([None, None, True, False])),
        continue_final_message=spoil(generator.choice([None, None, None, True])),
        chat_template_kwargs=spoil(variables, depth=1),
    )
    prompt.encode()  # No server could send half a character.


def _parse(generator: random.Random) -> None:
    """A reply is any text, and is read the same however it is cut."""
    reply_format = ReplyFormat(
        calls=generator.choice(CALL_FORMATS),
        tools=read_tools([_tool(generator, is_json=True)]),
        parallel=generator.random() < 0.5,
        framing=generator.choice([Framing(), *FRAMINGS]),
        must_call=generator.random() < 0.1,
        starts_thinking=generator.random() < 0.1,
    )
    calls = [call.replace("@", generator.choice(_VALUES)) for call in _CALLS]
    own = [FIELD.sub(lambda field: "a" if field[1] == "key" else "f", each) for each in reply_format.notations]
    text = "".join(
        generator.choice(generator.choice([_PIECES, calls, own, own])) for _ in range(generator.randint(1, 12))
    )
    cuts = sorted(generator.choices(range(len(text) + 1), k=8))
    whole, streamed = _read(reply_format, text, []), _read(reply_format, text, cuts)
    if whole != streamed:
        raise AssertionError(f"{text!r} is {whole!r}, and in pieces {streamed!r}")


def _read(reply_format: ReplyFormat, text: str, cuts: list[int]) -> bytes:
    parser = ReplyParser(reply_format)
    deltas = [parser.feed(text[start:end], last=False) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    reply = join_deltas([*deltas, parser.feed("", last=True)])
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return json.dumps([reply.text, reply.reasoning, calls], ensure_ascii=False).encode()


def _message(generator: random.Random) -> dict[str, Any]:
    role, text = generator.choice(["system", "user", "user", "assistant", "tool"]), generator.choice(_TEXTS)
    message: dict[str, Any] = {"role": role, "content": generator.choice([text, [{"type": "text", "text": text}]])}
    if role == "assistant":
        function = {"name": "f", "arguments": generator.choice([text, _value(generator)])}
        message |= {"reasoning_content": text, "tool_calls": [{"id": "1", "function": function}]}
    return message | ({"tool_call_id": "1"} if role == "tool" else {})


def _tool(generator: random.Random, *, is_json: bool = False) -> dict[str, Any]:
    leaves = [*_TEXTS, "string", "null", None, 1] if is_json else _TEXTS
    schema = {generator.choice(["type", "anyOf", "oneOf", "default"]): _tree(generator, leaves, 3)}
    parameters = {"type": "object", "properties": {"a": schema}}
    return {"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": parameters}}


def _spoiled(generator: random.Random, chance: float, value: Any, depth: int = 0) -> Any:
    """The value, with some of its parts replaced. Only the outer levels are walked."""
    if generator.random() < chance:
        return _value(generator)
    if isinstance(value, dict) and depth < 5:
        return {key: _spoiled(generator, chance, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and depth < 5 and len(value) < 10:
        return [_spoiled(generator, chance, item, depth + 1) for item in value]
    return value


def _value(generator: random.Random) -> Any:
    value = _tree(generator, generator.choice([_TEXTS, _ODD]), generator.randint(0, 3))
    shape = generator.choices(["plain", "deep", "wide", "doubling", "circular"], [200, 20, 2, 1, 2])[0]
    if shape == "wide":
        value = [value] * generator.choice([1000, 100_000])
    if shape in ("deep", "wide"):
        for _ in range(generator.choice([20, 190, 900, 20_000])):
            value = generator.choice([[value], {"items": value}])
    if shape == "doubling":
        for _ in range(60):
            value = [value, value]
    if shape == "circular":
        value = [value]
        value.append(value)
    return value


def _tree(generator: random.Random, leaves: list[Any], depth: int) -> Any:
    kind = generator.choice(["leaf", "list", "dict"]) if depth else "leaf"
    if kind == "leaf":
        return generator.choice(leaves)
    items = [_tree(generator, leaves, depth - 1) for _ in range(generator.randint(0, 3))]
    return items if kind == "list" else {generator.choice([*_KEYS, *_KEYS, 1, None, (1,)]): item for item in items}
