"""Where a model's image processor comes from."""

from typing import TYPE_CHECKING

from openllm.store import StoredModel
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor


def find_image_processor(model: StoredModel) -> "ImageProcessor | None":
    """None for a model that has none of our towers. An `UnsupportedError` says what it lacks in order to see."""
    with model.files.reading():
        return _of_gguf(model) if model.path.is_file() else _of_folder(model)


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
