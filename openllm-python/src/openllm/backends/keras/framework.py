"""Starts Keras on JAX or TensorFlow. It takes its framework once in a process, as they take their threads."""

import contextlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

from openllm.environment import variables_set
from openllm.machine.cpus import usable_cpus
from openllm_core.exceptions import UnsupportedError

Tensor: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


class Framework(Protocol):
    """What Keras has no common word for. The modules `on_jax` and `on_tensorflow` provide it."""

    def start(self, num_threads: int | None) -> None: ...

    def num_gpus(self) -> int: ...

    def compiled(self, function: Function) -> Function:
        """`function`, compiled by XLA once for each shape of its arguments."""

    def new_state(self, tensor: Tensor) -> Any: ...

    def compiled_update(self, function: Function) -> Function:
        """Likewise for `(state, ...) -> (state, result)`. The state is changed in place."""

    def chained(self, function: Function) -> Function:
        """A function that only calls compiled ones, with as little as can be between them."""

    def map_rows(self, function: Function, tensors: tuple[Tensor, ...]) -> Any:
        """Call `function` on each row of the tensors, as one batch."""


_QUIET_AND_FRUGAL = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",  # XLA does not use it, and it announces itself at any log level.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_lock = threading.Lock()
_started: dict[str, int | None] = {}
"""The framework that was started, with its number of threads: None if the program had imported it itself."""


def start_framework(name: str, num_threads: int | None) -> Framework:
    """`name` is Keras's: jax or tensorflow. Import Keras, and whatever imports it, only after this."""
    with _lock:
        if keras := sys.modules.get("keras"):
            _check_keras(keras, name)
        started_threads = _started.get(name, None if name in sys.modules else num_threads or usable_cpus())
        if num_threads not in (None, started_threads):
            message = f"{name} has already chosen its threads in this process: leave out threads, or use a new process."
            raise UnsupportedError(message, param="threads")
        with tempfile.TemporaryDirectory() as home, _environment(name, home):
            framework = cast(Framework, importlib.import_module(f"{__package__}.on_{name}"))
            if name not in _started:
                framework.start(started_threads)
                _started[name] = started_threads
            importlib.import_module("keras_hub")
        _check_keras(sys.modules["keras"], name)
        return framework


def _environment(name: str, spare_home: str) -> contextlib.AbstractContextManager[None]:
    defaults = dict(_QUIET_AND_FRUGAL)
    if not Path("~/.keras/keras.json").expanduser().exists():  # Importing Keras would write it.
        defaults["KERAS_HOME"] = spare_home
    return variables_set({key: os.environ.get(key, value) for key, value in defaults.items()} | {"KERAS_BACKEND": name})


def _check_keras(keras: Any, name: str) -> None:
    if (current := keras.config.backend()) != name:
        message = f"Keras already runs on {current} in this process, and cannot change to {name}: use a new process."
        raise UnsupportedError(message, param="backend")
    # Some of keras-hub's layers follow these and not the model's dtype.
    if {keras.config.floatx(), keras.config.dtype_policy().name} != {"float32"}:
        raise UnsupportedError("Keras's floatx and dtype policy must be float32: use --dtype instead.", param="dtype")
