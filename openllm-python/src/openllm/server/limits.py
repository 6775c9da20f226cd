"""The caps on connections and requests. Each is checked before the costly work, and stated in docs/operations.md."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from pydantic_core import to_json

from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError

MAX_CONNECTIONS = 4096
"""For each worker, or fewer if its limit on open files is lower."""
MAX_PIPELINED = 16
MAX_GRPC_CALLS = 1024
"""At once on one connection. A client holds back any more."""
MAX_HEAD_BYTES = 64 * 2**10
"""Also for trailers, for a chunk's extensions, and for what is pipelined behind a running request."""
MAX_HEADERS = 256
MAX_CHUNKS = 2**16
"""For each `MAX_BODY_BYTES` of a body."""
MAX_BODY_BYTES = 8 * 2**20
"""Without its images."""
MAX_DISCARDED_BYTES = 64 * 2**20
"""How much of a refused request is read before its connection is dropped."""
MAX_HELD_BYTES = 128 * 2**20
"""The bodies of all of a worker's requests, but for the small ones."""
MAX_HELD_IMAGE_BYTES = 256 * 2**20
"""Those that images take past `MAX_BODY_BYTES` count here instead, so that they keep no text out."""
SMALL_BODY_BYTES = 64 * 2**10
MAX_DEPTH = 200
"""The JSON parser's own limit."""
MAX_JSON_NODES = 2**18
"""Strings, arrays and objects. Millions fit in a body, and building them would hold up every stream for seconds."""
MAX_SEQUENCES = 256
"""Prompts times choices, in one completion request."""
MAX_LOGPROBS = 20
MAX_REPLY_ENTRIES = 2**20
"""Tokens, and the logprobs beside them, over all of a request's choices. Echoed prompts may have as many again."""
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_TOKEN_LIST = 8192
MAX_MESSAGES = 8192
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * 2**10
MAX_TOOLS_BYTES = 2**20
MAX_NAMESPACE_CHARS = 256
"""A namespace's name is repeated in each of its tools."""
MAX_STORED_RESPONSES = 4096
MAX_STORED_BYTES = 64 * 2**20
"""The conversations that a worker keeps for `previous_response_id`."""
MAX_STORED_IMAGE_BYTES = 256 * 2**20
MAX_INPUTS = 2048
"""Texts to embed, or documents to rank."""
MAX_INPUT_CHARS = 2**18
MAX_CHARS_PER_TOKEN = 32
"""Text averages 4. A prompt with more than this for each token of the context is refused unread."""

_TOKEN_LISTS = ("logit_bias", "stop_token_ids", "eos_token_id", "suppress_tokens", "bad_words_ids")
_BYTE_CAPS = {
    "response_format": MAX_SCHEMA_BYTES,
    "chat_template_kwargs": MAX_SCHEMA_BYTES,
    "tools": MAX_TOOLS_BYTES,
}


def check_cap(param: str, size: int, cap: int, unit: str = "") -> None:
    if size > cap:
        raise ValidationError(f"{param} is over this server's limit of {cap}{unit}: it is {size}.", param=param)


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse options that are too large. Whether they are well formed is for the library to say."""
    for name, value in options.items():
        if name in _TOKEN_LISTS:  # By its commas, since one item may be a list, or a string of many ids.
            check_cap(name, to_json(value).count(b",") + 1, MAX_TOKEN_LIST, " items")
        if name == "tools" and isinstance(value, Sized):
            check_cap(name, len(value), MAX_TOOLS, " items")
        if name in _BYTE_CAPS:
            source = value.source if isinstance(value, Constraint) else to_json(value)
            check_cap(name, len(source), _BYTE_CAPS[name], " bytes")
    stop = options.get("stop")
    stops = stop if isinstance(stop, list | tuple) else [stop]
    check_cap("stop", len(stops), MAX_STOPS, " strings")
    for text in stops:
        if isinstance(text, str):
            check_cap("stop", len(text), MAX_STOP_CHARS, " characters")


def check_inputs(param: str, inputs: Sequence[Sized]) -> None:
    """For what is embedded or ranked."""
    check_cap(param, len(inputs), MAX_INPUTS, " items")
    check_cap(param, max(map(len, inputs), default=0), MAX_INPUT_CHARS, " characters in one item")
