"""Choose the files of a repository or folder that a model needs. Many hold their weights in five formats."""

import json
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

import attrs

from openllm.store.projectors import NO_PROJECTOR, is_projector, match_projector
from openllm_core.exceptions import ModelLoadError, NotFoundError, ValidationError

_WEIGHTS = {"safetensors": "model.safetensors", "legacy": "pytorch_model.bin"}
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SUPPORT = ("*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.jinja", "*.codes")
_NOT_SUPPORT = ("*.index.json", "trainer_state.json", "*_results.json", "openllm.json", ".*")
_READ_BY_LOADERS = (
    "*config*",
    "*token*",
    "*vocab*",
    "*merges*",
    "*template*",
    "*.index.json",
    "modules.json",
    "tekken*",
)
_GGUF_ENDING = re.compile(r"(-\d{5}-of-(?P<num_parts>\d{5}))?\.gguf$")
_DEFAULT_QUANT = "Q4_K_M"


@attrs.frozen(kw_only=True)
class Wanted:
    """What a caller asks for."""

    serialisation: str | None = None
    quant: str | None = None
    is_adapter: bool = False
    with_code: bool = False
    mmproj: str = ""
    """A file that is named in place of the one that would be found, or `NO_PROJECTOR`."""


@attrs.frozen
class Selection:
    format: str
    weights: list[str]
    support: list[str]
    """Configs, the tokenizer, templates and, if wanted, code."""
    projector: str = ""
    """The file with a GGUF model's image tower."""

    @property
    def names(self) -> list[str]:
        return [*self.support, *self.large_files]

    @property
    def large_files(self) -> list[str]:
        return [*self.weights, *filter(None, [self.projector])]

    @property
    def main_file(self) -> str:
        """The file that a backend opens, or nothing if it opens the folder."""
        return self.weights[0] if self.format == "gguf" else ""


