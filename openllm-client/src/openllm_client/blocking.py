"""Make synchronous methods of asynchronous ones.

Over a blocking transport the asynchronous client never suspends, so its coroutines run to their end in one step.
That takes no event loop and no thread: it works inside a running loop too, and Ctrl-C arrives as usual.
"""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Facade(Protocol):
    @property
    def _twin(self) -> Any: ...


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    coroutine.close()
    raise RuntimeError("The transport of a synchronous client must block, not suspend.")


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[_Facade, P], T]:
    @wraps(method)
    def call(self: _Facade, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._twin, *args, **kwargs))

    return call


def blocking_stream(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[_Facade, P], Generator[T, None, None]]:
    @wraps(method)
    def iterate(self: _Facade, /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        stream = method(self._twin, *args, **kwargs)
        try:
            while True:
                yield finish(anext(stream))
        except StopAsyncIteration:
            return
        finally:
            finish(stream.aclose())

    return iterate
