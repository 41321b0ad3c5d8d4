"""y = layer_norm(dropout(x @ weight.T + bias) + residual): the end of an attention sublayer, in one kernel each way."""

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
from fusedml.kernels.pieces.dropout import draw_seed
from fusedml.kernels.pieces.product import linear_tile, load_operand, store_result
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=["rows"])
def _linear_norm_forward_kernel(x_ptr, weight_ptr, bias_ptr, residual_ptr, norm_weight_ptr, norm_bias_ptr, seed_ptr,
                                y_ptr, product_ptr, stats_ptr, rows, eps, dropout_p,
                                FEATURES: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
                                BLOCK_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
                                STRIP: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLS)
    product = linear_tile(x_ptr, weight_ptr, None, row, col, rows, WIDTH, FEATURES, BLOCK_FEATURES, PRECISION)
    finish_with_norm(product, product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, norm_bias_ptr, seed_ptr,
                     y_ptr, stats_ptr, row, rows, eps, dropout_p, WIDTH, STRIP)


@triton.jit(do_not_specialize=["rows"])
def _linear_norm_backward_kernel(grad_y_ptr, product_ptr, weight_ptr, bias_ptr, residual_ptr, norm_weight_ptr, seed_ptr,
                                 stats_ptr, grad_x_ptr, grad_product_ptr, grad_residual_ptr, partial_ptr,
                                 rows, dropout_p, FEATURES: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
                                 BLOCK_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_FEATURES: tl.constexpr,
                                 STRIP: tl.constexpr):
    begin_with_norm(grad_y_ptr, product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, seed_ptr, stats_ptr,
                    grad_product_ptr, grad_residual_ptr, partial_ptr, rows, dropout_p,
                    WIDTH, BLOCK_ROWS, BLOCK_COLS, STRIP)
    row, col = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLS)
    grad_product = load_operand(grad_product_ptr, row, col, rows, WIDTH)
    for first in range(0, FEATURES, BLOCK_FEATURES):
        feature = first + tl.arange(0, BLOCK_FEATURES)
        weight = load_operand(weight_ptr, col, feature, WIDTH, FEATURES)
        store_result(grad_x_ptr, row, feature, rows, tl.dot(grad_product, weight, input_precision=PRECISION), FEATURES)


# Both fit two programs on a multiprocessor, so that one's norm overlaps the other's product.
@Tunable
def linear_norm_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return {"BLOCK_ROWS": 64, "BLOCK_FEATURES": 32, "STRIP": 16, "num_warps": 4, "num_stages": 4}


@Tunable
def linear_norm_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return {"BLOCK_ROWS": 64, "BLOCK_FEATURES": 32, "STRIP": 8, "num_warps": 4, "num_stages": 3}


def _sizes(weight: Tensor) -> dict[str, Any]:
    width, features = weight.shape
    return {
        "FEATURES": features, "WIDTH": width, "BLOCK_COLS": padded_for_dot(width),
        "PRECISION": dot_precision(weight.dtype),
    }


@launcher(forward_outputs)
def linear_norm_forward(
    residual: Tensor, weight: Tensor, out_dtype: torch.dtype, x: Tensor, norm_weight: Tensor | None,
    norm_bias: Tensor | None, bias: Tensor | None, seed: Tensor | None, eps: float, dropout_p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    outputs, (rows, width) = forward_outputs(residual, weight, out_dtype), residual.shape
    settings = linear_norm_forward_settings(gpu_of(x.device), width=width, itemsize=x.itemsize)
    _linear_norm_forward_kernel[(ceil_div(rows, settings["BLOCK_ROWS"]),)](
        x, weight, bias, residual, norm_weight, norm_bias, seed, *outputs, rows, eps, dropout_p,
        **_sizes(weight), **settings,
    )
    return outputs


def _backward_outputs(
    residual: Tensor, weight: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, bias: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    grad_x = weight.new_empty((residual.shape[0], weight.shape[1]))
    vectors = [empty_for(vector, weight) for vector in (norm_weight, norm_bias, bias)]
    return [grad_x, weight.new_empty(residual.shape), torch.empty_like(residual), *vectors]


@launcher(_backward_outputs)
def linear_norm_backward(
    residual: Tensor, weight: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None, bias: Tensor | None,
    seed: Tensor | None, product: Tensor, stats: Tensor, grad_y: Tensor, dropout_p: float,
) -> list[Tensor]:
    vectors, (rows, width) = (norm_weight, norm_bias, bias), residual.shape
    grad_x, grad_product, grad_residual, *sums = grads = _backward_outputs(residual, weight, *vectors)
    settings = linear_norm_backward_settings(gpu_of(weight.device), width=width, itemsize=weight.itemsize)
    tiles = ceil_div(rows, settings["BLOCK_ROWS"])
    partial = stats.new_empty((3, tiles, width))
    _linear_norm_backward_kernel[(tiles,)](
        grad_y, product, weight, bias, residual, norm_weight, seed, stats, grad_x, grad_product, grad_residual,
        partial, rows, dropout_p, **_sizes(weight), **settings,
    )
    sum_partials(partial, list(map(if_given, vectors, sums)))
    return grads


class _LinearAddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, residual: Tensor, norm_weight: Tensor | None, norm_bias: Tensor | None,
        bias: Tensor | None, eps: float, dropout_p: float, out_dtype: torch.dtype,
    ) -> Tensor:
        seed, vectors = draw_seed(dropout_p, x.device), (norm_weight, norm_bias, bias)
        y, product, stats = linear_norm_forward(residual, weight, out_dtype, x, *vectors, seed, eps, dropout_p)
        ctx.save_for_backward(x, residual, weight, *vectors, seed, product, stats)
        ctx.dropout_p = dropout_p
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, residual, weight, norm_weight, norm_bias, bias, seed, product, stats = ctx.saved_tensors
        vectors = norm_weight, norm_bias, bias
        grad_x, grad_product, grad_residual, *sums = linear_norm_backward(
            residual, weight, *vectors, seed, product, stats, grad_y.contiguous(), ctx.dropout_p,
        )
        grad_weight = grad_product.T @ x if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, grad_residual, *map(if_given, vectors, sums), None, None, None


def linear_add_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor, norm_weight: Tensor | None,
    norm_bias: Tensor | None, eps: float, dropout_p: float, out_dtype: torch.dtype,
) -> Tensor:
    tensors = [contiguous(tensor) for tensor in (x, weight, residual, norm_weight, norm_bias, bias)]
    return differentiably(_LinearAddLayerNorm, *tensors, eps, dropout_p, out_dtype)
