"""The instructions of each kind of mixer. Each function returns what the mixer's last product reads."""

import math
from collections.abc import Mapping

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.matrix import round_up
from openllm.kernels.mixers import attention, convolution, recurrence
from openllm.kernels.mixers.indexer import choose_groups, remember_groups
from openllm.kernels.rows import multiply
from openllm.kernels.tiles import LANES
from openllm.models.description import (
    Activation,
    Attention,
    Convolution,
    DeltaNet,
    Indexer,
    Mamba,
    Recurrence,
    ShortConvolution,
)
from openllm.runners.fused.builder import MOST_ROWS, DecoderBuilder, Floats
from openllm.runners.fused.cache import LayerCache
from openllm.runners.step import BLOCK_SIZE


def attend(code: DecoderBuilder, mixer: Attention, x: Floats) -> Floats:
    cache, parts, size = next(code.layer_caches), code.project_parts(mixer.qkv, x), mixer.head_size
    if mixer.source is None:
        gain = np.ones(size, np.float32) if mixer.normalizes_values else None
        positions = code.positions(mixer.rope, mixer.key_norm)
        instruction = attention.remember(
            cache=cache, positions=positions, keys=parts[1], values=parts[-1], value_gain=gain
        )
        code.emit(instruction, writes_cache=True)
    code.pauses.append((len(code.instructions), [x, parts[0]]))
    masks = _choose_tokens(code, mixer, mixer.indexer, cache, x) if mixer.indexer else None
    attended, query_stride = code.buffer("attended", mixer.out.depth), size * (2 if mixer.has_query_gates else 1)
    instruction = attention.attention_operation(cache.format)(
        cache=cache,
        positions=code.positions(mixer.rope, mixer.query_norm),
        queries=parts[0],
        query_stride=query_stride,
        group_size=mixer.group_size,
        window=mixer.window or code.architecture.context_length,
        scale=mixer.scale,
        score_cap=mixer.score_cap,
        sinks=code.array(mixer.sinks) if mixer.sinks else np.full(mixer.num_heads, -np.inf, np.float32),
        masks=masks,
        mask_stride=0 if masks is None else masks.shape[1],
        out=attended,
        **code.reach(has_window=mixer.window is not None),
    )
    code.emit(instruction, attention.scratch_size(size, mixer.group_size))
    if mixer.has_query_gates:
        code.gate(attended, parts[0][:, size:], mixer.num_heads, size, query_stride, is_by_head=False)
    if mixer.head_gates:
        code.gate(attended, code.project(mixer.head_gates, x, "gates"), mixer.num_heads, size, 1, is_by_head=True)
    return attended


