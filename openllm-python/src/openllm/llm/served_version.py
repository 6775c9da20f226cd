"""Keep an id to one version of its files, for an `LLM`'s life and among all the processes of a server."""

import contextlib
import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from openllm.llm.once import Once
from openllm.store import StoredModel, pins
from openllm.store.contents import ModelChangedError
from openllm.store.selection import is_weights
from openllm_core.exceptions import ModelLoadError, NotFoundError

logger = logging.getLogger("openllm")

T = TypeVar("T")


class ServedVersion:
    """A model or an adapter. A folder may get new weights until its weights have loaded, but never after."""

    def __init__(self, model_id: str, find: Callable[[str | None], StoredModel], *, how: object) -> None:
        """`find` takes the tag to prefer. `how` is all else that decides what it finds."""
        self._model_id = model_id
        self._find = find
        self._key = repr((model_id, how))
        self._model = Once[StoredModel]()
        self._is_settled = False
        self._settling = threading.Lock()

    @property
    def found(self) -> StoredModel | None:
        return self._model.value

    def get(self) -> StoredModel:
        return self._model.get(self._find_agreed)

    def read(self, read: Callable[[], T]) -> T:
        return _again_if_changed([self], lambda: _read([self], read))

    def settle(self) -> None:
        model = self.get()
        with self._settling:
            if self._is_settled:
                return
            if (agreed := pins.of_server().setdefault(self._key, model.identity)) != model.identity:
                raise self._lost(agreed, "its files have changed")
            self._is_settled = True
        logger.info("The version of %s is %s.", self._model_id, model.tag)

    def follow(self) -> None:
        """Take the weights that are there now, if nothing that was read so far disagrees with them."""
        if self._is_settled or (old := self.get()).contents is None:
            return
        new = self._find_agreed()
        with self._settling:
            if not self._is_settled and _small_files(new) == _small_files(old):
                self._model.value = new

    def _find_agreed(self) -> StoredModel:
        server = pins.of_server()
        if (agreed := server.get(self._key)) is None:
            model = self._find(None)
            # A folder is pinned only once it has loaded. Of an entry, two workers may have found different versions.
            agreed = model.identity if model.files.may_change else server.setdefault(self._key, model.identity)
            if agreed == model.identity:
                return model
        try:
            model = self._find(agreed.split()[0])
        except (ModelLoadError, NotFoundError) as error:
            raise self._lost(agreed, str(error).rstrip(".")) from error
        if model.identity != agreed:
            raise self._lost(agreed, "its files have changed")
        return model

    def _lost(self, agreed: str, reason: str) -> ModelLoadError:
        return ModelLoadError(
            f"This server began with {self._model_id} as {agreed.split()[0]}, which can no longer be had ({reason}). "
            "It serves no other in its place: start it again."
        )


def load_whole(versions: Sequence[ServedVersion], load: Callable[[], T], discard: Callable[[T], object]) -> T:
    """What `load` makes of these models, none of which changed meanwhile. `discard` frees what came of one that did."""

    def attempt() -> T:
        with contextlib.ExitStack() as undo:

            def load_once() -> T:
                undo.callback(discard, loaded := load())
                return loaded

            loaded = _read(versions, load_once)
            for version in versions:
                version.settle()
            undo.pop_all()
            return loaded

    return _again_if_changed(versions, attempt)


def _read(versions: Sequence[ServedVersion], read: Callable[[], T]) -> T:
    with contextlib.ExitStack() as stack:
        for version in versions:
            stack.enter_context(version.get().files.reading())
        return read()


def _again_if_changed(versions: Sequence[ServedVersion], attempt: Callable[[], T]) -> T:
    with contextlib.suppress(ModelChangedError):
        return attempt()
    for version in versions:
        version.follow()
    return attempt()


def _small_files(model: StoredModel) -> dict[str, str]:
    """A GGUF file has its tokenizer and its settings within it."""
    digests = model.contents.digests if model.contents else {}
    return {name: digest for name, digest in digests.items() if name.endswith(".gguf") or not is_weights(name)}
