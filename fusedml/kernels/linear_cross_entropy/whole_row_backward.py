"""The gradients where a row fits in a tile, with no logit's gradient ever written.

Forward has left each loss's gradient for its hidden state, which only needs scaling. For the weight's, a program
takes its classes through every row, as attention's backward takes keys through queries.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, empty_for, if_given, launcher, padded_for_dot
from fusedml.kernels.linear_cross_entropy.logits import load_row_terms, logit_gradient
from fusedml.kernels.pieces.product import load_operand, store_result
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=["grad_loss_stride", "rows", "ignore_index"])
def _hidden_gradient_kernel(slope_ptr, target_ptr, log2_sum_ptr, grad_loss_ptr, grad_loss_stride, grad_hidden_ptr,
                            term_ptrs, rows, ignore_index, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr,
                            BLOCK_WIDTH: tl.constexpr):
    """Also leaves each row's terms masked and padded, which would otherwise be a third of the next kernel's loop."""
    row, col = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_WIDTH)
    terms = load_row_terms(target_ptr, log2_sum_ptr, grad_loss_ptr, grad_loss_stride, row, rows, ignore_index)
    for i in tl.static_range(3):
        tl.store(term_ptrs[i] + row, terms[i])
    slope = load_operand(slope_ptr, row, col, rows, WIDTH)
    store_result(grad_hidden_ptr, row, col, rows, slope * terms[2][:, None], WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _class_gradient_kernel(hidden_ptr, weight_ptr, bias_ptr, target_ptr, log2_sum_ptr, grad_loss_ptr,
                           grad_weight_ptr, grad_bias_ptr, rows, classes, smoothing,
                           WIDTH: tl.constexpr, PRECISION: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
                           BLOCK_CLASSES: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    column, col = tl.program_id(0) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES), tl.arange(0, BLOCK_WIDTH)
    weight = load_operand(weight_ptr, column.to(tl.int64), col, classes, WIDTH)
    bias, grad_bias = tl.zeros((BLOCK_CLASSES,), tl.float32), tl.zeros((BLOCK_CLASSES,), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column, mask=column < classes, other=0.0).to(tl.float32)
    grad_weight = tl.zeros((BLOCK_CLASSES, BLOCK_WIDTH), tl.float32)

    # Tiles are [classes, rows], so that the second product takes them as its left operand, from registers.
    for first in range(0, rows, BLOCK_ROWS):
        hidden = load_operand(hidden_ptr + tl.cast(first, tl.int64) * WIDTH, tl.arange(0, BLOCK_ROWS), col,
                              rows - first, WIDTH)
        row = first + tl.arange(0, BLOCK_ROWS)
        target, log2_sum = tl.load(target_ptr + row), tl.load(log2_sum_ptr + row)
        grad_loss = tl.load(grad_loss_ptr + row)
        logits = tl.dot(weight, tl.trans(hidden), input_precision=PRECISION) + bias[:, None]
        grad_logits = logit_gradient(logits, column[:, None] == target[None, :], log2_sum[None, :], grad_loss[None, :],
                                     smoothing, classes)
        grad_bias += tl.sum(grad_logits, axis=1)
        grad_weight = tl.dot(grad_logits.to(hidden.dtype), hidden, grad_weight, input_precision=PRECISION)

    store_result(grad_weight_ptr, column.to(tl.int64), col, classes, grad_weight, WIDTH)
    if bias_ptr is not None:
        tl.store(grad_bias_ptr + column, grad_bias, mask=column < classes)


@Tunable
def class_gradient_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    if gpu.capability == 90:
        return {"BLOCK_CLASSES": 128, "BLOCK_ROWS": 64, "num_warps": 8, "num_stages": 3}
    return {"BLOCK_CLASSES": 64, "BLOCK_ROWS": 32, "num_warps": 8, "num_stages": 2}


def _outputs(hidden: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return hidden.new_empty(hidden.shape), weight.new_empty(weight.shape), empty_for(bias, hidden)


@launcher(_outputs)
def linear_cross_entropy_whole_row_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, log2_sum: Tensor, grad_loss: Tensor,
    ignore_index: int, smoothing: float, slope: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_hidden, grad_weight, grad_bias = _outputs(hidden, weight, bias)
    (rows, width), classes, block_rows = hidden.shape, weight.shape[0], 8
    sizes = {"WIDTH": width, "BLOCK_WIDTH": padded_for_dot(width)}
    settings = class_gradient_settings(gpu_of(hidden.device), width=width, itemsize=hidden.itemsize)
    padded_rows = ceil_div(rows, settings["BLOCK_ROWS"]) * settings["BLOCK_ROWS"]
    terms = tuple(slope.new_empty(padded_rows, dtype=dtype) for dtype in (torch.int32, torch.float32, torch.float32))
    _hidden_gradient_kernel[(padded_rows // block_rows,)](
        slope, target, log2_sum, grad_loss, grad_loss.stride(0), grad_hidden, terms, rows, ignore_index,
        BLOCK_ROWS=block_rows, **sizes,
    )
    _class_gradient_kernel[(ceil_div(classes, settings["BLOCK_CLASSES"]),)](
        hidden, weight, bias, *terms, grad_weight, if_given(bias, grad_bias), rows, classes, smoothing,
        PRECISION=dot_precision(hidden.dtype), **sizes, **settings,
    )
    return grad_hidden, grad_weight, grad_bias
