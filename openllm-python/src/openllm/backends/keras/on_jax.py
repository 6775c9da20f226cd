"""The `Framework` of the flax backend."""

from typing import Any

import jax

from openllm.backends.keras.framework import Function, Tensor
from openllm.environment import variables_set


def start(num_threads: int | None) -> None:
    # JAX has no setting for this. XLA reads the variable when it makes its pool of threads.
    with variables_set({} if num_threads is None else {"PJRT_NPROC": str(num_threads)}):
        jax.devices("cpu")


def num_gpus() -> int:
    return sum(device.platform == "gpu" for device in jax.local_devices())


def compiled(function: Function) -> Function:
    jitted: Function = jax.jit(_in_full_precision(function))
    return jitted


def new_state(tensor: Tensor) -> Any:
    return tensor


def compiled_update(function: Function) -> Function:
    jitted: Function = jax.jit(_in_full_precision(function), donate_argnums=0)
    return jitted


def chained(function: Function) -> Function:
    return function  # JAX queues each call while the last one runs.


def map_rows(function: Function, tensors: tuple[Tensor, ...]) -> Any:
    return jax.vmap(function)(*tensors)


def _in_full_precision(function: Function) -> Function:
    """On a GPU, products of float32 would otherwise be rounded to TensorFloat-32."""

    def call(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return call
