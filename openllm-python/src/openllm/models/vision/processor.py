"""What the text's side needs to know of a model that sees."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image


class PreparedImage(NamedTuple):
    text: str
    """What stands for the image in the prompt, in place of the template's placeholder."""
    inputs: Mapping[str, Any]
    """Arrays for the model. Pixels stay bytes where they can, so that a waiting request takes little memory."""


class ImageProcessor(Protocol):
    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image, and the checkpoint's own processor replaces."""

    def prepare(self, picture: Image) -> PreparedImage:
        """`picture` is upright, and in RGB. Any thread may call this."""