def _choose_tokens(
    code: DecoderBuilder, mixer: Attention, indexer: Indexer, cache: LayerCache, x: Floats
) -> NDArray[np.uint16]:
    (queries, keys), group_size = code.project_parts(indexer.projection, x, "indexed"), indexer.pooling.size
    size, length = indexer.query_norm.size, code.architecture.context_length
    index = cache.table, cache.offset + cache.num_heads * cache.page_bytes, size, group_size
    # A group is complete at its last token, and has the position of its first.
    positions = code.positions(mixer.rope and attrs.evolve(mixer.rope, shift=1 - group_size), indexer.key_norm)
    means = convolve(code, indexer.pooling, keys)
    code.emit(remember_groups(index=index, positions=positions, means=means), writes_cache=True)
    # Its height sets it apart from the buffers that have a row for each token, which are copied between steps.
    masks = code.buffer("masks", length // (2 * BLOCK_SIZE) + 1, MOST_ROWS + 1).view(np.uint16)
    instruction = choose_groups(
        index=index,
        positions=code.positions(mixer.rope, indexer.query_norm),
        queries=queries,
        num_heads=indexer.num_heads,
        num_chosen=indexer.budget // group_size,
        masks=masks,
        stride=masks.shape[1],
    )
    code.emit(instruction, indexer.num_heads * round_up(size, LANES) + length // group_size)
    return masks


def convolve(code: DecoderBuilder, filter: Convolution, x: Floats) -> Floats:
    num_channels, num_strips = filter.num_channels, -(-filter.num_channels // convolution.STRIP)
    if filter.module:
        weights = code.file.arrays[filter.module]
    else:
        weights = np.full((1 + filter.size, round_up(num_channels, LANES)), 1 / filter.size, np.float32)
        weights[0] = 0
    state_bytes, recent_bytes = convolution.piece_bytes(filter.size, filter.dilation)
    out = code.buffer("convolved", num_channels)
    instruction = convolution.convolve(
        x=x,
        weights=weights,
        num_channels=num_channels,
        size=filter.size,
        dilation=filter.dilation,
        is_activated=filter.is_activated,
        places=code.state.place(state_bytes, num_strips),
        recent_places=code.recent.place(recent_bytes, num_strips),
        out=out,
    )
    code.emit(instruction, writes_cache=True)
    return out


def short_convolution(code: DecoderBuilder, mixer: ShortConvolution, x: Floats) -> Floats:
    (before, after, values), size = code.project_parts(mixer.projection, x), mixer.out.depth
    code.emit(multiply(x=before, size=size, out=values))
    convolved = convolve(code, mixer.convolution, values)
    code.emit(multiply(x=after, size=size, out=convolved))
    return convolved


def delta_net(code: DecoderBuilder, mixer: DeltaNet, x: Floats) -> Floats:
    core = mixer.recurrence
    gates, channels = code.project_parts(core.projection, x)
    convolved, key_width = convolve(code, core.convolution, channels), core.num_key_heads * core.key_size
    gains = np.repeat(np.array([1 / core.key_size, core.key_size**-0.5], np.float32), core.key_size)
    own = {"is_delta": True, "unit_gains": gains, "skips": None, "least_step": 0.0, "most_step": math.inf}
    out = _recur(code, core, x, convolved, convolved[:, key_width:], convolved[:, 2 * key_width :], own)
    code.normalize(out, core.norm, out, groups=(core.num_heads, core.value_size))
    if not mixer.has_sigmoid_gate:
        return code.activate(Activation(), gates, out, core.out.depth)
    code.gate(out, gates, core.num_heads, core.value_size, core.value_size, is_by_head=False)
    return out


def mamba(code: DecoderBuilder, mixer: Mamba, x: Floats) -> Floats:
    core, size = mixer.recurrence, mixer.recurrence.out.depth
    gates, channels = code.project_parts(core.projection, x)
    convolved, (least, most) = convolve(code, core.convolution, channels), mixer.step_limits
    own = {
        "is_delta": False,
        "unit_gains": None,
        "skips": code.array(mixer.skips),
        "least_step": least,
        "most_step": most,
    }
    queries = convolved[:, size + core.num_key_heads * core.key_size :]
    gated = code.activate(
        Activation(), gates, _recur(code, core, x, queries, convolved[:, size:], convolved, own), size
    )
    return code.normalize(gated, core.norm, gated, groups=(core.num_key_heads, size // core.num_key_heads))


def _recur(
    code: DecoderBuilder,
    core: Recurrence,
    x: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    own: Mapping[str, object],
) -> Floats:
    by_head, out = code.project_parts(core.steps, x, "steps"), code.buffer("recurred", core.out.depth)
    state_bytes, recent_bytes = recurrence.piece_bytes(core.key_size, core.value_size)
    instruction = recurrence.recur(
        queries=queries,
        keys=keys,
        values=values,
        steps=by_head[0],
        shares=by_head[-1],
        num_heads=core.num_heads,
        group_size=core.num_heads // core.num_key_heads,
        key_size=core.key_size,
        value_size=core.value_size,
        log_rates=code.array(core.log_rates),
        step_biases=code.array(core.step_biases),
        places=code.state.place(state_bytes, core.num_heads * -(-core.value_size // LANES)),
        recent_places=code.recent.place(recent_bytes, core.num_heads),
        out=out,
        **own,
    )
    code.emit(instruction, recurrence.scratch_size(core.key_size, core.value_size), writes_cache=True)
    return out
