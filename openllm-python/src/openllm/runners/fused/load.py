"""From a checkpoint's folder or a GGUF file to a fused runner, or to the reason why there can be none."""

import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import attrs

from openllm.kernels.quantize import BITS
from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import available_memory, check_room_for_weights
from openllm.models.description import HEAD, Architecture
from openllm.models.gguf.mmproj import open_mmproj
from openllm.models.gguf.reading import open_gguf
from openllm.models.reading import notes_in, read_architecture
from openllm.models.vision.description import Vision
from openllm.models.vision.families import folder_vision
from openllm.runners.fused.cache import plan_cache
from openllm.runners.fused.packing import ROUNDINGS, DecoderPacker
from openllm.runners.fused.runner import FusedRunner
from openllm.runners.fused.sizes import WeightBytes, encoder_weight_bytes, folder_weight_bytes, gguf_weight_bytes
from openllm.runners.fused.tower import Tower, load_tower
from openllm.store.folders import is_gguf
from openllm.weights.adapters import Adapter
from openllm.weights.checkpoint import Checkpoint
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import Entry, PackedFile
from openllm.weights.quantized_config import AT_LOAD, check_quantize, read_quantization, read_small_floats
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import OpenLLMException, UnsupportedError

logger = logging.getLogger("openllm")


def load_fused(
    files: ModelFiles,
    config: EngineConfig,
    adapters: Mapping[str, Adapter],
    *,
    trust_remote_code: bool = False,
    with_tower: bool = True,
) -> FusedRunner:
    if is_gguf(files.path):
        return _load_gguf(files, config, adapters, with_tower=with_tower)
    architecture = read_fusable(files.path, config, trust_remote_code=trust_remote_code)
    loras = [_fitted(adapter, architecture) for adapter in adapters.values()]
    file, sizes = _packed(files, architecture, config)
    tower = _tower(files, config, sizes) if with_tower else None
    return _runner(architecture, file, loras, config, tower, adapters)


def load_headless(
    files: ModelFiles, architecture: Architecture, config: EngineConfig, *, may_chat: bool
) -> FusedRunner:
    """If the checkpoint `may_chat` too, both uses map the same packed file."""
    _check_types(files.path, config)
    stored = FolderCheckpoint(files.path, architecture.naming)
    has_head = may_chat and (architecture.is_tied or f"{HEAD}.weight" in stored.shapes)
    file, _ = _packed(files, attrs.evolve(architecture, has_head=has_head), config)
    return _runner(architecture, file, [], config)


def _packed(files: ModelFiles, architecture: Architecture, config: EngineConfig) -> tuple[PackedFile, WeightBytes]:
    quantization = read_quantization(files.path)
    bits, rounding = BITS.get(config.quantize or ""), ROUNDINGS[config.dtype]
    sizes = folder_weight_bytes(files.path, architecture, config, FolderCheckpoint(files.path).num_bytes)
    _check_room(sizes, "a smaller model" if bits == 4 or quantization else "--quantize int4 or a smaller model")

    def pack() -> Iterator[Entry]:
        checkpoint = FolderCheckpoint(files.path, architecture.naming, may_change=files.may_change)
        if checkpoint.num_bytes > 2**30:
            logger.info("Packing the weights for the CPU. This is done once.")
        return DecoderPacker(checkpoint, architecture, rounding, bits).entries()

    kind = quantization.format if quantization else config.quantize if bits else "whole"
    name = f"{'fused' if architecture.has_head else 'headless'}-{rounding or 'stored'}-{kind}"
    return PackedFile(files.cache_dir, name, pack, files.reading), sizes


def _tower(files: ModelFiles, config: EngineConfig, decoder: WeightBytes) -> Tower | None:
    """A tower that is unknown, missing or too large does not keep the model from reading text."""
    try:
        vision, open_checkpoint = _find_vision(files)
        if vision is None:
            return None
        num_bytes = decoder.active + encoder_weight_bytes(vision.encoder, config, 2).active
        check_room_for_weights(num_bytes, "a smaller model")
        return load_tower(vision, files, config, open_checkpoint)
    except OpenLLMException as error:
        logger.warning("The fused runner reads only this model's text, and not images: %s.", str(error).rstrip("."))
        return None


def _find_vision(files: ModelFiles) -> tuple[Vision | None, Callable[[], Checkpoint] | None]:
    """With the means to open the tower's weights, unless they are in the model's own folder."""
    if not is_gguf(files.path):
        return folder_vision(files.path), None
    tower = open_mmproj(files.path, files.projector)
    return (tower.vision, tower.open_checkpoint) if tower else (None, None)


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


def _load_gguf(
    files: ModelFiles, config: EngineConfig, adapters: Mapping[str, Adapter], *, with_tower: bool
) -> FusedRunner:
    if config.quantize or config.dtype != "auto":
        raise UnsupportedError("its weights have their type already", param="quantize" if config.quantize else "dtype")
    checkpoint, architecture, warnings = open_gguf(files.path)
    for warning in warnings:
        logger.warning("In %s, %s.", files.path.name, warning)
    loras = [_fitted(adapter, architecture) for adapter in adapters.values()]
    _check_room(sizes := gguf_weight_bytes(checkpoint, architecture), "a smaller GGUF file")

    def pack() -> Iterator[Entry]:
        if checkpoint.num_bytes > 2**30:
            logger.info("Packing the weights for the CPU. This is done once.")
        return DecoderPacker(checkpoint, architecture, None, None).entries()

    file = PackedFile(files.cache_dir, "fused-stored-gguf", pack, files.reading)
    return _runner(architecture, file, loras, config, _tower(files, config, sizes) if with_tower else None, adapters)


def _runner(
    architecture: Architecture,
    file: PackedFile,
    loras: list[Adapter],
    config: EngineConfig,
    tower: Tower | None = None,
    adapters: Mapping[str, Adapter] | None = None,
) -> FusedRunner:
    """The `loras` are what the decoder takes of the `adapters`."""
    cache = plan_cache(architecture, file, loras, config)
    changing = {name for name, each in (adapters or {}).items() if tower and _changes_tower(each, tower.vision)}
    return FusedRunner(architecture, file, loras, cache, config.threads or usable_cpus(), tower, changing)


def _changes_tower(adapter: Adapter, vision: Vision) -> bool:
    """One that was trained on text alone may name the tower's modules too, but adds zeros to them."""
    return any(vision.encoder.naming.rename(module) and pair.b.any() for module, pair in (adapter.lora or {}).items())


def _fitted(adapter: Adapter, architecture: Architecture) -> Adapter:
    """The adapter under the description's names, without what it adds to modules that no text passes through."""
    if adapter.lora is None:
        raise UnsupportedError(f"adapter {adapter.name!r} is not a plain LoRA")
    renamed = ((architecture.naming.rename(module), pair) for module, pair in adapter.lora.items())
    lora = {module: pair for module, pair in renamed if module and module not in architecture.unused}
    if not lora and architecture.naming.is_multimodal:  # It may be for the tower, which transformers can adapt.
        raise UnsupportedError(f"adapter {adapter.name!r} changes no layer of the text model")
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
