"""Tiny checkpoints in the GPTQ and AWQ formats, by plain rounding. tests/full/quantized has a real tool's."""

import json
import re
import shutil
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

_LAYERS = r"\.(layers|h)\.\d+\."


def quantize_checkpoint(source, folder, method, *, only=_LAYERS, own=None, scales_dtype=np.float16, **settings):
    """Return a quantised copy of the float32 checkpoint `source`, and a float32 twin with the very same weights.

    `only` is a pattern of the modules to quantise, and `own` maps patterns to settings that replace the config's.
    """
    settings = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False, **settings}
    config = json.loads((source / "config.json").read_text())
    is_transposed = config["model_type"] == "gpt2"
    tensors = load_file(source / "model.safetensors")
    twin_tensors = dict(tensors)
    for name, weight in twin_tensors.items():
        if weight.ndim != 2 or not re.search(only, name) or name.endswith(".gate.weight"):
            continue
        changes = next((changes for pattern, changes in (own or {}).items() if re.search(pattern, name)), {})
        stored, rounded = _quantize(weight.T if is_transposed else weight, method, scales_dtype, **settings | changes)
        twin_tensors[name] = np.ascontiguousarray(rounded.T if is_transposed else rounded)
        del tensors[name]
        tensors |= {name.removesuffix("weight") + kind: np.ascontiguousarray(array) for kind, array in stored.items()}
    path, twin = (shutil.copytree(source, folder / name) for name in (method, f"{method}-twin"))
    save_file(tensors, path / "model.safetensors")
    save_file(twin_tensors, twin / "model.safetensors")
    config["quantization_config"] = {"quant_method": method, **settings}
    (path / "config.json").write_text(json.dumps(config))
    return path, twin


def rewrite(path, change):
    """Let `change` alter the dict of a checkpoint's tensors."""
    tensors = load_file(path / "model.safetensors")
    change(tensors)
    save_file(tensors, path / "model.safetensors")


def _quantize(weight, method, scales_dtype, *, bits, group_size, sym, desc_act, checkpoint_format="gptq"):
    """`desc_act` seeds the order, so modules of one depth share it, as those that read one input really do."""
    depth, top = weight.shape[1], 2**bits - 1
    groups = np.arange(depth) // (depth if group_size == -1 else group_size)
    if desc_act:
        groups = np.random.default_rng(int(desc_act)).permutation(groups)
    peaks = np.stack([np.abs(weight[:, groups == group]).max(1) for group in range(groups.max() + 1)], 1)
    # Scales and zero points that vary widely, so that one taken from the wrong place shows.
    random = np.random.default_rng(zlib.crc32(weight.tobytes()))
    scales = (2 * peaks / top * random.uniform(0.7, 1.4, peaks.shape)).astype(scales_dtype)
    zeros = np.full(peaks.shape, 2 ** (bits - 1))
    if not sym:
        zeros = random.choice([0, top, *range(top // 3, 2 * top // 3)], peaks.shape)
    steps = scales.astype(np.float32)[:, groups]
    codes = np.clip(np.rint(weight / steps) + zeros[:, groups], 0, top).astype(np.int64)
    rounded = (steps * (codes - zeros[:, groups])).astype(np.float32)
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {"qweight": _pack(codes.T, order), "qzeros": _pack(zeros.T, order), "scales": scales.T}, rounded
    order = range(32 // bits)
    qzeros = _pack(zeros.T - (checkpoint_format == "gptq"), order)
    stored = {"qweight": _pack(codes, order).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.astype(np.int32)}
    return stored, rounded


def _pack(numbers, order):
    """Words along the last axis. `order` names the number that goes to each place, from the lowest bits up."""
    numbers = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % len(order))])
    words = sum(numbers[:, index :: len(order)] << (place * 32 // len(order)) for place, index in enumerate(order))
    return words.astype(np.int32)
