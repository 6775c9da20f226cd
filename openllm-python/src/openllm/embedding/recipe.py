"""What a checkpoint's sentence-transformers files say is to be done before and after its transformer."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import attrs

from openllm_core import json_files
from openllm_core.exceptions import ModelLoadError, OpenLLMException, UnsupportedError, ValidationError
from openllm_core.model_configs import is_encoder

Kind = Literal["generates", "embeds", "reranks"]

_UNDERSTOOD_OPTIONS = frozenset(
    {"max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name", "unpad_inputs"}
)


class Stage(NamedTuple):
    """A module after the transformer."""

    kind: str
    """`Pooling`, `Dense`, `Normalize`, ..."""
    path: Path


@attrs.frozen(kw_only=True)
class Recipe:
    transformer_path: Path
    stages: tuple[Stage, ...]
    max_length: int | None
    lower_case: bool
    settings: Mapping[str, Any]
    """config_sentence_transformers.json"""
    config: Mapping[str, Any]
    """The transformer's config.json"""

    @property
    def class_name(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def is_cross_encoder(self) -> bool:
        return not self.stages and self.class_name.endswith("SequenceClassification")

    def prompt(self, name: str | None) -> str:
        """The text that goes before each input: the named prompt, or else the checkpoint's default."""
        # sentence-transformers lets every model be asked for these two, and most add nothing for them.
        prompts = {"query": "", "document": "", **(self.settings.get("prompts") or {})}
        if name is not None and name not in prompts:
            raise ValidationError(f"The model has no prompt {name!r}. Use {', '.join(prompts)}.", param="prompt_name")
        return prompts.get(name or self.settings.get("default_prompt_name")) or ""

    def length_within(self, context_length: int, by_tokenizer: float | None) -> int:
        """The most tokens in an input."""
        return int(min(self.max_length or by_tokenizer or context_length, context_length))


def kind_of(path: Path) -> Kind:
    """What the checkpoint does with text."""
    architectures = json_files.read_json(path / "config.json").get("architectures") or ()
    if any(name.endswith("SequenceClassification") for name in architectures):
        return "reranks"
    return "embeds" if is_embedding_model(path) else "generates"


def is_embedding_model(path: Path) -> bool:
    """Whether the checkpoint is made to embed text, rather than to generate or to classify it."""
    if not path.is_dir():
        return False
    if modules := read_json(path / "modules.json", []):
        return any(module["type"].endswith(".Pooling") for module in modules)
    return is_encoder(read_json(path / "config.json", {}))


def read_recipe(path: Path) -> Recipe:
    modules = read_json(path / "modules.json", []) or [{"type": "sentence_transformers.Transformer", "path": ""}]
    transformer, *stages = (_stage(path, module) for module in modules)
    if transformer.kind != "Transformer":
        raise unsupported(path, f"it starts with a {transformer.kind} module, not a transformer")
    options = read_json(transformer.path / "sentence_bert_config.json", {})
    for name, value in options.items():
        # Loader keywords that only ask for remote code say nothing: that is the operator's choice.
        is_set = set(value) - {"trust_remote_code"} if isinstance(value, dict) else value
        if is_set and name not in _UNDERSTOOD_OPTIONS:
            raise unsupported(path, f"it sets {name}")
    if "message" in options.get("modality_config", {}):
        raise unsupported(path, "it renders its inputs with a chat template")
    return Recipe(
        transformer_path=transformer.path,
        stages=tuple(stages),
        max_length=options.get("max_seq_length"),
        lower_case=bool(options.get("do_lower_case")),
        settings=read_json(path / "config_sentence_transformers.json", {}),
        config=read_json(transformer.path / "config.json", {}),
    )


def _stage(path: Path, module: Mapping[str, str]) -> Stage:
    package, _, kind = module["type"].rpartition(".")
    if not package.startswith("sentence_transformers"):
        raise unsupported(path, f"it has a module of its own, {module['type']}")
    return Stage(kind, path / module["path"])


def read_json(file: Path, default: Any) -> Any:
    try:
        return json.loads(file.read_bytes()) if file.is_file() else default
    except ValueError as error:
        raise ModelLoadError(f"{file} is not valid JSON ({error}). Save or download the model again.") from error


@contextlib.contextmanager
def following(path: Path) -> Iterator[None]:
    """Turn the errors of files that are not as sentence-transformers saves them into one line."""
    try:
        yield
    except OpenLLMException:
        raise
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise ModelLoadError(f"Cannot load {path}: {error!r}. Save or download the model again.") from error


def unsupported(path: Path, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{path} cannot be served: {reason}. Choose another model.", param="model")
