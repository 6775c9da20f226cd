"""What to serve, and how. The flags and variables of `openllm start` are made from these fields."""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from openllm_core.conversion import ByteSize, structure
from openllm_core.exceptions import ValidationError
from openllm_core.fields import setting
from openllm_core.literals import LiteralSerialisation
from openllm_core.settings import Settings, fields_of

# One letter before a colon is a Windows drive, and what follows the last colon of a path holds a separator.
_NAMED_ADAPTER = re.compile(r"(?P<source>.{2,}|\.):(?P<name>[^:/\\]+)")
_WORKER_STRATEGIES = ("round_robin", "conserved")
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_DURATION_PART.pattern})+")
_A_DURATION = "seconds, or a duration such as 30s, 5m or 1h30m"


def read_duration(value: object) -> float:
    """Seconds, from a number or from text in Go's form, as Ollama takes it. Anything else is a `ValueError`."""
    if isinstance(value, str) and _DURATION.fullmatch(text := value.strip()):
        length = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(text))
        value = -length if text.startswith("-") else length
    try:
        seconds: float = structure(value, float)
    except OverflowError:
        raise ValueError(value) from None
    return seconds


def _adapter_map(adapters: Any) -> dict[str, str]:
    """Read {id or path: name or None}, the same as JSON, or `ID[:NAME]` strings."""
    if isinstance(adapters, str) and adapters.lstrip().startswith("{"):
        adapters = json.loads(adapters)
    if isinstance(adapters, Mapping):
        pairs = list(structure(adapters, dict[str, str | None]).items())
    else:
        pairs = [_split_adapter(text) for text in structure(adapters, tuple[str, ...])]
    taken = {name for _, name in pairs if name}
    named: dict[str, str] = {}
    for source, name in pairs:
        if not source or source in named:
            raise ValueError(source)
        named[source] = name or _unused_name(source, taken)
        taken.add(named[source])
    return named


def _split_adapter(text: str) -> tuple[str, str | None]:
    named = _NAMED_ADAPTER.fullmatch(text)
    return (named["source"], named["name"]) if named else (text, None)


def _unused_name(source: str, taken: set[str]) -> str:
    name = stem = re.split(r"[/\\]", source.rstrip("/\\"))[-1].strip(".") or "adapter"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def _unless_service_link(port: object) -> object:
    # Kubernetes sets OPENLLM_PORT=tcp://... in every pod that sees a service named openllm.
    return None if str(port).startswith("tcp://") else port


def _workers_per_resource(value: object) -> float | str:
    if value in _WORKER_STRATEGIES:
        return str(value)
    number: float = structure(value, float)
    return number


def _replica_range(value: object) -> tuple[int, int]:
    bounds = value if isinstance(value, list | tuple) else str(value).split(":")
    least, most = structure([*bounds, *bounds] if len(bounds) == 1 else bounds, tuple[int, int])
    if not 1 <= least <= most:
        raise ValueError(value)
    return least, most


@attrs.frozen(init=False)
class ModelSettings(Settings):
    """Which files to load, and with what."""

    model_id: str | None = setting(
        None, "A hub id, id:revision, a folder, a .gguf file, ollama:NAME or a family name.", metavar="MODEL"
    )
    model_version: str | None = setting(None, "The version in the model store, or a revision on the hub.")
    backend: str | None = setting(
        None, "pt, vllm, ggml, ctranslate, flax or tf. Unset, it follows the model and the hardware."
    )
    serialisation: LiteralSerialisation | None = setting(
        None,
        "Which weight files to download. Unset, safetensors where the model has them.",
        aliases=("serialization",),
        flags=("--serialisation", "--serialization"),
        variables=("OPENLLM_SERIALIZATION",),
    )
    mmproj: str | None = setting(
        None,
        "The image tower of a GGUF model: a path, a file of its repository, or none. Unset, the one beside it.",
        metavar="FILE",
    )
    adapter_map: dict[str, str] = setting(
        {},
        "A PEFT adapter to serve, by hub id or folder. Its name defaults to the last part of that.",
        flags=("--adapter-id",),
        metavar="ID[:NAME]",
        prepare=_adapter_map,
        expects="adapters as ID[:NAME] or as a mapping from id to name, each id once",
    )
    draft_model: str | None = setting(
        None, "A small model with the same tokenizer, whose guesses speed up decoding.", metavar="MODEL"
    )
    embedding_model: str | None = setting(
        None, "The model for embeddings. Unset, sentence-transformers/all-MiniLM-L6-v2.", metavar="MODEL"
    )
    rerank_model: str | None = setting(None, "A cross-encoder for reranking.", metavar="MODEL")
    chat_template: str | None = setting(
        None, "The chat template to use: a Jinja file, or a JSON file that holds one.", metavar="FILE"
    )
    trust_remote_code: bool = setting(False, "Run the Python code that comes with a checkpoint.")

    def _check_together(self) -> None:
        names = list(self.adapter_map.values())
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValidationError(f"Two adapters are named {repeated[0]!r}: give each its own.", param="adapter_map")


