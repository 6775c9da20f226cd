"""Where a model's image processor comes from."""

from typing import TYPE_CHECKING

from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import ModelFiles

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor


def find_image_processor(
    files: ModelFiles, tokenizer: Tokenizer, *, trust_remote_code: bool
) -> "ImageProcessor | None":
    """None for a model that takes only text. It is first called when an image comes, or someone asks."""
    from openllm.models.vision.families import folder_vision

    with files.reading():
        if files.path.is_file():
            return None  # A GGUF file: the processor of its mmproj.
        if vision := folder_vision(files.path):
            return vision.processor
        return None  # transformers' own.
