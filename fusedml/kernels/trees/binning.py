"""A value's bin is the number of its feature's cuts that it reaches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, launcher


@triton.jit(do_not_specialize=["rows", "features", "cut_count", "missing_bin"])
def _bin_kernel(x_ptr, cuts_ptr, bins_ptr, rows, features, cut_count, missing_bin, row_stride, feature_stride,
                BLOCK_ROWS: tl.constexpr, BLOCK_FEATURES: tl.constexpr):
    feature_tiles = tl.cdiv(features, BLOCK_FEATURES)
    row = (tl.program_id(0) // feature_tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    feature = (tl.program_id(0) % feature_tiles).to(tl.int64) * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)[None, :]
    inside = (row < rows) & (feature < features)
    x = tl.load(x_ptr + row * row_stride + feature * feature_stride, mask=inside, other=0.0)
    reached = tl.zeros(x.shape, tl.int32)
    for power in tl.static_range(7, -1, -1):
        further = reached + (1 << power)
        # Spare cuts are NaN, which nothing reaches.
        cut = tl.load(cuts_ptr + feature * cut_count + further - 1, mask=inside & (further <= cut_count),
                      other=float("nan"))
        reached = tl.where(x >= cut, further, reached)
    tl.store(bins_ptr + row * features + feature, tl.where(x == x, reached, missing_bin), mask=inside)


def _output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.uint8)


@launcher(_output)
def bin_values(x: Tensor, cuts: Tensor, missing_bin: int) -> Tensor:
    bins, (rows, features) = _output(x), x.shape
    block_rows, block_features = 128, 8
    _bin_kernel[(ceil_div(rows, block_rows) * ceil_div(features, block_features),)](
        x, cuts, bins, rows, features, cuts.shape[1], missing_bin, *x.stride(),
        BLOCK_ROWS=block_rows, BLOCK_FEATURES=block_features,
    )
    return bins
