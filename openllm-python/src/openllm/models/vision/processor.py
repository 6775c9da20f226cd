"""What the text's side needs to know of a model that sees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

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


class ProcessedPrompt(NamedTuple):
    token_ids: list[int]
    bare_ids: list[int]
    """Those of the text as it was given, with its placeholders."""
    inputs: Mapping[str, Any]
    """All that the model takes, for all the images together."""


@runtime_checkable
class PromptProcessor(Protocol):
    """One that must see the whole prompt, since it may rewrite the text, or prepare an image according to the others."""

    @property
    def placeholder(self) -> str: ...

    def process(self, pieces: Sequence[str], pictures: Sequence[Callable[[], Image]], max_tokens: int) -> ProcessedPrompt:
        """No token may span two `pieces`. It may refuse early what takes over `max_tokens`. Any thread may call this."""
