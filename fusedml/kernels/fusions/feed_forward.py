"""y = layer_norm(x + dropout(down(dropout(activation(up(x)))))): a whole post-norm feed-forward sublayer.

A program takes its rows through the hidden units a block at a time, as attention takes queries through keys, so
forward never writes the hidden layer. Backward recomputes it, and writes it and its gradient only for cuBLAS to make
the weights' gradients from.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.fusions.residual_norm import begin_with_norm, finish_with_norm, forward_outputs
from fusedml.kernels.launch import (
    ceil_div,
    contiguous,
    differentiably,
    dot_precision,
    empty_for,
    if_given,
    launcher,
    padded_for_dot,
    refuse_double_backward,
)
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.activations import activate, activation_derivative
from fusedml.kernels.pieces.dropout import draw_seed, keep_in_product, keep_scale
from fusedml.kernels.pieces.product import add_bias, load_operand, store_result
from fusedml.kernels.pieces.rows import store_partial_sum
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit
def _drop_units(tile, seed_ptr, dropout_p, first_row, first_unit):
    if seed_ptr is not None:
        # Stream 1, because the sublayer's own dropout has stream 0 of the same seed.
        keep = keep_in_product(tl.load(seed_ptr), dropout_p, 1, first_row, tl.arange(0, tile.shape[0])[:, None],
                               first_unit, tl.arange(0, tile.shape[1])[None, :])
        tile = tl.where(keep, tile * keep_scale(dropout_p), 0.0)
    return tile


@triton.jit(do_not_specialize=["rows"])
def _feed_forward_kernel(x_ptr, up_ptr, down_ptr, up_bias_ptr, down_bias_ptr, norm_weight_ptr, norm_bias_ptr,
                         y_ptr, product_ptr, stats_ptr, rows, eps, seed_ptr, unit_seed_ptr, dropout_p, unit_dropout_p,
                         WIDTH: tl.constexpr, UNITS: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
                         BLOCK_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
                         STRIP: tl.constexpr):
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row, col = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLS)
    x = load_operand(x_ptr, row, col, rows, WIDTH).to(up_ptr.dtype.element_ty)
    product = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for first_unit in range(0, UNITS, BLOCK_UNITS):
        unit = first_unit + tl.arange(0, BLOCK_UNITS)
        up, down = load_operand(up_ptr, unit, col, UNITS, WIDTH), load_operand(down_ptr, col, unit, WIDTH, UNITS)
        raised = add_bias(tl.dot(x, tl.trans(up), input_precision=PRECISION), up_bias_ptr, unit, UNITS)
        hidden = _drop_units(activate(raised, ACTIVATION), unit_seed_ptr, unit_dropout_p, first_row, first_unit)
        product = tl.dot(hidden.to(down.dtype), tl.trans(down), product, input_precision=PRECISION)
    finish_with_norm(product, product_ptr, down_bias_ptr, x_ptr, norm_weight_ptr, norm_bias_ptr, seed_ptr,
                     y_ptr, stats_ptr, row, rows, eps, dropout_p, WIDTH, STRIP)


@triton.jit(do_not_specialize=["rows"])
def _feed_forward_backward_kernel(grad_y_ptr, product_ptr, x_ptr, up_ptr, down_ptr, up_bias_ptr, down_bias_ptr,
                                  norm_weight_ptr, stats_ptr, grad_x_ptr, grad_product_ptr, hidden_ptr, grad_raised_ptr,
                                  partial_ptr, unit_partial_ptr, rows,
                                  seed_ptr, unit_seed_ptr, dropout_p, unit_dropout_p,
                                  WIDTH: tl.constexpr, UNITS: tl.constexpr, ACTIVATION: tl.constexpr,
                                  PRECISION: tl.constexpr, BLOCK_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
                                  BLOCK_UNITS: tl.constexpr, STRIP: tl.constexpr):
    begin_with_norm(grad_y_ptr, product_ptr, down_bias_ptr, x_ptr, norm_weight_ptr, seed_ptr, stats_ptr,
                    grad_product_ptr, grad_x_ptr, partial_ptr, rows, dropout_p, WIDTH, BLOCK_ROWS, BLOCK_COLS, STRIP)
    # Rows count from the tile's corner, since there are no registers to spare for 64-bit indices.
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    row, col, left = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLS), rows - tl.program_id(0) * BLOCK_ROWS
    grad_x_ptr += first_row * WIDTH
    x = load_operand(x_ptr + first_row * WIDTH, row, col, left, WIDTH).to(up_ptr.dtype.element_ty)
    grad_product = load_operand(grad_product_ptr + first_row * WIDTH, row, col, left, WIDTH)
    grad_x = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)

    for first_unit in range(0, UNITS, BLOCK_UNITS):
        unit = first_unit + tl.arange(0, BLOCK_UNITS)
        up, down = load_operand(up_ptr, unit, col, UNITS, WIDTH), load_operand(down_ptr, col, unit, WIDTH, UNITS)
        raised = add_bias(tl.dot(x, tl.trans(up), input_precision=PRECISION), up_bias_ptr, unit, UNITS)
        grad_hidden = tl.dot(grad_product, down, input_precision=PRECISION)
        grad_hidden = _drop_units(grad_hidden, unit_seed_ptr, unit_dropout_p, first_row, first_unit)
        grad_raised = grad_hidden * activation_derivative(raised, ACTIVATION)
        if hidden_ptr is not None:
            hidden = _drop_units(activate(raised, ACTIVATION), unit_seed_ptr, unit_dropout_p, first_row, first_unit)
            store_result(hidden_ptr + first_row * UNITS, row, unit, left, hidden, UNITS)
            store_result(grad_raised_ptr + first_row * UNITS, row, unit, left, grad_raised, UNITS)
        if up_bias_ptr is not None:
            store_partial_sum(unit_partial_ptr, 0, grad_raised, unit[None, :], UNITS)
        grad_x = tl.dot(grad_raised.to(up.dtype), up, grad_x, input_precision=PRECISION)
    # The residual's share is there already. The product's is rounded first, as it would be by itself.
    grad_x = grad_x.to(up_ptr.dtype.element_ty).to(tl.float32) + load_operand(grad_x_ptr, row, col, left, WIDTH)
    store_result(grad_x_ptr, row, col, left, grad_x, WIDTH)


@Tunable
def feed_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    if gpu.capability == 90:
        return {"BLOCK_ROWS": 128, "BLOCK_UNITS": 64, "STRIP": 32, "num_warps": 8, "num_stages": 2}
    return {"BLOCK_ROWS": 64, "BLOCK_UNITS": 32, "STRIP": 16, "num_warps": 8, "num_stages": 2}


@Tunable
def feed_forward_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    if gpu.capability == 90:
        return {"BLOCK_ROWS": 128, "BLOCK_UNITS": 32, "STRIP": 16, "num_warps": 8, "num_stages": 2}
    return {"BLOCK_ROWS": 64, "BLOCK_UNITS": 16, "STRIP": 16, "num_warps": 8, "num_stages": 2}


def _shared_arguments(
    up: Tensor, seed: Tensor | None, activation: str, dropout_p: float, unit_dropout_p: float,
) -> dict[str, Any]:
    units, width = up.shape
    return {
        "seed_ptr": seed if dropout_p > 0 else None, "unit_seed_ptr": seed if unit_dropout_p > 0 else None,
        "dropout_p": dropout_p, "unit_dropout_p": unit_dropout_p, "WIDTH": width, "UNITS": units,
        "ACTIVATION": activation, "PRECISION": dot_precision(up.dtype), "BLOCK_COLS": padded_for_dot(width),
    }


@launcher(forward_outputs)
def feed_forward_forward(
    x: Tensor, up: Tensor, out_dtype: torch.dtype, down: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None,
    down_bias: Tensor | None, up_bias: Tensor | None, eps: float, seed: Tensor | None, activation: str,
    dropout_p: float, unit_dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, (rows, width) = forward_outputs(x, up, out_dtype), x.shape
    settings = feed_forward_settings(gpu_of(x.device), width=width, itemsize=up.itemsize)
    _feed_forward_kernel[(ceil_div(rows, settings["BLOCK_ROWS"]),)](
        x, up, down, up_bias, down_bias, norm_weight, norm_bias, *outputs, rows, eps,
        **_shared_arguments(up, seed, activation, dropout_p, unit_dropout_p), **settings,
    )
    return outputs


def _backward_outputs(
    x: Tensor, up: Tensor, weights_learn: bool, norm_weight: Tensor | None, norm_bias: Tensor | None,
    down_bias: Tensor | None, up_bias: Tensor | None, *_: Any,
) -> list[Tensor]:
    hidden, grad_raised = (up.new_empty((x.shape[0] if weights_learn else 0, up.shape[0])) for _ in range(2))
    vectors = [empty_for(vector, x) for vector in (norm_weight, norm_bias, down_bias, up_bias)]
    return [torch.empty_like(x), up.new_empty(x.shape), hidden, grad_raised, *vectors]


@launcher(_backward_outputs)
def feed_forward_backward(
    x: Tensor, up: Tensor, weights_learn: bool, norm_weight: Tensor | None, norm_bias: Tensor | None,
    down_bias: Tensor | None, up_bias: Tensor | None, down: Tensor, product: Tensor, stats: Tensor, grad_y: Tensor,
    seed: Tensor | None, activation: str, dropout_p: float, unit_dropout_p: float,
) -> list[Tensor]:
    vectors, (rows, width) = (norm_weight, norm_bias, down_bias, up_bias), x.shape
    grad_x, grad_product, hidden, grad_raised, *sums = grads = _backward_outputs(x, up, weights_learn, *vectors)
    settings = feed_forward_backward_settings(gpu_of(x.device), width=width, itemsize=up.itemsize)
    tiles = ceil_div(rows, settings["BLOCK_ROWS"])
    partial, unit_partial = stats.new_empty((3, tiles, width)), stats.new_empty((tiles, up.shape[0]))
    _feed_forward_backward_kernel[(tiles,)](
        grad_y, product, x, up, down, up_bias, down_bias, norm_weight, stats, grad_x, grad_product,
        *((hidden, grad_raised) if weights_learn else (None, None)), partial, unit_partial, rows,
        **_shared_arguments(up, seed, activation, dropout_p, unit_dropout_p), **settings,
    )
    sum_partials([*partial, unit_partial], list(map(if_given, vectors, sums)))
    return grads


class _FeedForwardLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None,
        down_bias: Tensor | None, up_bias: Tensor | None, eps: float, activation: str, dropout_p: float,
        unit_dropout_p: float, out_dtype: torch.dtype,
    ) -> Tensor:
        seed, vectors = draw_seed(dropout_p + unit_dropout_p, x.device), (norm_weight, norm_bias, down_bias, up_bias)
        ctx.options = activation, dropout_p, unit_dropout_p
        y, product, stats = feed_forward_forward(x, up, out_dtype, down, *vectors, eps, seed, *ctx.options)
        ctx.save_for_backward(x, up, down, *vectors, seed, product, stats)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, up, down, norm_weight, norm_bias, down_bias, up_bias, seed, product, stats = ctx.saved_tensors
        vectors, (up_learns, down_learns) = (norm_weight, norm_bias, down_bias, up_bias), ctx.needs_input_grad[1:3]
        grad_x, grad_product, hidden, grad_raised, *sums = feed_forward_backward(
            x, up, up_learns or down_learns, *vectors, down, product, stats, grad_y.contiguous(), seed, *ctx.options,
        )
        grad_up = grad_raised.T @ x.to(up.dtype) if up_learns else None
        grad_down = grad_product.T @ hidden if down_learns else None
        return grad_x, grad_up, grad_down, *map(if_given, vectors, sums), None, None, None, None, None


def feed_forward_layer_norm(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None, norm_weight: Tensor | None,
    norm_bias: Tensor | None, eps: float, activation: str, dropout_p: float, unit_dropout_p: float,
    out_dtype: torch.dtype,
) -> Tensor:
    tensors = [contiguous(tensor) for tensor in (x, up, down, norm_weight, norm_bias, down_bias, up_bias)]
    return differentiably(_FeedForwardLayerNorm, *tensors, eps, activation, dropout_p, unit_dropout_p, out_dtype)
