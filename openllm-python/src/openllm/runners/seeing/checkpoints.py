"""Which checkpoints take images through transformers."""

from pathlib import Path

from openllm_core.backend import ModelSpec
from openllm_core.exceptions import ModelLoadError
from openllm_core.json_files import read_json


def loads_to_see(spec: ModelSpec) -> bool:
    """A processor's file that is damaged does not keep a model from reading text. The first image gets the reason."""
    try:
        return sees(spec.files.path, trust_remote_code=spec.trust_remote_code)
    except ModelLoadError:
        return False


def sees(folder: Path, *, trust_remote_code: bool) -> bool:
    """transformers is not imported to answer for a model of the fused runner."""
    if not folder.is_dir():
        return False
    settings = read_json(folder / "preprocessor_config.json") | read_json(folder / "processor_config.json")
    if not settings:
        return False
    from openllm.models.families import FAMILIES, MULTIMODAL  # They bring NumPy.

    config = read_json(folder / "config.json")
    model_type = str(config.get("model_type"))
    if model_type in FAMILIES:
        return False
    if model_type in MULTIMODAL:
        return bool(config.get("vision_config"))
    if trust_remote_code and "auto_map" in config and "AutoProcessor" in settings.get("auto_map", ()):
        return "image_processor" in settings or "image_processor_type" in settings

    import transformers

    known = transformers.CONFIG_MAPPING
    return model_type in known and known[model_type] in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
