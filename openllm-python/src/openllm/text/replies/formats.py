"""How models frame their thoughts and write their calls, in the notation of `notation.py`.

Each description gives the parser, the grammar, and the calls in a history whose template leaves them out.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from openllm.text.replies.notation import fill, lead_of


class Framing(NamedTuple):
    """What stands around a reply's thoughts and its text."""

    thought_open: str = ""
    thought_close: str = ""
    text_opens: tuple[str, ...] = ()
    """A format that has any is made of sections, and a call is a section of its own."""
    text_close: str = ""
    section: str = ""
    """What begins each section."""
    ending: str = ""
    sign: str = ""
    """What shows it in a template, if `thought_close` does not."""

    @property
    def notations(self) -> tuple[str, ...]:
        return self.thought_open, self.thought_close, *self.text_opens, self.text_close, self.section, self.ending


class Pairs(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    key: str
    end: str = ""
    """Without one, values are literals, as in a program. With one, only the schema tells the text `1` from a number."""
    separator: str = "\n"
    pad: str = ""
    """What stands on both sides of a value."""
    quotes: tuple[str, str] = ("", "")


class CallFormat(NamedTuple):
    """Calls are `open`, then each one's `head`, arguments and `tail` with a `separator` between them, then `close`."""

    head: str
    tail: str = ""
    pairs: Pairs | None = None
    open: str = ""
    close: str = ""
    separator: str | None = "\n"
    """None if a reply holds one call at most."""
    signs: tuple[str, ...] = ()
    """What shows it in a template that writes no calls."""

    @property
    def lead(self) -> str:
        """What announces calls in the middle of a text. Without any, they can only begin a section."""
        return lead_of(self.open + self.head)

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return '"{name}", ' in self.head

    @property
    def ends_thoughts(self) -> bool:
        """Qwen's models start such a call without closing their thoughts."""
        return bool(self.pairs and self.pairs.pad)

    @property
    def notations(self) -> tuple[str, ...]:
        pairs = (self.pairs.key, self.pairs.end, *self.pairs.quotes) if self.pairs else ()
        return self.open, self.head, self.tail, self.separator or "", self.close, *pairs

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """The calls are in OpenAI's shape."""
        written = []
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            fields = {"name": self.spelling(name), "id": call.get("id", index), "index": index}
            if self.pairs and isinstance(arguments, Mapping):
                text = self.pairs.separator.join(_write_pair(self.pairs, *pair) for pair in arguments.items())
            else:
                text = to_json(arguments)
            written.append(fill(self.head, fields) + text + fill(self.tail, fields))
        return self.open + (self.separator or "").join(written) + self.close

    def spelling(self, name: str) -> str:
        return to_json(name)[1:-1] if self.is_json else name


def _write_pair(pairs: Pairs, key: str, value: Any) -> str:
    fields = pair_fields(key, json_type(value))
    is_bare = isinstance(value, str) and (pairs.end or pairs.quotes[0])
    text = value.join(("", "") if pairs.end else pairs.quotes) if is_bare else to_json(value)
    return fill(pairs.key, fields) + pairs.pad + text + pairs.pad + fill(pairs.end, fields)


def pair_fields(key: str, kind: str) -> dict[str, str]:
    return {"key": key, "type": kind.replace("integer", "number"), "is_string": to_json(kind == "string")}


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    return names.get(type(value), "number")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tags(name: str) -> Framing:
    return Framing(f"<{name}>", f"</{name}>")


THINK = _tags("think")
_FINAL = [f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json", " <|constrain|>JSON")]
CHANNELS = Framing(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    (*_FINAL, "<|channel|>commentary<|message|>"),
    "<|end|>",
    "<|start|>assistant",
    sign=_FINAL[0],
)
THOUGHT_CHANNEL = Framing("<|channel>thought", "<channel|>")
FRAMINGS = (
    CHANNELS,
    THOUGHT_CHANNEL,
    Framing(  # Muse
        " to=self<|message|>",
        "<|eom|>",
        (" to=user<|message|>", " to=commentary<|message|>", "<|message|>"),
        "<|eom|>",
        "<|start|>assistant",
        sign=" to=self",
    ),
    Framing(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|>",
        ending="<|close|>message<|sep|>",
    ),
    Framing(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        ("<|content_text|>",),
        "<|end_message|>",
        "<|message_model|>",
        sign="<|content_thinking|>",
    ),
    Framing("<|think|>", "<|end|>", ("<|content|>",), "<|end|>", "<|begin|>assistant", sign="<|content|>"),  # Solar
    Framing(text_opens=("all\n",), section=">>>", sign=">>>all"),  # Functionary 3.2
    Framing("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Framing("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Framing("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
    *map(_tags, ["seed:think", "ifm|think", "mm:think", "think:opensource"]),
    THINK,
    Framing("[THINK]", "[/THINK]"),
)

_OBJECT = '{"name": "{name}", "arguments": '


def _array(before: str, after: str = "", *, signs: tuple[str, ...] = ()) -> CallFormat:
    return CallFormat(_OBJECT, "}", open=f"{before}[", close=f"]{after}", separator=", ", signs=signs)


def _arg_keys(prefix: str = "", suffix: str = "", *, after_name: str = "", wrapped: bool = False) -> CallFormat:
    def tag(name: str) -> tuple[str, str]:
        return f"<{prefix}{name}{suffix}>", f"</{prefix}{name}{suffix}>"

    calls, call, key, value = map(tag, ["tool_calls", "tool_call", "arg_key", "arg_value"])
    form = CallFormat(
        f"{call[0]}{{name}}{after_name}\n", f"\n{call[1]}", Pairs(f"{key[0]}{{key}}{key[1]}\n{value[0]}", value[1])
    )
    return form._replace(open=f"{calls[0]}\n", close=f"\n{calls[1]}") if wrapped else form


def _invokes(wrapper: str, prefix: str = "", attribute: str = "") -> CallFormat:
    pairs = Pairs(f'<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>")
    head, tail = f'<{prefix}invoke name="{{name}}">\n', f"\n</{prefix}invoke>"
    return CallFormat(head, tail, pairs, f"<{wrapper}>\n", f"\n</{wrapper}>")


def _deepseek(head: str, tail: str = "") -> CallFormat:
    begin, end, calls_begin, calls_end = (
        f"<｜tool▁{what}▁{edge}｜>" for what in ("call", "calls") for edge in ("begin", "end")
    )
    return CallFormat(begin + head, tail + end, None, calls_begin, calls_end, signs=(calls_begin,))


HERMES = CallFormat(f"<tool_call>\n{_OBJECT}", "}\n</tool_call>", signs=("<tool_call>",))
_FUNCTION = CallFormat("<function={name}>\n", "\n</function>", Pairs("<parameter={key}>", "</parameter>", pad="\n"))
QWEN = _FUNCTION._replace(head=f"<tool_call>\n{_FUNCTION.head}", tail=f"{_FUNCTION.tail}\n</tool_call>")
GLM = _arg_keys()._replace(signs=("<arg_key>",))
GEMMA = CallFormat(
    "<|tool_call>call:{name}{", "}<tool_call|>", Pairs("{key}:", separator=",", quotes=('<|"|>', '<|"|>'))
)
PYTHON = CallFormat(
    "{name}(",
    ")",
    Pairs("{key}=", separator=", "),
    "<|tool_call_start|>[",
    "]<|tool_call_end|>",
    ", ",
    signs=("<|tool_list_start|>", "List of tools: ["),
)
GRANITE = _array("<|tool_call|>", signs=("<|tool_call|>",))
LLAMA = CallFormat('{"name": "{name}", "parameters": ', "}", separator="; ", signs=("ipython",))
MISTRAL = (
    CallFormat("[TOOL_CALLS]{name}[ARGS]", separator="", signs=("[TOOL_CALLS]",)),
    CallFormat("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", separator=""),
    _array("[TOOL_CALLS]\n"),
)
HARMONY = tuple(
    CallFormat(f"{address}{kind}<|message|>", separator=CHANNELS.text_close + CHANNELS.section)
    for address in ("<|channel|>commentary to=functions.{name}", " to=functions.{name}<|channel|>commentary")
    for kind in (" <|constrain|>json", " json", " <|constrain|> json", "")
)
_MINIMAX = "]<]minimax[>["
_ATEM = _invokes("atem:function_calls", "atem:")

CALL_FORMATS: tuple[tuple[CallFormat, ...], ...] = (
    HARMONY,
    (GEMMA,),
    (PYTHON,),
    MISTRAL,
    (GRANITE, _array("<tool_call>")),
    (_deepseek("{name}<｜tool▁sep｜>"), _deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```")),
    tuple(_invokes(f"｜DSML｜{name}_calls", "｜DSML｜", ' string="{is_string}"') for name in ("tool", "function")),
    (_invokes("minimax:tool_call"),),
    (
        CallFormat(  # MiniMax M3
            f'{_MINIMAX}<invoke name="{{name}}">',
            f"{_MINIMAX}</invoke>",
            Pairs(f"{_MINIMAX}<{{key}}>", f"{_MINIMAX}</{{key}}>", separator=""),
            f"{_MINIMAX}<tool_call>\n",
            f"\n{_MINIMAX}</tool_call>",
        ),
    ),
    (
        CallFormat(  # Muse
            f" to={{name}}<|message|>{_ATEM.open}{_ATEM.head}",
            _ATEM.tail + _ATEM.close,
            _ATEM.pairs,
            separator="<|eom|><|start|>assistant",
        ),
    ),
    (
        CallFormat(  # Kimi K2
            "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
            open="<|tool_calls_section_begin|>\n",
            close="\n<|tool_calls_section_end|>",
            signs=("<|tool_calls_section_begin|>",),
        ),
    ),
    (
        CallFormat(  # Kimi K3
            '<|open|>call tool="{name}" index="{index}"<|sep|>',
            "<|close|>call<|sep|>",
            Pairs('<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>", separator=""),
            "<|open|>tools<|sep|>",
            "<|close|>tools<|sep|>",
            separator="",
        ),
    ),
    (
        CallFormat(  # Inkling
            '{name}<|content_invoke_tool_json|>{"name":"{name}","args":',
            "}<|end_message|>",
            separator="<|message_model|>",
        ),
    ),
    (
        CallFormat(  # Solar
            "<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
            "<|tool_call:end|>",
            open="<|tool_calls|>",
            separator="",
        ),
    ),
    (
        CallFormat(  # Cohere
            '{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": ',
            "}",
            open="<|START_ACTION|>[\n",
            close="\n]<|END_ACTION|>",
            separator=",\n",
        ),
    ),
    (
        CallFormat(  # Command R+
            '{\n"tool_name": "{name}",\n"parameters": ', "\n}", None, "Action:\n```json\n[\n", "\n]\n```", ",\n"
        ),
    ),
    (CallFormat('{"{name}": ', "}", None, "<|tools_prefix|>[", "]<|tools_suffix|>", ", "),),  # Apertus
    (
        CallFormat(  # Seed
            f"<seed:tool_call>\n{_FUNCTION.head}",
            f"{_FUNCTION.tail}\n</seed:tool_call>",
            Pairs("<parameter={key}>", "</parameter>"),
        ),
    ),
    (
        CallFormat(  # MiniCPM
            '<function name="{name}">',
            "</function>",
            Pairs('<param name="{key}">', "</param>", separator="", quotes=("<![CDATA[", "]]>")),
        ),
    ),
    (_arg_keys("ifm|", wrapped=True),),
    (_arg_keys(suffix=":opensource", after_name="<tool_sep:opensource>", wrapped=True),),  # Hunyuan
    (GLM,),
    (QWEN, _FUNCTION),
    (HERMES, QWEN),
    (_array("<tool_calls>", "</tool_calls>"), CallFormat(_OBJECT, "}", None, "<tool_calls>\n", "\n</tool_calls>")),
    (_array("<TOOLCALL>", "</TOOLCALL>"),),  # Nemotron 2
    (_array("functools", signs=("functools[",)),),  # FireFunction
    (CallFormat(f"<|function_call|>{_OBJECT}", "}", separator=None),),  # GigaChat 3.1
    (CallFormat(f"<|message_sep|>\nfunction call<|role_sep|>\n{_OBJECT}", "}", separator=None),),  # GigaChat 3
    (CallFormat("<function={name}>", "</function>", separator=""),),  # Functionary 3.1
    (CallFormat("{name}\n", separator=">>>", signs=(">>>all",)),),  # Functionary 3.2
    (LLAMA, LLAMA._replace(open="<|python_tag|>", signs=())),
)
"""Groups of formats that one model may write. The first that fits a template is taken, so the plainest come last."""
