"""From a checkpoint's folder to a fused runner, or to the reason why there can be none."""

import logging
from collections.abc import Iterator, Mapping

from openllm.kernels.quantize import BITS, HEAD_BITS
from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import check_room_for_weights
from openllm.models.description import Architecture
from openllm.models.reading import notes_in, read_architecture
from openllm.runners.fused.cache_formats import cache_formats
from openllm.runners.fused.model import FusedModel
from openllm.runners.fused.packing import Packer
from openllm.runners.fused.runner import FusedRunner
from openllm.weights.adapters import Adapter
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import Entry, PackedFile
from openllm.weights.quantized_config import check_quantize
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")

# float32 changes no weight: the kernels widen 16 bits exactly.
_ROUNDINGS = {"auto": None, "float32": None, "float16": "float16", "bfloat16": "bfloat16"}


def load_fused(
    files: ModelFiles, config: EngineConfig, adapters: Mapping[str, Adapter], *, trust_remote_code: bool = False
) -> FusedRunner:
    checkpoint = FolderCheckpoint(files.path, may_change=files.may_change)
    quantization = check_quantize(files.path, config.quantize)
    if config.dtype not in _ROUNDINGS:
        raise UnsupportedError(f"it has no dtype {config.dtype}", param="dtype")
    stored = checkpoint.config
    architecture = read_architecture(stored, files.path / "config.json")
    if trust_remote_code and stored.get("auto_map") and (notes := notes_in(stored)):
        raise UnsupportedError(f"with --trust-remote-code, the checkpoint's own code may read its field {notes[0]}")
    context_length = _context_length(architecture, config.max_model_len)
    for adapter in adapters.values():
        _check_adapter(adapter, architecture)
    bits, rounding = BITS.get(config.quantize or ""), _ROUNDINGS[config.dtype]
    _check_memory(architecture, quantization.bits if quantization else bits)

    def pack() -> Iterator[Entry]:
        if checkpoint.num_bytes > 2**30:
            logger.info("Packing the weights for the CPU. This is done once.")
        return Packer(checkpoint, architecture, rounding, bits).entries()

    kind = quantization.format if quantization else config.quantize or "whole"
    file = PackedFile(files.cache_dir, f"fused-{rounding or 'stored'}-{kind}", pack, files.reading)
    formats = cache_formats(architecture, file, adapters.values(), config)
    model = FusedModel(architecture, file, adapters.values(), formats)
    return FusedRunner(model, context_length, config.threads or usable_cpus())


def _context_length(architecture: Architecture, asked: int | None) -> int:
    reach = architecture.rope.reach
    if reach is None or reach >= architecture.context_length:
        return architecture.context_length
    if asked is None:
        logger.info("The context is %d tokens. A higher max_model_len gives more, on a slower runner.", reach)
    elif asked > reach:
        raise UnsupportedError(f"the model's RoPE changes past {reach} tokens", param="max_model_len")
    return reach


def _check_adapter(adapter: Adapter, architecture: Architecture) -> None:
    if adapter.lora is None:
        raise UnsupportedError(f"adapter {adapter.name!r} is not a plain LoRA")
    if "lm_head" in adapter.lora:
        raise UnsupportedError(f"adapter {adapter.name!r} changes the output head")
    adapter.check_fit(architecture.linear_shapes())


def _check_memory(architecture: Architecture, bits: int | None) -> None:
    """Mapped weights that do not fit would load, and then be read from disk for every token."""
    num_weights = sum(rows * depth for rows, depth in architecture.linear_shapes().values())
    cure = "a smaller model" if bits == 4 else "--quantize int4 or a smaller model"
    head_bits = architecture.vocab_size * architecture.hidden_size * (HEAD_BITS if bits else 16)
    check_room_for_weights((num_weights * (bits or 16) + head_bits) / 8, cure)
