"""The `Framework` of the tf backend."""

from typing import Any

import tensorflow as tf

from openllm.backends.keras.framework import Function, Tensor


def start(num_threads: int | None) -> None:
    if num_threads is not None:
        tf.config.threading.set_intra_op_parallelism_threads(num_threads)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    tf.config.list_logical_devices()  # Starts the runtime, while it is told to be quiet.


def num_gpus() -> int:
    return len(tf.config.list_logical_devices("GPU"))


def compiled(function: Function) -> Function:
    return _traced(function, jit_compile=True)


def chained(function: Function) -> Function:
    """As one graph, since a call from Python takes about as long as a small model's layer."""
    return _traced(function, jit_compile=False)


def _traced(function: Function, *, jit_compile: bool) -> Function:
    # Called itself, a tf.function takes a trace for each shape to be a mistake, and warns.
    tracer = tf.function(function, jit_compile=jit_compile, autograph=False)
    traces: dict[tuple[Any, ...], Function] = {}

    def call(*arguments: Any) -> Any:
        shapes = tuple(tuple(tensor.shape) for tensor in tf.nest.flatten(arguments))
        if shapes not in traces:
            traces[shapes] = tracer.get_concrete_function(*arguments)
        return traces[shapes](*arguments)

    return call


def new_state(tensor: Tensor) -> Any:
    return tf.Variable(tensor, trainable=False)


def compiled_update(function: Function) -> Function:
    def update(state: Any, *arguments: Any) -> Any:
        updated, result = function(state.read_value(), *arguments)
        state.assign(updated)
        return result

    call = compiled(update)
    return lambda state, *arguments: (state, call(state, *arguments))


def map_rows(function: Function, tensors: tuple[Tensor, ...]) -> Any:
    # The cache's update has no batched form, so that one operation becomes a loop.
    return tf.vectorized_map(lambda row: function(*row), tensors, warn=False)
