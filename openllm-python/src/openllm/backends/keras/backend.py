"""Builds our engine around keras-hub."""

import atexit
import logging
from typing import TYPE_CHECKING, Any, ClassVar

from openllm.backends.gpu_support import choose_gpus
from openllm.backends.keras.architectures import read_config
from openllm.backends.keras.framework import start_framework
from openllm.backends.own_engine import OwnEngineBackend
from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.budget import fit_context, num_resident_blocks
from openllm.engine.cache.cache import Cache
from openllm.engine.constraints.grammar import GrammarCompiler
from openllm.engine.engine import Engine
from openllm.engine.speculation.speculator import Speculator
from openllm.machine.gpus import is_named
from openllm.machine.memory import check_room_for_weights
from openllm.models.config_values import asked_length
from openllm.runners.step import BLOCK_SIZE
from openllm.weights.tensor_files import TensorFiles
from openllm_core.backend import ModelSpec
from openllm_core.exceptions import UnsupportedError

if TYPE_CHECKING:
    from openllm.backends.keras.runner import KerasRunner

logger = logging.getLogger("openllm")


class KerasBackend(OwnEngineBackend):
    framework: ClassVar[str]

    def __init__(self, spec: ModelSpec) -> None:
        config = spec.engine
        runner = load_runner(self.framework, spec)
        full_length = asked_length(config.max_model_len, runner.context_length)
        pool = BlockPool(num_resident_blocks(config, runner.block_bytes, full_length))
        runner.allocate(pool.num_blocks)
        message = "The model runs on keras-hub and %s, on %s. The KV cache holds %d tokens."
        logger.info(message, self.framework, runner.device, pool.num_blocks * BLOCK_SIZE)
        self._model = runner.backbone
        super().__init__(
            Engine(
                runner, Cache(pool), config.max_num_seqs, Speculator(prompt_lookup=config.prompt_lookup is not False)
            ),
            config,
            vocab_size=runner.vocab_size,
            context_length=fit_context(full_length, pool.num_blocks * BLOCK_SIZE),
            salts={None: b""},
            grammars=GrammarCompiler.from_json(spec.tokenizer_json, runner.vocab_size),
        )
        # Exit hooks run last to first, and JAX's own would take its devices from under a running step.
        atexit.register(self._close_thread)

    @property
    def model(self) -> Any:
        """The keras-hub `Backbone`."""
        return self._model

    def close(self) -> None:
        super().close()
        self._model = None


class FlaxBackend(KerasBackend):
    framework = "jax"


class TfBackend(KerasBackend):
    framework = "tensorflow"


def load_runner(framework_name: str, spec: ModelSpec) -> "KerasRunner":
    folder, engine = spec.files.path, spec.engine
    config = read_config(folder, engine.dtype)
    if not any(folder.glob("model*.safetensors")):
        message = f"keras-hub reads only safetensors, and {folder} has none: use --backend pt."
        raise UnsupportedError(message, param="backend")
    framework = start_framework(framework_name, engine.threads)
    from openllm.backends.keras.runner import KerasRunner  # Only now may Keras be imported.

    dtype = "float32" if engine.dtype == "auto" else engine.dtype
    device = _choose_device(framework_name, engine.device)
    if device.startswith("cpu"):
        if (framework_name, dtype) == ("jax", "float16"):
            raise UnsupportedError("JAX has no float16 attention on a CPU: use --dtype bfloat16.", param="dtype")
        num_bytes = TensorFiles(folder).num_weights() * (4 if dtype == "float32" else 2)
        check_room_for_weights(num_bytes, "a smaller model, or --backend pt with --quantize")
    return KerasRunner(framework, folder, config, dtype=dtype, device=device)


def _choose_device(framework_name: str, device: tuple[str, ...]) -> str:
    """The CPU or one GPU, as `keras.device` names it."""
    gpus = choose_gpus("flax" if framework_name == "jax" else "tf", device)
    if is_named(device) and len(gpus) > 1:
        raise UnsupportedError("The flax and tf backends use one GPU: name one, or use --backend pt.", param="device")
    return f"gpu:{gpus[0]}" if gpus else "cpu:0"
