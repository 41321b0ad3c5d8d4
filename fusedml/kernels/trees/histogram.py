"""Each node's sums of gradients and hessians by feature and bin, int64 [nodes, features, bins, 2], on the tensor cores.

Triton has no atomics in shared memory, and global ones for every row would be several times slower. So a bin is split
into 8 high and 32 low values, and a row's pair into eight signed bytes. Then one exact int8 product,

    [8 bytes x 8 highs, rows] @ [rows, 32 lows],

adds up a tile of rows: its left side holds each row's bytes under its high value, and its right side is one-hot. Making
those two takes longer than multiplying them, so it is done on int32 words that hold a byte for each of four rows.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, launcher
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of
from fusedml.kernels.trees.spans import chunks, find_chunk

_EACH_BYTE = tl.constexpr(0x01010101)
_TOP_BITS = tl.constexpr(0x80808080 - 2**32)


@triton.jit
def _packed(four):
    """The low bytes along a last axis of four, as one word."""
    return tl.sum((four & 255) << 8 * tl.arange(0, 4), axis=-1)


@triton.jit
def _unpacked(words):
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def _matches(words, value):
    """The top bit of each byte that equals `value`. Both are under 128."""
    return (_TOP_BITS - (words ^ value * _EACH_BYTE)) & _TOP_BITS


@triton.jit
def _digits(pairs_ptr, rows, inside):
    """[64, words]: the gradients' and the hessians' four digits in base 256, from -128 to 127, each eight times."""
    slot = tl.arange(0, 8)[:, None, None]
    values = tl.load(pairs_ptr + 2 * rows[None, :, :] + slot // 4, mask=inside[None, :, :], other=0)
    words = _packed(((values + 0x808080) ^ 0x808080) >> slot % 4 * 8)
    return tl.reshape(tl.broadcast_to(words[:, None, :], (8, 8, words.shape[1])), (64, words.shape[1]))


@triton.jit
def _add_to_histogram(histogram_ptr, digit_sums, bin_count):
    place = tl.arange(0, 4)[None, :, None].to(tl.int64) * 8
    # A match is a byte's top bit, which the product takes for -128.
    sums = tl.sum(tl.reshape(-digit_sums >> 7, (2, 4, 256)).to(tl.int64) << place, axis=1)
    bin = tl.arange(0, 256)[None, :]
    tl.atomic_add(histogram_ptr + 2 * bin + tl.arange(0, 2)[:, None], sums, mask=(sums != 0) & (bin < bin_count),
                  sem="relaxed")


@triton.jit(do_not_specialize=["nodes", "features", "bin_count"])
def _histogram_kernel(bins_ptr, pairs_ptr, order_ptr, spans_ptr, built_ptr, histogram_ptr, nodes, features, bin_count,
                      CHUNK: tl.constexpr, BLOCK_ROWS: tl.constexpr, FEATURES_AT_ONCE: tl.constexpr):
    # Neighbouring programs take other features of the same rows, which then come from L2.
    groups = tl.cdiv(features, FEATURES_AT_ONCE)
    node, _, end, first = find_chunk(spans_ptr, tl.program_id(0) // groups, nodes, CHUNK)
    if built_ptr is not None:
        end = tl.where(tl.load(built_ptr + node) != 0, end, first)
    if first >= end:
        return
    first_feature = tl.program_id(0) % groups * FEATURES_AT_ONCE
    high, low = tl.arange(0, 64)[:, None] % 8, tl.arange(0, 32)[:, None]
    sums = (tl.zeros((64, 32), tl.int32),) * FEATURES_AT_ONCE

    for offset in range(0, tl.minimum(end - first, CHUNK), BLOCK_ROWS):
        place = offset + 4 * tl.arange(0, BLOCK_ROWS // 4)[:, None] + tl.arange(0, 4)[None, :]
        inside = place < end - first
        rows = tl.load(order_ptr + first + place, mask=inside, other=0).to(tl.int64)
        digits, earlier, sums = _digits(pairs_ptr, rows, inside), sums, ()
        for i in tl.static_range(FEATURES_AT_ONCE):
            bins = tl.load(bins_ptr + rows * features + tl.minimum(first_feature + i, features - 1))
            words = _packed(bins.to(tl.int32))[None, :]
            by_high = digits & (_matches(words >> 5 & 7 * _EACH_BYTE, high) >> 7 & _EACH_BYTE) * 255
            by_low = _matches(words & 31 * _EACH_BYTE, low)
            sums += (tl.dot(_unpacked(by_high), tl.trans(_unpacked(by_low)), earlier[i], out_dtype=tl.int32),)

    for i in tl.static_range(FEATURES_AT_ONCE):
        if first_feature + i < features:
            _add_to_histogram(histogram_ptr + (node.to(tl.int64) * features + first_feature + i) * bin_count * 2,
                              sums[i], bin_count)


@triton.jit(do_not_specialize=["size"])
def _subtract_kernel(histogram_ptr, parent_histogram_ptr, parents_ptr, built_ptr, size, BLOCK: tl.constexpr):
    blocks = tl.cdiv(size, BLOCK)
    node, index = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if tl.load(built_ptr + node) == 0:
        parent = tl.load(parents_ptr + node).to(tl.int64)
        whole = tl.load(parent_histogram_ptr + parent * size + index, mask=index < size)
        sibling = tl.load(histogram_ptr + (node ^ 1) * size + index, mask=index < size)
        tl.store(histogram_ptr + node * size + index, whole - sibling, mask=index < size)


@Tunable
def histogram_settings(gpu: Gpu) -> Settings:
    return {"CHUNK": 4096, "BLOCK_ROWS": 128, "FEATURES_AT_ONCE": 4, "num_warps": 4, "num_stages": 2}


def _output(bins: Tensor, spans: Tensor, bin_count: int, *_: Any) -> Tensor:
    return bins.new_zeros((spans.shape[0], bins.shape[1], bin_count, 2), dtype=torch.int64)


@launcher(_output)
def histograms(
    bins: Tensor, spans: Tensor, bin_count: int, pairs: Tensor, order: Tensor, parent_histograms: Tensor | None,
    parents: Tensor | None, built: Tensor | None,
) -> Tensor:
    """Given the last level's, only the nodes that are `built` are summed, and each sibling is its parent less that."""
    result, nodes, features = _output(bins, spans, bin_count), spans.shape[0], bins.shape[1]
    settings = histogram_settings(gpu_of(bins.device))
    _histogram_kernel[(chunks(order, spans, settings["CHUNK"]) * ceil_div(features, settings["FEATURES_AT_ONCE"]),)](
        bins, pairs, order, spans, None if parent_histograms is None else built, result, nodes, features, bin_count,
        **settings,
    )
    if parent_histograms is not None:
        size, block = features * bin_count * 2, 1024
        _subtract_kernel[(nodes * ceil_div(size, block),)](result, parent_histograms, parents, built, size, BLOCK=block)
    return result
