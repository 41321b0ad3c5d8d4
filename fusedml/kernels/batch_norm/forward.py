"""y = activation((x - mean) / std * weight + bias + residual), given each channel's statistics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.batch_norm.tiles import Tiling, channel_terms, empty_like_result, load, locate, own_tiles, store
from fusedml.kernels.launch import launcher
from fusedml.kernels.pieces.activations import activate


@triton.jit(do_not_specialize=["tiles"])
def _batch_norm_forward_kernel(x_view, residual_view, y_view, mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps,
                               tiles, positions, ACTIVATION: tl.constexpr, CHANNELS: tl.constexpr,
                               BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    channel_tile, split, splits = own_tiles(CHANNELS, BLOCK_CHANNELS)
    mean, _, scale, bias = channel_terms(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, channel_tile,
                                         CHANNELS, BLOCK_CHANNELS)
    for step in tl.range(split, tiles, splits, num_stages=3):
        # From the end, which the statistics' pass has just left in L2.
        place, inside = locate(tiles - 1 - step, channel_tile, positions, CHANNELS, BLOCK_POSITIONS, BLOCK_CHANNELS)
        y = (load(x_view, place, inside) - mean) * scale + bias
        if residual_view is not None:
            y += load(residual_view, place, inside)
        if ACTIVATION is not None:
            y = activate(y, ACTIVATION)
        store(y_view, place, inside, y)


def _output(x: Tensor, residual: Tensor | None, *_: Any) -> Tensor:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return empty_like_result(x, dtype)


@launcher(_output)
def batch_norm_forward(
    x: Tensor, residual: Tensor | None, mean: Tensor, variance: Tensor, weight: Tensor | None,
    bias: Tensor | None, eps: float, activation: str | None,
) -> Tensor:
    y = _output(x, residual)
    tiling = Tiling([x, residual, y])
    _batch_norm_forward_kernel[tiling.grid](
        *tiling.views, mean, variance, weight, bias, eps, ACTIVATION=activation, **tiling.sizes,
    )
    return y
