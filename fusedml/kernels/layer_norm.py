"""y = layer_norm(dropout(x + input_bias) + residual) over the rows of a [rows, width] matrix.

Everything but x is optional. A pre-norm layer needs the sum as its next residual, so it can be had as a second output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import (
    ceil_div,
    contiguous,
    differentiably,
    empty_for,
    if_given,
    launcher,
    power_of_two,
    refuse_double_backward,
)
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.add_norm import add_norm, add_norm_backward
from fusedml.kernels.pieces.dropout import draw_seed
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs


@triton.jit(do_not_specialize=["rows"])
def _layer_norm_forward_kernel(x_ptr, input_bias_ptr, residual_ptr, weight_ptr, bias_ptr, seed_ptr,
                               y_ptr, total_ptr, stats_ptr, rows, eps, dropout_p,
                               WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    add_norm(x_ptr, input_bias_ptr, residual_ptr, weight_ptr, bias_ptr, seed_ptr, y_ptr, total_ptr, stats_ptr,
             tl.program_id(0), rows, eps, dropout_p, WIDTH, BLOCK_ROWS, BLOCK_COLS)


@triton.jit(do_not_specialize=["rows"])
def _layer_norm_backward_kernel(grad_y_ptr, grad_total_ptr, x_ptr, input_bias_ptr, residual_ptr, weight_ptr, seed_ptr,
                                stats_ptr, grad_x_ptr, grad_residual_ptr, partial_ptr, rows, dropout_p,
                                WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    add_norm_backward(grad_y_ptr, grad_total_ptr, x_ptr, input_bias_ptr, residual_ptr, weight_ptr, seed_ptr, stats_ptr,
                      grad_x_ptr, grad_residual_ptr, partial_ptr, tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS),
                      tl.num_programs(0), rows, dropout_p, WIDTH, BLOCK_ROWS, BLOCK_COLS)


def whole_row_tile(width: int, per_thread: int) -> Settings:
    """A tile of whole rows, several if they are narrow, with about `per_thread` elements to a thread."""
    cols = power_of_two(width)
    warps = min(max(cols // (32 * per_thread), 4), 16)
    # Past 64 rows the row indices and statistics outweigh the data.
    rows = min(max(32 * warps * per_thread // cols, 1), 64)
    return {"BLOCK_ROWS": rows, "BLOCK_COLS": cols, "num_warps": warps}


@Tunable
def layer_norm_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return whole_row_tile(width, per_thread=16)


@Tunable
def layer_norm_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return whole_row_tile(width, per_thread=8)


def _forward_outputs(x: Tensor, out_dtype: torch.dtype, total_dtype: torch.dtype | None, *_: Any) -> list[Tensor]:
    """The statistics, y and, if it is wanted, the sum."""
    outputs = [x.new_empty((x.shape[0], 2), dtype=torch.float32), torch.empty_like(x, dtype=out_dtype)]
    return outputs if total_dtype is None else [*outputs, torch.empty_like(x, dtype=total_dtype)]


@launcher(_forward_outputs)
def layer_norm_forward(
    x: Tensor, out_dtype: torch.dtype, total_dtype: torch.dtype | None, input_bias: Tensor | None,
    residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, seed: Tensor | None, eps: float,
    dropout_p: float,
) -> list[Tensor]:
    outputs = _forward_outputs(x, out_dtype, total_dtype)
    stats, y, total = outputs[0], outputs[1], None if total_dtype is None else outputs[2]
    rows, width = x.shape
    settings = layer_norm_forward_settings(gpu_of(x.device), width=width, itemsize=x.itemsize)
    _layer_norm_forward_kernel[(ceil_div(rows, settings["BLOCK_ROWS"]),)](
        x, input_bias, residual, weight, bias, seed, y, total, stats, rows, eps, dropout_p, WIDTH=width, **settings,
    )
    return outputs


def _backward_outputs(
    x: Tensor, input_bias: Tensor | None, residual: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, *_: Any,
) -> list[Tensor]:
    return [empty_for(tensor, x) for tensor in (x, input_bias, residual, weight, bias)]


@launcher(_backward_outputs)
def layer_norm_backward(
    x: Tensor, input_bias: Tensor | None, residual: Tensor | None, weight: Tensor | None,
    bias: Tensor | None, seed: Tensor | None, stats: Tensor, grad_y: Tensor, grad_total: Tensor | None,
    dropout_p: float,
) -> list[Tensor]:
    grads = _backward_outputs(x, input_bias, residual, weight, bias)
    grad_x, grad_input_bias, grad_residual, grad_weight, grad_bias = grads
    rows, width = x.shape
    gpu = gpu_of(x.device)
    settings = layer_norm_backward_settings(gpu, width=width, itemsize=x.itemsize)
    programs = persistent_programs(gpu, settings, ceil_div(rows, settings["BLOCK_ROWS"]))
    sums = [if_given(weight, grad_weight), if_given(bias, grad_bias)]
    if input_bias is not None:
        sums.append(grad_input_bias)
    partial = stats.new_empty((len(sums), programs, width))
    _layer_norm_backward_kernel[(programs,)](
        grad_y, grad_total, x, input_bias, residual, weight, seed, stats, grad_x, if_given(residual, grad_residual),
        partial, rows, dropout_p, WIDTH=width, **settings,
    )
    sum_partials(partial, sums)
    return grads


class _AddLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, input_bias: Tensor | None, residual: Tensor | None, weight: Tensor | None,
        bias: Tensor | None, eps: float, dropout_p: float, out_dtype: torch.dtype, total_dtype: torch.dtype | None,
    ) -> tuple[Tensor, ...]:
        seed = draw_seed(dropout_p, x.device)
        stats, *outputs = layer_norm_forward(
            x, out_dtype, total_dtype, input_bias, residual, weight, bias, seed, eps, dropout_p,
        )
        ctx.save_for_backward(x, input_bias, residual, weight, bias, seed, stats)
        ctx.dropout_p = dropout_p
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, input_bias, residual, weight, bias, seed, stats = ctx.saved_tensors
        inputs = x, input_bias, residual, weight, bias
        grads = layer_norm_backward(*inputs, seed, stats, grad_y.contiguous(), contiguous(grad_total), ctx.dropout_p)
        return *(if_given(inputs[i], grad) for i, grad in enumerate(grads)), None, None, None, None


def add_layer_norm(
    x: Tensor, input_bias: Tensor | None, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, dropout_p: float, out_dtype: torch.dtype, total_dtype: torch.dtype | None,
) -> tuple[Tensor, ...]:
    """Returns y and, given a `total_dtype`, the sum that was normalized."""
    tensors = [contiguous(tensor) for tensor in (x, input_bias, residual, weight, bias)]
    return differentiably(_AddLayerNorm, *tensors, eps, dropout_p, out_dtype, total_dtype)