@attrs.frozen
class Listing:
    """The files of a repository or a folder."""

    source: str
    names: Collection[str]
    fetch: Callable[[str], Path]
    is_repository: bool = False

    def select(self, wanted: Wanted) -> Selection:
        if wanted.is_adapter:
            return self._select_adapter()
        has_gguf = any(name.endswith(".gguf") for name in self.names)
        if wanted.quant or (has_gguf and not any(self._weights("", kind) for kind in _WEIGHTS)):
            parts = self._gguf_files(wanted.quant)
            return Selection("gguf", parts, [], self._projector(parts[0], wanted.mmproj))
        if wanted.mmproj:
            raise no_use_for_mmproj(self.source)
        return self._select_checkpoint(wanted)

    def _projector(self, model: str, named: str) -> str:
        if not named:
            return match_projector(model, self.names, is_repository=self.is_repository)
        if named == NO_PROJECTOR:
            return ""
        if named != model and named.endswith(".gguf") and named in self.names:
            return named
        choice = ", ".join([*sorted(filter(is_projector, self.names)), NO_PROJECTOR])
        raise NotFoundError(f"{self.source} has no mmproj {named}: name one of {choice}.")

    def _select_adapter(self) -> Selection:
        weights = [name for name in _ADAPTER_WEIGHTS if name in self.names]
        if not weights or "adapter_config.json" not in self.names:
            raise ModelLoadError(f"{self.source} is not a PEFT adapter: it needs adapter_config.json and its weights.")
        return Selection("adapter", weights[:1], self._support([""], _SUPPORT))

    def _select_checkpoint(self, wanted: Wanted) -> Selection:
        folders = ["", *self._module_folders()]
        if not any(f"{folder}config.json" in self.names for folder in folders):
            if "adapter_config.json" in self.names:
                raise ModelLoadError(
                    f"{self.source} is an adapter: serve its base model, and add it with --adapter-id."
                )
            raise ModelLoadError(f"{self.source} holds no model: it has neither a config.json nor a .gguf file.")
        kinds = [wanted.serialisation] if wanted.serialisation else list(_WEIGHTS)
        kind = next((kind for kind in kinds if self._weights("", kind)), None)
        if kind is None:
            other = next((kind for kind in _WEIGHTS if self._weights("", kind)), None)
            cure = f"use --serialisation {other}" if other else f"it needs {' or '.join(_WEIGHTS.values())}"
            raise ModelLoadError(f"{self.source} has no {' or '.join(kinds)} weights: {cure}.")
        # A module's few weights may come in one format only.
        weights = [
            name
            for folder in folders
            for name in next(filter(None, (self._weights(folder, each) for each in (kind, *_WEIGHTS))), [])
        ]
        support = self._support(folders, (*_SUPPORT, "*.py") if wanted.with_code else _SUPPORT)
        indexes = [name for name in weights if name.endswith(".json")]
        return Selection(kind, [name for name in weights if name not in indexes], support + indexes)

    def _support(self, folders: list[str], patterns: Collection[str]) -> list[str]:
        return [name for folder in (*folders, "additional_chat_templates/") for name in self._in(folder, patterns)]

    def _module_folders(self) -> list[str]:
        """Where a sentence-transformers model keeps its pooling and its dense layers."""
        if "modules.json" not in self.names:
            return []
        return self._read("modules.json", lambda modules: [f"{each['path']}/" for each in modules if each["path"]])

    def _weights(self, folder: str, kind: str) -> list[str]:
        single, index = folder + _WEIGHTS[kind], f"{folder}{_WEIGHTS[kind]}.index.json"
        if single in self.names:
            return [single]
        if index in self.names:
            shards = self._read(index, lambda data: sorted({folder + name for name in data["weight_map"].values()}))
            if missing := [name for name in shards if name not in self.names]:
                raise ModelLoadError(f"{self.source} lacks {missing[0]}, which {index} names: get the whole model.")
            return [*shards, index]
        # Quantisation tools give their one file a name of their own.
        named = self._in(folder, ["*model*bit*.safetensors"] if kind == "safetensors" else ["*.pt"])
        if kind == "legacy" and f"{folder}quant_config.json" not in self.names:
            return []
        return named if len(named) == 1 else []

    def _in(self, folder: str, patterns: Collection[str]) -> list[str]:
        inside = (name.removeprefix(folder) for name in self.names if name.startswith(folder))
        return sorted(
            folder + name
            for name in inside
            if "/" not in name and _matches(name, patterns) and not _matches(name, _NOT_SUPPORT)
        )

    def gguf_models(self) -> dict[str, list[str]]:
        """The files of each, by its stem."""
        models: dict[str, list[str]] = {}
        for name in sorted(self.names):
            if name.endswith(".gguf") and not is_projector(name):
                models.setdefault(gguf_stem(name), []).append(name)
        return models

    def _gguf_files(self, quant: str | None) -> list[str]:
        if not (models := self.gguf_models()):
            raise NotFoundError(f"{self.source} has no .gguf model: name a GGUF repository, or leave out the quant.")
        fitting = [stem for stem, parts in models.items() if is_quant(parts[0], quant or _DEFAULT_QUANT)]
        if not fitting and not quant and len(models) == 1:
            fitting = list(models)
        if not fitting:
            raise NotFoundError(f"{self.source} has no {quant or _DEFAULT_QUANT}: name one of {', '.join(models)}.")
        # The one model may be there whole and split, split in two ways, or in two folders.
        copies = sorted({tuple(gguf_parts(name)) for name in models[min(fitting, key=len)]}, key=lambda c: (len(c), c))
        whole = next((parts for parts in copies if all(name in self.names for name in parts)), None)
        if whole is None:
            missing = next(name for name in copies[0] if name not in self.names)
            raise ModelLoadError(f"{self.source} lacks {missing}: get every part of the model.")
        return list(whole)

    def _read(self, name: str, extract: Callable[[Any], list[str]]) -> list[str]:
        data = self.fetch(name).read_bytes()
        try:
            return extract(json.loads(data))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ModelLoadError(f"{name} of {self.source} is damaged ({error!r}): get the model again.") from error


def no_use_for_mmproj(source: str) -> ValidationError:
    return ValidationError(f"{source} is not a GGUF model, so it takes no mmproj: leave that out.", param="mmproj")


def gguf_stem(name: str) -> str:
    """What the parts of one split model have in common."""
    return _GGUF_ENDING.sub("", PurePosixPath(name).name)


def gguf_parts(name: str) -> list[str]:
    """All the files of the copy that this one belongs to."""
    ending = _GGUF_ENDING.search(name)
    if ending is None or not (num_parts := int(ending["num_parts"] or 0)):
        return [name]
    return [f"{name[: ending.start()]}-{number:05}-of-{num_parts:05}.gguf" for number in range(1, num_parts + 1)]


def defining(names: Collection[str]) -> list[str]:
    """Without the logs, notes and results that lie beside a model. But a model's own code may read anything."""
    has_code = any(name.endswith(".py") for name in names)
    return [
        name
        for name in names
        if has_code or not name.endswith((".json", ".txt")) or _matches(PurePosixPath(name).name, _READ_BY_LOADERS)
    ]


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin", ".pt", ".gguf"))


def is_quant(name: str, quant: str) -> bool:
    """Whether the file is that quantisation: F16 is not BF16, and Q4_K is not Q4_K_M."""
    return re.search(rf"(^|[-._]){re.escape(gguf_stem(quant))}$", gguf_stem(name), re.IGNORECASE) is not None


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
