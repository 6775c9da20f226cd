"""The memory that a transformers model's weights take, and whose memory it is."""

import itertools
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer, AutoQuantizationConfig

_ON_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4", "metal")
_BITSANDBYTES_BYTES = {"int8": 1.0, "int4": 0.5 + 4 / 64}
"""For each weight, with its share of the scales."""


def stored_quantization(config: PreTrainedConfig, *, may_use_hub_kernels: bool) -> Any:
    """How a checkpoint that transformers itself unpacks is to be loaded, or None. Raises if it cannot be."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not stored:
        return None
    if stored.get("quant_method") in _ON_HUB_KERNELS and not may_use_hub_kernels:
        stored = stored | {"dequantize": True}
    quantizer = AutoHfQuantizer.from_config(AutoQuantizationConfig.from_dict(dict(stored)), pre_quantized=True)
    quantizer.validate_environment(device_map=None, weights_only=True)  # It widens what the hardware cannot compute.
    return quantizer.quantization_config


def stays_quantized(quantization: Any) -> bool:
    if quantization is None or getattr(quantization, "dequantize", False):
        return False
    # compressed-tensors unpacks every weight at the first pass.
    return quantization.quant_method != "compressed-tensors" or getattr(quantization, "use_optimized_inference", False)


def held_bytes(skeleton: PreTrainedModel, dtype: torch.dtype, quantize: str | None, *, on_gpu: bool) -> float:
    """`quantize` shrinks only linear layers: not embeddings, and not a mixture's experts, which are stacked tensors."""
    num_weights, head = skeleton.num_parameters(), skeleton.get_output_embeddings()
    if quantize is None:
        return num_weights * dtype.itemsize
    if on_gpu:
        num_quantized = _num_linear_weights(skeleton, but=head)
        return num_quantized * _BITSANDBYTES_BYTES[quantize] + (num_weights - num_quantized) * dtype.itemsize

    from openllm.kernels.quantize import BITS, HEAD_BITS, bytes_per_weight

    def packed(count: int, bits: int) -> float:
        return count * bytes_per_weight(bits, skeleton.get_input_embeddings().get_parameter("weight").shape[1])

    # Only the layers that text passes through are quantised, so not those of a vision tower.
    has_tower = skeleton.config.get_text_config() is not skeleton.config and not skeleton.config.is_encoder_decoder
    num_quantized = _num_linear_weights(skeleton.get_decoder() if has_tower else skeleton, but=head)
    num_head = 0 if head is None else _num_linear_weights(head)
    is_tied = head is not None and head.weight is skeleton.get_input_embeddings().weight
    num_floats = num_weights - num_quantized - (0 if is_tied else num_head)
    held = packed(num_quantized, BITS[quantize]) + packed(num_head, HEAD_BITS) + 4 * num_floats
    # In their stored type the weights are read from the files as they are quantised. In another, all are held first.
    return held if dtype == skeleton.config.dtype else max(held, num_weights * dtype.itemsize)


def _num_linear_weights(model: torch.nn.Module, but: torch.nn.Module | None = None) -> int:
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D))
    return sum(module.weight.numel() for module in linears if module is not but)


def unmap(model: torch.nn.Module) -> None:
    """Copy the tensors that still lie in a file's pages, one at a time, so that the file may be overwritten."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        # Memory that torch has not allocated itself cannot be resized.
        if tensor.is_cpu and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
