"""Tell a path from a hub id and from a name of Ollama's, and a revision from a GGUF quantisation."""

import contextlib
import os
import re
from pathlib import Path

import attrs

from openllm.store.projectors import GGML_TYPE
from openllm.store.selection import gguf_stem
from openllm_core.exceptions import ValidationError

_HUB_ID = re.compile(r"(?P<repo>(?:\w[\w.-]*/)?\w[\w.-]*)(?::(?P<suffix>\w[\w./-]*))?", re.ASCII)
_QUANT = re.compile(rf"{GGML_TYPE}|.+\.gguf", re.IGNORECASE)
_DRESSING = re.compile(r"\A(?:hf|huggingface)\.co/|:latest\Z", re.IGNORECASE)
_OLLAMA = "ollama:"
_OLLAMA_NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<name>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?", re.ASCII
)


@attrs.frozen
class OllamaReference:
    """In lower case. The parts are the folders that lead to the model's manifest."""

    host: str = "registry.ollama.ai"
    namespace: str = "library"
    name: str = ""
    tag: str = "latest"

    def __str__(self) -> str:
        usual = OllamaReference()
        path = f"{self.host}/{self.namespace}/{self.name}"
        if self.host == usual.host:
            path = self.name if self.namespace == usual.namespace else f"{self.namespace}/{self.name}"
        return f"{_OLLAMA}{path}:{self.tag}"


@attrs.frozen
class HubReference:
    repo_id: str
    revision: str | None = None
    quant: str | None = None
    """Part of a `.gguf` file's name, such as Q4_K_M, or all of it."""

    def __str__(self) -> str:
        return ":".join(filter(None, [self.repo_id, self.quant or self.revision]))


def parse_reference(text: str, model_version: str | None = None) -> Path | HubReference | OllamaReference:
    """Whatever exists on disk is a path, and so is whatever cannot be a hub id, whether it exists or not."""
    if text.startswith(_OLLAMA) and not os.path.lexists(text):
        if (name := _OLLAMA_NAME.fullmatch(text.removeprefix(_OLLAMA).lower())) is None:
            raise ValidationError(f"{text!r} names no model of Ollama's: write ollama:NAME[:TAG].", param="model")
        return OllamaReference(**{part: word for part, word in name.groupdict().items() if word})
    match = _HUB_ID.fullmatch(text)
    # A single letter before a colon is a Windows drive.
    if match is None or os.path.lexists(text) or len(match["repo"]) == 1 or match["repo"].endswith(".gguf"):
        return _absolute(text)
    suffix = match["suffix"]
    if suffix and _QUANT.fullmatch(suffix):
        return HubReference(match["repo"], model_version, suffix)
    if suffix and model_version and suffix != model_version:
        raise ValidationError(f"{text} names a revision, and model_version another: give one.", param="model_version")
    return HubReference(match["repo"], suffix or model_version)


def plain_name(name: str) -> str:
    """Without what Ollama's clients and users add to a model's name."""
    return _DRESSING.sub("", name)


def checked_hub_id(text: str) -> str:
    """For a caller who must not reach this machine's folders, nor Ollama's, by naming them."""
    model_id = plain_name(text.strip())
    with contextlib.suppress(ValueError, OSError):
        reference = parse_reference(model_id)
        # A revision is looked for as a folder of the hub's cache, too.
        if isinstance(reference, HubReference) and "/" in reference.repo_id and ".." not in model_id:
            return model_id
    raise ValidationError(
        f"{text[:200]!r} is not a Hugging Face id: give ORG/NAME, or ORG/NAME:Q4_K_M for a GGUF file.", param="model"
    )


def gguf_quant(file_name: str) -> str:
    """What means this file after a repository's id and a colon: its type if its name ends in one, or else that name."""
    found = re.search(rf"(?:^|[-._])({GGML_TYPE})$", gguf_stem(file_name), re.IGNORECASE)
    return found[1] if found else file_name


def _absolute(text: str) -> Path:
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for an unknown user)
    # A .gguf file keeps its own name: in the hub's cache it is a link to a blob that has no suffix.
    return path.parent.resolve() / path.name if path.suffix == ".gguf" else path.resolve()
