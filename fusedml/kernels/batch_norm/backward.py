"""Batch norm's backward. With g the gradient before the activation and u = (x - mean) / std, over m values a channel:

    grad_bias = sum(g)    grad_weight = sum(g * u)    grad_x = (g - grad_bias / m - u * grad_weight / m) * weight / std

With running statistics, grad_x is g * weight / std. The first kernel takes the sums, and the second grad_x. Each finds
g again from x, unless there was a residual: g is then that one's gradient, so the first kernel writes it anyway.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.batch_norm.tiles import (
    Tiling,
    channel_terms,
    empty_like_result,
    load,
    locate,
    own_tiles,
    per_channel,
    store,
)
from fusedml.kernels.launch import empty_for, if_given, launcher
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.activations import activation_derivative


@triton.jit(do_not_specialize=["tiles"])
def _batch_norm_sums_kernel(x_view, grad_y_view, kept_view, grad_residual_view, mean_ptr, variance_ptr, weight_ptr,
                            bias_ptr, eps, partial_ptr, tiles, positions, ACTIVATION: tl.constexpr,
                            CHANNELS: tl.constexpr, BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """`kept_view` is what forward kept of a residual: y for ReLU, or else the residual itself."""
    channel_tile, split, splits = own_tiles(CHANNELS, BLOCK_CHANNELS)
    mean, inverse_std, scale, bias = channel_terms(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, channel_tile,
                                                   CHANNELS, BLOCK_CHANNELS)
    grad_weight = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    grad_bias = tl.zeros((BLOCK_POSITIONS, BLOCK_CHANNELS), tl.float32)
    for tile in tl.range(split, tiles, splits, num_stages=3):
        place, inside = locate(tile, channel_tile, positions, CHANNELS, BLOCK_POSITIONS, BLOCK_CHANNELS)
        centred, grad = load(x_view, place, inside) - mean, load(grad_y_view, place, inside)
        if kept_view is not None:
            before = load(kept_view, place, inside)
            if ACTIVATION != "relu":
                before += centred * scale + bias
            grad = _through(grad, before, ACTIVATION)
            store(grad_residual_view, place, inside, grad)
        elif ACTIVATION is not None:
            grad = _through(grad, centred * scale + bias, ACTIVATION)
        grad_weight += grad * centred
        grad_bias += grad

    channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    ptrs, inside = partial_ptr + split * CHANNELS + channel, channel < CHANNELS
    tl.store(ptrs, tl.sum(grad_weight, axis=0, keep_dims=True) * inverse_std, mask=inside)
    tl.store(ptrs + splits * CHANNELS, tl.sum(grad_bias, axis=0, keep_dims=True), mask=inside)


@triton.jit
def _through(grad, before, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        return tl.where(before <= 0.0, 0.0, grad)  # as torch has it, even where the gradient is infinite
    else:
        return grad * activation_derivative(before, ACTIVATION)


@triton.jit(do_not_specialize=["tiles"])
def _batch_norm_backward_kernel(x_view, grad_view, grad_x_view, mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps,
                                sums_ptr, inverse_count, tiles, positions, ACTIVATION: tl.constexpr,
                                CHANNELS: tl.constexpr, BLOCK_POSITIONS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    channel_tile, split, splits = own_tiles(CHANNELS, BLOCK_CHANNELS)
    mean, inverse_std, scale, bias = channel_terms(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, channel_tile,
                                                   CHANNELS, BLOCK_CHANNELS)
    if sums_ptr is not None:
        channel = channel_tile * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
        slope = per_channel(sums_ptr, channel, 0.0, CHANNELS) * inverse_std * inverse_count
        level = per_channel(sums_ptr + CHANNELS, channel, 0.0, CHANNELS) * inverse_count
    for step in tl.range(split, tiles, splits, num_stages=3):
        # From the end, which the sums' pass has just left in L2.
        place, inside = locate(tiles - 1 - step, channel_tile, positions, CHANNELS, BLOCK_POSITIONS, BLOCK_CHANNELS)
        centred, grad = load(x_view, place, inside) - mean, load(grad_view, place, inside)
        if ACTIVATION is not None:
            grad = _through(grad, centred * scale + bias, ACTIVATION)
        if sums_ptr is not None:
            grad -= level + centred * slope
        store(grad_x_view, place, inside, grad * scale)


def _outputs(
    x: Tensor, grad_y: Tensor, kept: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    grad_residual = x.new_empty(0) if kept is None else empty_like_result(x, grad_y.dtype)
    return [empty_like_result(x, x.dtype), grad_residual, empty_for(weight, x), empty_for(bias, x)]


@launcher(_outputs)
def batch_norm_backward(
    x: Tensor, grad_y: Tensor, kept: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    mean: Tensor, variance: Tensor, eps: float, activation: str | None, training: bool, learns: bool,
) -> list[Tensor]:
    """The gradients of the weight and the bias are written only if it `learns`."""
    grad_x, grad_residual, grad_weight, grad_bias = grads = _outputs(x, grad_y, kept, weight, bias)
    terms, channels = (mean, variance, weight, bias, eps), x.shape[1]
    sums = x.new_empty((2, channels), dtype=torch.float32) if training else None
    if training or learns or kept is not None:
        tiling = Tiling([x, grad_y, kept, if_given(kept, grad_residual)])
        partial = x.new_empty((2, tiling.splits, channels), dtype=torch.float32)
        _batch_norm_sums_kernel[tiling.grid](*tiling.views, *terms, partial, ACTIVATION=activation, **tiling.sizes)
        learned = (if_given(weight, grad_weight), if_given(bias, grad_bias)) if learns else (None, None)
        sum_partials(partial.unbind() * 2, (*learned, *((None, None) if sums is None else sums)))

    tiling = Tiling([x, grad_y if kept is None else grad_residual, grad_x])
    _batch_norm_backward_kernel[tiling.grid](
        *tiling.views, *terms, sums, channels / max(x.numel(), 1), ACTIVATION=activation if kept is None else None,
        **tiling.sizes,
    )
    return grads
