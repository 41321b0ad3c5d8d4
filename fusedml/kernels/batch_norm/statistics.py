"""Each channel's mean and variance over the batch, and the running statistics' update.

Every element of a tile keeps Welford's running mean and squared deviation, so nothing cancels when the mean dwarfs the
spread. Those are merged within the program, and then over the programs in a fixed order by a second kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.batch_norm.tiles import Tiling, load, locate, own_tiles
from fusedml.kernels.launch import ceil_div, launcher

_MERGED_CHANNELS, _MERGED_SPLITS = 8, 256


@triton.jit
def _fold(count, mean, squares, more_count, more_mean, more_squares):
    """Chan's merge of two sets' sizes, means and sums of squared deviations."""
    total, gap = count + more_count, more_mean - mean
    share = tl.div_rn(more_count, tl.maximum(total, 1.0))
    return total, mean + gap * share, squares + more_squares + gap * gap * count * share


@triton.jit
def _merge_rows(count, mean, squares):
    # Relative to the largest mean, or the sum of the means would round away what they differ by.
    origin = tl.max(tl.where(count > 0, mean, float("-inf")), axis=0, keep_dims=True)
    gap, total = tl.where(count > 0, mean - origin, 0.0), tl.sum(count, axis=0, keep_dims=True)
    offset = tl.sum(gap * count, axis=0, keep_dims=True) / tl.maximum(total, 1.0)
    squares = tl.sum(squares + (gap - offset) * (gap - offset) * count, axis=0, keep_dims=True)
    return total, tl.where(total > 0, origin + offset, 0.0), squares


@triton.jit(do_not_specialize=["tiles"])
def _batch_moments_kernel(x_view, partial_ptr, batches_ptr, tiles, positions, CHANNELS: tl.constexpr,
                          BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    channel_tile, split, splits = own_tiles(CHANNELS, BLOCK_CHANNELS)
    count = tl.zeros((BLOCK_POSITIONS, 1), tl.float32)
    mean = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    squares = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    for tile in tl.range(split, tiles, splits, num_stages=3):
        place, inside = locate(tile, channel_tile, positions, CHANNELS, BLOCK_POSITIONS, BLOCK_CHANNELS)
        x = load(x_view, place, inside)
        count += tl.where(place[1] < positions, 1.0, 0.0)
        gap = tl.where(inside, x - mean, 0.0)
        mean += gap / tl.maximum(count, 1.0)
        squares += gap * (x - mean)

    moments = _merge_rows(tl.broadcast_to(count, mean.shape), mean, squares)
    channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    for i in tl.static_range(3):
        tl.store(partial_ptr + (3 * split + i) * CHANNELS + channel, moments[i], mask=channel < CHANNELS)
    if batches_ptr is not None:
        # Here and not in the next kernel, all of whose programs read it.
        if tl.program_id(0) == 0:
            tl.store(batches_ptr, tl.load(batches_ptr) + 1)


@triton.jit(do_not_specialize=["splits"])
def _merge_moments_kernel(partial_ptr, mean_ptr, variance_ptr, running_ptrs, batches_ptr, splits, momentum,
                          CHANNELS: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    count = tl.zeros((BLOCK_SPLITS, BLOCK_CHANNELS), tl.float32)
    mean, squares = count, count
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        ptrs, inside = partial_ptr + 3 * split * CHANNELS + channel, (split < splits) & (channel < CHANNELS)
        count, mean, squares = _fold(count, mean, squares, tl.load(ptrs, mask=inside, other=0.0),
                                     tl.load(ptrs + CHANNELS, mask=inside, other=0.0),
                                     tl.load(ptrs + 2 * CHANNELS, mask=inside, other=0.0))
    count, mean, squares = _merge_rows(count, mean, squares)
    tl.store(mean_ptr + channel, mean, mask=channel < CHANNELS)
    tl.store(variance_ptr + channel, squares / tl.maximum(count, 1.0), mask=channel < CHANNELS)

    if running_ptrs is not None:
        if batches_ptr is not None:
            momentum = 1.0 / tl.load(batches_ptr).to(tl.float32)
        updated, batch = (channel < CHANNELS) & (count > 0), (mean, squares / (count - 1.0))
        for i in tl.static_range(2):
            running = tl.load(running_ptrs[i] + channel, mask=updated, other=0.0).to(tl.float32)
            tl.store(running_ptrs[i] + channel, (1.0 - momentum) * running + momentum * batch[i], mask=updated)


def _outputs(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[1], dtype=torch.float32), x.new_empty(x.shape[1], dtype=torch.float32)


@launcher(_outputs, mutates=("running_mean", "running_var", "batches"))
def batch_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, batches: Tensor | None, momentum: float | None,
) -> tuple[Tensor, Tensor]:
    """With no `momentum`, the running statistics are the mean over `batches`."""
    (mean, variance), channels, tiling = _outputs(x), x.shape[1], Tiling([x])
    partial = mean.new_empty((tiling.splits, 3, channels))
    _batch_moments_kernel[tiling.grid](*tiling.views, partial, batches, **tiling.sizes)
    _merge_moments_kernel[(ceil_div(channels, _MERGED_CHANNELS),)](
        partial, mean, variance, None if running_mean is None else (running_mean, running_var),
        batches if momentum is None else None, tiling.splits, momentum or 0.0,
        CHANNELS=channels, BLOCK_SPLITS=_MERGED_SPLITS, BLOCK_CHANNELS=_MERGED_CHANNELS, num_warps=8,
    )
    return mean, variance
