"""A model's images."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor


class Sight:
    def __init__(self, model_id: str, backend_name: str, find: "Callable[[], ImageProcessor | None]") -> None:
        self._backend_name, self._find = backend_name, find

    def is_able(self) -> bool:
        return self._backend_name in ("pt", "vllm") and self._find() is not None
