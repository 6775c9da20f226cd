"""Embeddings of the last few tokens, which are looked up by hashes and offered to each residual stream."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from openllm.kernels.streams import offer_to_streams
from openllm.models.description import NgramEmbedding
from openllm.runners.fused.builder import DecoderBuilder, Floats
from openllm.runners.fused.mixers import convolve
from openllm.runners.step import Chunk


def add_ngrams(code: DecoderBuilder, body: NgramEmbedding, queries: Floats, streams: Floats) -> None:
    groups = num_streams, size = code.architecture.num_streams, code.architecture.hidden_size
    keys, values = code.project_parts(body.projection, _rows(code, body))
    code.normalize(keys, body.key_norm, keys, groups=groups)
    offered = code.buffer("offered", num_streams * size)
    code.emit(
        offer_to_streams(queries=queries, keys=keys, values=values, num_streams=num_streams, size=size, out=offered)
    )
    code.add(offered, 1.0, streams, num_streams * size)
    code.normalize(offered, body.convolution_norm, offered, groups=groups)
    code.add(convolve(code, body.convolution, offered), 1.0, streams, num_streams * size)


def look_up_ngrams(code: DecoderBuilder, body: NgramEmbedding, chunks: Iterable[Chunk]) -> None:
    multipliers, sizes, offsets = (
        code.file.arrays[each.tensor] for each in (body.multipliers, body.sizes, body.offsets)
    )
    length = len(multipliers)
    padding = [body.end_id] * length
    texts = [[*padding, *each.previous_ids, *each.token_ids][1 - length - len(each.token_ids) :] for each in chunks]
    ngrams = np.concatenate([sliding_window_view(np.array(text, np.int64), length)[:, ::-1] for text in texts])
    earlier = ngrams[:, 1:]
    earlier[np.logical_or.accumulate(earlier == body.end_id, axis=1)] = body.end_id  # No n-gram spans two texts.
    hashes = np.bitwise_xor.accumulate(ngrams * multipliers, axis=1)[:, 1:]
    found = code.table(body.table).rows((hashes.repeat(len(sizes) // (length - 1), axis=1) % sizes + offsets).ravel())
    _rows(code, body)[: len(ngrams), : body.projection.depth] = found.reshape(len(ngrams), -1)


def _rows(code: DecoderBuilder, body: NgramEmbedding) -> Floats:
    return code.buffer(body.table, body.projection.depth)
