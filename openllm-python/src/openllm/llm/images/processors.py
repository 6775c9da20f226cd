"""Whose processor prepares a model's images: our own if it has one of our towers, and otherwise transformers'."""

from typing import TYPE_CHECKING

from openllm.llm.images.spliced import SplicedPrompts
from openllm.llm.images.whole import WholePrompts
from openllm.runners.seeing.checkpoints import sees
from openllm.store import StoredModel
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import ModelFiles
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor


def find_prompts(
    model: StoredModel, files: ModelFiles, tokenizer: Tokenizer, needs_whole: bool, *, trust_remote_code: bool
) -> SplicedPrompts | WholePrompts:
    """`files` are the model's as transformers can read them. An `UnsupportedError` says what it lacks to see."""
    with files.reading():
        own = _of_gguf(model) if model.path.is_file() else _of_folder(model)
        if (needs_whole or not own) and sees(files.path, trust_remote_code=trust_remote_code):
            return WholePrompts(files, trust_remote_code=trust_remote_code)
    if not own:
        raise UnsupportedError(
            f"{model.model_id} takes only text. For images, use a model that sees, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    return SplicedPrompts(own, tokenizer)


def _of_gguf(model: StoredModel) -> "ImageProcessor":
    from openllm.models.gguf.mmproj import open_mmproj

    if tower := open_mmproj(model.path, model.projector):
        return tower.vision.processor
    cure = "import it again" if model.in_store else f"put that beside it as mmproj-{model.path.stem}.gguf"
    if model.ollama_manifest and not model.in_store:
        cure = "pull it again with Ollama"
    raise UnsupportedError(
        f"{model.model_id} takes only text, since it has no mmproj file. If the model was published with one, {cure}, "
        "or name the file with --mmproj."
    )


def _of_folder(model: StoredModel) -> "ImageProcessor | None":
    from openllm.models.vision.families import TOWERS, folder_vision, read_processor_config

    config = read_json(model.path / "config.json")
    if str(config.get("model_type")) in TOWERS and "vision_config" in config and not read_processor_config(model.path):
        raise UnsupportedError(
            f"{model.model_id} takes only text, since it lacks its preprocessor_config.json: "
            + ("import it again, from a source that has that file." if model.in_store else "copy the original's to it.")
        )
    try:
        vision = folder_vision(model.path)
    except UnsupportedError:  # Its tower or its preparation is left to transformers.
        return None
    return vision.processor if vision else None
