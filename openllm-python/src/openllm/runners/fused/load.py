"""From a checkpoint's folder or a GGUF file to a fused runner, or to the reason why there can be none."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs

from openllm.kernels.quantize import BITS
from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import available_memory, check_room_for_weights
from openllm.models.description import HEAD, Architecture
from openllm.models.gguf.reading import open_gguf
from openllm.models.reading import notes_in, read_architecture
from openllm.runners.fused.cache import plan_cache
from openllm.runners.fused.packing import ROUNDINGS, Packer
from openllm.runners.fused.runner import FusedRunner
from openllm.runners.fused.sizes import WeightBytes, folder_weight_bytes, gguf_weight_bytes
from openllm.store.folders import is_gguf
from openllm.weights.adapters import Adapter
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import Entry, PackedFile
from openllm.weights.quantized_config import AT_LOAD, check_quantize, read_quantization, read_small_floats
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")


def load_fused(
    files: ModelFiles, config: EngineConfig, adapters: Mapping[str, Adapter], *, trust_remote_code: bool = False
) -> FusedRunner:
    if is_gguf(files.path):
        return _load_gguf(files, config, adapters)
    architecture = read_fusable(files.path, config, trust_remote_code=trust_remote_code)
    loras = [_fitted(adapter, architecture) for adapter in adapters.values()]
    return _runner(architecture, _packed(files, architecture, config), loras, config)


def load_headless(
    files: ModelFiles, architecture: Architecture, config: EngineConfig, *, may_chat: bool
) -> FusedRunner:
    """If the checkpoint `may_chat` too, both uses map the same packed file."""
    _check_types(files.path, config)
    stored = FolderCheckpoint(files.path, architecture.naming)
    has_head = may_chat and (architecture.is_tied or f"{HEAD}.weight" in stored.shapes)
    return _runner(architecture, _packed(files, attrs.evolve(architecture, has_head=has_head), config), [], config)


def _packed(files: ModelFiles, architecture: Architecture, config: EngineConfig) -> PackedFile:
    quantization = read_quantization(files.path)
    bits, rounding = BITS.get(config.quantize or ""), ROUNDINGS[config.dtype]
    sizes = folder_weight_bytes(files.path, architecture, config, FolderCheckpoint(files.path).num_bytes)
    _check_room(sizes, "a smaller model" if bits == 4 or quantization else "--quantize int4 or a smaller model")

    def pack() -> Iterator[Entry]:
        checkpoint = FolderCheckpoint(files.path, architecture.naming, may_change=files.may_change)
        if checkpoint.num_bytes > 2**30:
            logger.info("Packing the weights for the CPU. This is done once.")
        return Packer(checkpoint, architecture, rounding, bits).entries()

    kind = quantization.format if quantization else config.quantize if bits else "whole"
    name = f"{'fused' if architecture.has_head else 'headless'}-{rounding or 'stored'}-{kind}"
    return PackedFile(files.cache_dir, name, pack, files.reading)


def read_fusable(folder: Path, config: EngineConfig, *, trust_remote_code: bool) -> Architecture:
    """From the configs alone. An `UnsupportedError` says why the model is not for this runner."""
    _check_types(folder, config)
    stored = FolderCheckpoint(folder).config
    architecture = read_architecture(stored, folder / "config.json")
    if trust_remote_code and stored.get("auto_map") and (notes := notes_in(stored)):
        raise UnsupportedError(f"with --trust-remote-code, the checkpoint's own code may read its field {notes[0]}")
    return architecture


def _check_types(folder: Path, config: EngineConfig) -> None:
    if not (read_small_floats(folder) and config.quantize in AT_LOAD):
        check_quantize(folder, config.quantize)
    if config.dtype not in ROUNDINGS:
        raise UnsupportedError(f"it has no dtype {config.dtype}", param="dtype")


def _load_gguf(files: ModelFiles, config: EngineConfig, adapters: Mapping[str, Adapter]) -> FusedRunner:
    if config.quantize or config.dtype != "auto":
        raise UnsupportedError("its weights have their type already", param="quantize" if config.quantize else "dtype")
    checkpoint, architecture, warnings = open_gguf(files.path)
    for warning in warnings:
        logger.warning("In %s, %s.", files.path.name, warning)
    loras = [_fitted(adapter, architecture) for adapter in adapters.values()]
    _check_room(gguf_weight_bytes(checkpoint, architecture), "a smaller GGUF file")

    def pack() -> Iterator[Entry]:
        if checkpoint.num_bytes > 2**30:
            logger.info("Packing the weights for the CPU. This is done once.")
        return Packer(checkpoint, architecture, None, None).entries()

    return _runner(architecture, PackedFile(files.cache_dir, "fused-stored-gguf", pack, files.reading), loras, config)


def _runner(architecture: Architecture, file: PackedFile, loras: list[Adapter], config: EngineConfig) -> FusedRunner:
    cache = plan_cache(architecture, file, loras, config)
    return FusedRunner(architecture, file, loras, cache, config.threads or usable_cpus())


def _fitted(adapter: Adapter, architecture: Architecture) -> Adapter:
    """The adapter under the description's names, without what it adds to modules that no text passes through."""
    if adapter.lora is None:
        raise UnsupportedError(f"adapter {adapter.name!r} is not a plain LoRA")
    renamed = ((architecture.naming.rename(module), pair) for module, pair in adapter.lora.items())
    lora = {module: pair for module, pair in renamed if module and module not in architecture.unused}
    if not lora:
        raise adapter.misfit("it changes no layer of the text model")
    if "lm_head" in lora:
        raise UnsupportedError(f"adapter {adapter.name!r} changes the output head")
    if any(".experts." in module for module in lora):
        raise UnsupportedError(f"adapter {adapter.name!r} changes the experts")
    adapter = attrs.evolve(adapter, lora=lora)
    adapter.check_fit(architecture.linear_shapes())
    return adapter


def _check_room(sizes: WeightBytes, cure: str) -> None:
    """Mapped weights that do not fit would load, and then be read from disk for every token."""
    check_room_for_weights(sizes.active, cure)
    if sizes.matrices > (free := available_memory()):
        message = "The weights take %.1f GiB and %.1f GiB is free, so experts are read from disk, slowly. Use %s."
        logger.warning(message, sizes.matrices / 2**30, free / 2**30, cure)
