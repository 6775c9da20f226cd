"""What holds an id to one version: the Bento that a process serves, and the server that it belongs to.

The id itself stays, since a model's family and its served name go by it.
"""

import atexit
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import attrs

from openllm.store import entries
from openllm.store.entries import Entry
from openllm_core.exceptions import ModelLoadError
from openllm_core.json_files import read_json

FOLDER_VARIABLE = "_OPENLLM_PINS"
"""Tells a server's processes where their `PinFolder` is."""

_of_bento: dict[tuple[str, bool], Entry] = {}


def pin(tags: Mapping[str, str], own_store: Path, *, are_adapters: bool = False) -> None:
    """`tags` is by id. `own_store` is where an image keeps its Bento's models."""
    for model_id, tag in tags.items():
        entry = entries.find(tag, own_store) or entries.find(tag)
        if entry is None or not entry.is_intact:
            raise ModelLoadError(f"This Bento needs {tag}, which has changed or gone: import or build the Bento again.")
        _of_bento[model_id, are_adapters] = entry


def find(model_id: str, *, is_adapter: bool = False) -> Entry | None:
    return _of_bento.get((model_id, is_adapter))


class ServerPins(Protocol):
    """The identity of each model that a server's processes have loaded. The first to load one decides for all."""

    def get(self, key: str, /) -> str | None: ...

    def setdefault(self, key: str, identity: str, /) -> str: ...


@attrs.frozen
class PinFolder:
    """For the processes of one machine."""

    path: Path

    def get(self, key: str) -> str | None:
        identity: str | None = read_json(self.path / "pins.json").get(key)
        return identity

    def setdefault(self, key: str, identity: str) -> str:
        from filelock import FileLock

        with FileLock(self.path / "pins.lock"):
            pins = {key: identity} | read_json(self.path / "pins.json")
            (self.path / "pins.draft").write_text(json.dumps(pins))
            (self.path / "pins.draft").replace(self.path / "pins.json")
        return str(pins[key])

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """systemd deletes temporary files that lie unused for some days, unless their folder is locked."""
        with contextlib.ExitStack() as stack:
            if sys.platform == "linux":
                import fcntl

                stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                with contextlib.suppress(OSError):  # Not every file system has locks.
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield


def share_with_children() -> None:
    """For a process that starts workers by other means than our supervisor, as `bentoml serve` does."""
    if FOLDER_VARIABLE not in os.environ:
        atexit.register((stack := contextlib.ExitStack()).close)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="openllm-pins-", ignore_cleanup_errors=True))
        stack.enter_context(PinFolder(Path(folder)).kept())
        os.environ[FOLDER_VARIABLE] = folder


_of_server: ServerPins | None = None


def join_server(pins: ServerPins | None = None) -> None:
    """Make this process a worker, which keeps to these pins or to those of the folder that it was told of."""
    global _of_server
    folder = os.environ.get(FOLDER_VARIABLE)
    _of_server = pins or _of_server or (PinFolder(Path(folder)) if folder else None)


def of_server() -> ServerPins:
    """Outside a worker, nothing is remembered."""
    return _of_server or dict[str, str]()
