"""Where a model's image processor comes from."""

from typing import TYPE_CHECKING

from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import ModelFiles
from openllm_core.exceptions import UnsupportedError

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor


def find_image_processor(
    files: ModelFiles, tokenizer: Tokenizer, *, trust_remote_code: bool
) -> "ImageProcessor | None":
    """None for a model that has none of our towers."""
    from openllm.models.vision.families import folder_vision

    with files.reading():
        if files.path.is_file():
            return None  # A GGUF file: the processor of its mmproj.
        try:
            vision = folder_vision(files.path)
        except UnsupportedError:  # Its tower or its preparation is left to transformers.
            return None
        return vision.processor if vision else None
