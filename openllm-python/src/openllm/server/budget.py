"""A cap on the bodies that a worker holds over all its connections, for any transport."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

from openllm.server import limits


class Upload(Protocol):
    size: int
    is_whole: bool


U = TypeVar("U", bound=Upload)


class Budget(Generic[U]):
    """A body counts until it is answered, as what was parsed from it lives that long.

    Unfinished bodies give way, oldest first, so that holding some open keeps nobody out.
    """

    def __init__(self, *, takes_images: bool = True) -> None:
        self._usual = _Pool[U](limits.MAX_HELD_BYTES)
        self._with_images = _Pool[U](limits.MAX_HELD_IMAGE_BYTES) if takes_images else self._usual

    def hold(self, body: U) -> Iterator[tuple[U, str]]:
        """Count it at its present size. Yield each body that must then be refused, perhaps itself, with the reason."""
        pool = self._with_images if body.size > limits.MAX_BODY_BYTES else self._usual
        if pool is not self._usual:
            self._usual.remove(body)
        pool.total += body.size - pool.sizes.get(body, 0)
        pool.sizes[body] = body.size
        while pool.total > pool.cap:
            oldest = next((other for other in pool.sizes if other is not body and not other.is_whole), body)
            pool.remove(oldest)
            yield oldest, f"The server holds its limit of {pool.cap} bytes of requests: try again shortly."

    def release(self, body: U) -> None:
        self._usual.remove(body)
        self._with_images.remove(body)


class _Pool(Generic[U]):
    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.sizes: dict[U, int] = {}
        self.total = 0

    def remove(self, body: U) -> None:
        self.total -= self.sizes.pop(body, 0)
