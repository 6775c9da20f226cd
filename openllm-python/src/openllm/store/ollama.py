"""A model in Ollama's folder: a manifest that names blobs by their digests. Nothing is ever written there."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from openllm.store.folders import Folder, is_gguf
from openllm.store.references import OllamaReference
from openllm.store.selection import Selection
from openllm.store.tags import tag_name
from openllm_core.exceptions import ModelLoadError, NotFoundError, UnsupportedError

MANIFEST = "ollama_config.json"
"""What the manifest is called in an entry of the store, where it lies beside its blobs."""

_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
"""Where Ollama's installer for Linux has its service keep them."""
_KIND_PREFIX = "application/vnd.ollama.image."
_TEXTS = ("system", "params", "messages")
_WITHOUT_BEARING = ("license", "template", "prompt", "embed", "draft")
"""On the text of a reply, that is. The template is in Go's language, and the GGUF file's own is used instead."""
_REFUSALS = {"tensor": "its weights are not in a GGUF file", "adapter": "it has a LoRA adapter in GGUF's format"}
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MOST_BYTES = 2**24


class Modelfile(NamedTuple):
    """What a model has beside its weights."""

    system: str
    parameters: Mapping[str, Any]
    messages: list[dict[str, Any]]


@attrs.frozen
class OllamaFolder(Folder):
    reference: OllamaReference
    manifest: Path

    @property
    def model_id(self) -> str:
        return str(self.reference)

    @property
    def files(self) -> dict[str, Path]:
        return {MANIFEST: self.manifest} | super().files

    @property
    def tag_name(self) -> str:
        return tag_name("gguf", "ollama", self.reference.name, self.reference.tag, identity=self.model_id)


def read_ollama(reference: OllamaReference) -> OllamaFolder:
    root, manifest = _find_manifest(reference)
    blobs = _blobs_by_kind(manifest, str(reference))
    names = [blobs[kind] for kind in _TEXTS if kind in blobs]
    projector = blobs.get("projector", "")
    projector = projector if (root / "blobs" / projector).is_file() else ""  # Text needs none.
    folder = OllamaFolder(root / "blobs", Selection("gguf", [blobs["model"]], names, projector), reference, manifest)
    for file in folder.files.values():
        if not file.is_file():
            raise ModelLoadError(f"{reference} lacks its blob {file}: pull or create it again with Ollama.")
    if not is_gguf(folder.path):
        raise _unreadable(str(reference), "its weights are not in a GGUF file")
    return folder


def read_modelfile(manifest: Path, blobs_folder: Path, model_id: str) -> Modelfile:
    files = {kind: blobs_folder / name for kind, name in _blobs_by_kind(manifest, model_id).items()}
    parameters = _read_json(files["params"], model_id) if "params" in files else None
    messages = _read_json(files["messages"], model_id) if "messages" in files else None
    if not isinstance(parameters or {}, dict) or not _is_list_of_objects(messages or []):
        raise _unreadable(model_id, "its parameters or its messages are not as Ollama writes them")
    system = _read(files["system"], model_id).decode(errors="replace") if "system" in files else ""
    return Modelfile(system, parameters or {}, messages or [])


def _folders() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(given).absolute()] if given else [Path.home() / ".ollama" / "models", _SERVICE_FOLDER]


def _find_manifest(reference: OllamaReference) -> tuple[Path, Path]:
    """Ollama's folder, and the manifest within it. As in Ollama, a name's case does not count."""
    known, roots = [], [root for root in _folders() if os.path.isdir(root)]  # noqa: PTH112 (never raises)
    for root in roots:
        for file in sorted(root.glob("manifests/*/*/*/*")):
            known.append(found := OllamaReference(*(part.lower() for part in file.parts[-4:])))
            if found == reference:
                return root, file
    if not roots:
        places = " or ".join(map(str, _folders()))
        raise NotFoundError(f"There is no Ollama folder at {places} for {reference}: set OLLAMA_MODELS to its place.")
    if other := next((each for root in roots for each in root.glob("manifests?*")), None):
        raise _unreadable(str(reference), f"it is not under manifests, and {other} is a layout that is not known here")
    places = " or ".join(map(str, roots))
    raise NotFoundError(f"{reference} is not in {places}, or may not be read there.{_hint(reference, known)}")


def _hint(reference: OllamaReference, known: list[OllamaReference]) -> str:
    """It goes by the name alone, since `ollama:` and `:latest` make any two look alike."""
    names = difflib.get_close_matches(reference.name, {each.name for each in known}, n=1, cutoff=0.75)
    alike = " or ".join(repr(str(each)) for each in known if each.name in names)
    pull = f"`ollama pull {str(reference).partition(':')[2]}`"
    return f" Did you mean {alike}? If not, get it with {pull}." if alike else f" Get it with {pull}."


def _blobs_by_kind(manifest: Path, model_id: str) -> dict[str, str]:
    """The file names of the blobs that count."""
    content = _read_json(manifest, model_id)
    if not isinstance(content, dict) or content.get("schemaVersion") != 2:
        raise _unreadable(model_id, "its manifest is not of version 2")
    if not _is_list_of_objects(layers := content.get("layers") or []):
        raise _unreadable(model_id, "its manifest has no list of layers")
    blobs: dict[str, str] = {}
    for layer in layers:
        if (kind := str(layer.get("mediaType")).removeprefix(_KIND_PREFIX)) in _WITHOUT_BEARING:
            continue
        digest = _DIGEST.fullmatch(str(layer.get("digest")))
        if kind == "projector":  # Ollama takes the first.
            blobs = ({kind: f"sha256-{digest[1]}"} if digest else {}) | blobs
            continue
        if kind not in ("model", *_TEXTS):
            raise _unreadable(model_id, _REFUSALS.get(kind, f"it has a layer of the kind {kind!a:.80}"))
        if kind in blobs or not digest:
            raise _unreadable(model_id, f"it has several {kind} layers, or one without a digest")
        blobs[kind] = f"sha256-{digest[1]}"
    if "model" not in blobs:
        raise _unreadable(model_id, "it has no weights on this machine, as with Ollama's cloud models")
    return blobs


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _read_json(file: Path, model_id: str) -> Any:
    content = _read(file, model_id)
    try:
        return json.loads(content)
    except (RecursionError, ValueError):
        raise _unreadable(model_id, f"{file} is not JSON") from None


def _read(file: Path, model_id: str) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ModelLoadError(f"Cannot read {file} of {model_id}: {error.strerror}.") from error
    if len(content) > _MOST_BYTES:
        raise _unreadable(model_id, f"{file} has over {_MOST_BYTES >> 20} MiB")
    return content


def _unreadable(model_id: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot serve {model_id}, since {reason}. Get the model as a GGUF file.", param="model")