@attrs.frozen(init=False)
class ServerSettings(Settings):
    """How the server listens, and whom it lets in."""

    host: str = setting("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines in.")
    port: int = setting(3000, "The port to listen on.", minimum=0, maximum=65535, prepare=_unless_service_link)
    server_timeout: float = setting(3600.0, "End a request after this many seconds.", above=0, metavar="SECONDS")
    cors: bool = setting(False, "Let web pages of any origin call the server.")
    api_key: tuple[str, ...] = setting((), "Admit only requests that carry one of these keys.", secret=True)
    allowed_host: tuple[str, ...] = setting((), "A further Host header to accept, for a reverse proxy.")
    ssl_certfile: str | None = setting(None, "The certificate for TLS.", metavar="FILE")
    ssl_keyfile: str | None = setting(None, "The certificate's private key.", metavar="FILE")
    backlog: int = setting(2048, "The most connections that wait to be accepted.", minimum=1)
    api_workers: int | None = setting(None, "The number of workers, each with a copy of the model.", minimum=1)
    workers_per_resource: float | str = setting(
        1.0,
        "Workers for each GPU, or for the whole CPU. round_robin is 1; conserved gives one worker all the GPUs.",
        above=0,
        prepare=_workers_per_resource,
        expects="a positive number, round_robin or conserved",
    )
    replicas: tuple[int, int] | None = setting(
        None,
        "Serve from this many replicas on Ray Serve. MIN:MAX scales them with the load.",
        metavar="N|MIN:MAX",
        prepare=_replica_range,
        expects="a positive number, or MIN:MAX with MIN at least 1 and at most MAX",
    )
    max_images: int = setting(
        100, "The most images in one request, with those of earlier turns. 0 turns images off.", minimum=0
    )
    max_image_bytes: ByteSize = setting(
        ByteSize(64 * 2**20),
        "The most that the image files of one request may take together.",
        above=0,
        maximum=160 * 2**20,  # With more, one body would not fit in what a worker holds.
    )
    max_image_pixels: int = setting(80_000_000, "The most pixels in one image.", minimum=1)
    served_model_name: tuple[str, ...] = setting((), "A further name by which requests may ask for the model.")
    llm_class: str | None = setting(None, "A subclass of openllm.LLM to serve.", metavar="MODULE:CLASS")
    debug: bool = setting(False, "Log in detail, and show tracebacks.")

    def _check_together(self) -> None:
        if not all(key.strip() for key in self.api_key):
            raise ValidationError("api_key is empty: give a key, or leave the option out.", param="api_key")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValidationError("ssl_keyfile needs its certificate: set ssl_certfile too.", param="ssl_certfile")


@attrs.frozen(init=False)
class CatalogSettings(Settings):
    """Which models `openllm serve` offers, and how they share the machine."""

    models_file: str | None = setting(
        None, "A TOML file of models, with their own settings and aliases.", flags=("--models",), metavar="FILE"
    )
    stored_models: bool = setting(True, "Offer every model in the store, beside those of the file.")
    memory_budget: ByteSize | None = setting(
        None, "The most memory for all loaded models, such as 12GiB. Unset, 80% of what is free at the start.", above=0
    )
    keep_alive: float = setting(
        300.0,
        "Unload a model that has been idle this long. With -1 it stays until its room is needed.",
        metavar="DURATION",
        prepare=read_duration,
        expects=_A_DURATION,
    )
    max_wait: float = setting(
        10.0,
        "Once a request has waited this long for room, a busy model takes no more requests, and leaves.",
        minimum=0,
        metavar="DURATION",
        prepare=read_duration,
        expects=f"{_A_DURATION}, and not negative",
    )
    allow_pull: bool = setting(False, "Let clients download hub models into the store, and delete stored ones.")


IMAGE_CAPS = ("max_images", "max_image_bytes", "max_image_pixels")

FOR_ONE_MODEL = frozenset({"api_workers", "workers_per_resource", "replicas", "served_model_name", "llm_class"})
"""The server's settings that `openllm serve` does not take."""

# Said as what a Bento does hold, so that a new setting, a secret above all, stays out until someone lets it in.
NOT_IN_A_BENTO = frozenset(fields_of(ServerSettings)) - {
    *("server_timeout", "cors", "allowed_host", "api_workers", "workers_per_resource"),
    *("served_model_name", "llm_class", *IMAGE_CAPS),
}

# Said as what gRPC does take, so that a new setting is refused there until someone has thought about it.
HTTP_ONLY_SETTINGS = frozenset(fields_of(ServerSettings)) - {
    *("host", "port", "server_timeout", "api_key", "allowed_host", "ssl_certfile", "ssl_keyfile", "backlog"),
    *("api_workers", "workers_per_resource", "llm_class", "debug", *IMAGE_CAPS),
}
