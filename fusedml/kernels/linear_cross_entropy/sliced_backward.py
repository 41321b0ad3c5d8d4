"""The gradients at any width. The logits' own is written a slice of the classes at a time, for cuBLAS to multiply out.

Slicing by classes writes each row of the weight's gradient once. Only the hidden states' gradient, which is
the smaller of the two, is added up across slices.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, empty_for, if_given, launcher
from fusedml.kernels.linear_cross_entropy.logits import load_row_terms, logit_gradient, logits_tile_settings
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.product import linear_tile
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of

# A slice's gradient is written once and read twice, so it should stay in L2, of which an H100 has 50 MB.
_SLICE_BYTES = 32 << 20


@triton.jit(do_not_specialize=["grad_loss_stride", "rows", "first_class", "ignore_index"])
def _logit_gradient_kernel(hidden_ptr, weight_ptr, bias_ptr, target_ptr, log2_sum_ptr, grad_loss_ptr,
                           grad_loss_stride, grad_logits_ptr, partial_ptr, rows, classes, first_class, slice_width,
                           ignore_index, smoothing, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
                           BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    row_tile = tl.program_id(0).to(tl.int64)
    row = row_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    slice_column = tl.program_id(1) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    column = first_class + slice_column
    logits = linear_tile(hidden_ptr, weight_ptr, bias_ptr, row, column, rows, classes, WIDTH, BLOCK_WIDTH, PRECISION)
    target, log2_sum, grad_loss = load_row_terms(target_ptr, log2_sum_ptr, grad_loss_ptr, grad_loss_stride, row, rows,
                                                 ignore_index)
    grad_logits = logit_gradient(logits, column[None, :] == target[:, None], log2_sum[:, None], grad_loss[:, None],
                                 smoothing, classes)
    tl.store(grad_logits_ptr + row[:, None] * slice_width + slice_column[None, :], grad_logits,
             mask=(row < rows)[:, None])
    if bias_ptr is not None:
        tl.store(partial_ptr + row_tile * classes + column, tl.sum(grad_logits, axis=0),
                 mask=column < classes)


@Tunable
def linear_cross_entropy_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return logits_tile_settings(itemsize)


def _outputs(hidden: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
    return grad_hidden, weight.new_empty(weight.shape), empty_for(bias, hidden)


@launcher(_outputs)
def linear_cross_entropy_sliced_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, log2_sum: Tensor, grad_loss: Tensor,
    ignore_index: int, smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_hidden, grad_weight, grad_bias = _outputs(hidden, weight, bias)
    (rows, width), classes = hidden.shape, weight.shape[0]
    gpu = gpu_of(hidden.device)
    settings = linear_cross_entropy_backward_settings(gpu, width=width, itemsize=hidden.itemsize)
    row_tiles, tile_width = ceil_div(rows, settings["BLOCK_ROWS"]), settings["BLOCK_CLASSES"]
    # However many rows there are, a slice narrower than the model would cost more to add up than to compute.
    wanted_width = max(_SLICE_BYTES // (max(rows, 1) * hidden.itemsize), 2 * width)
    slice_width = ceil_div(min(wanted_width, classes), tile_width) * tile_width
    buffer = hidden.new_empty((rows, slice_width))
    partial = None if bias is None else log2_sum.new_empty((1, row_tiles, classes))

    for first in range(0, classes, slice_width):
        last = min(first + slice_width, classes)
        _logit_gradient_kernel[(row_tiles, ceil_div(last - first, tile_width))](
            hidden, weight, bias, target, log2_sum, grad_loss, grad_loss.stride(0), buffer, partial, rows, classes,
            first, slice_width, ignore_index, smoothing,
            WIDTH=width, PRECISION=dot_precision(hidden.dtype), **settings,
        )
        grad_logits = buffer[:, : last - first]
        torch.mm(grad_logits.T, hidden, out=grad_weight[first:last])
        # With out=, a product is left alone by an autocast block that happens to enclose backward.
        grad_hidden += torch.mm(grad_logits, weight[first:last], out=torch.empty_like(hidden))
    if partial is not None:
        sum_partials(partial, [if_given(bias, grad_bias)])
    return grad_hidden, grad_weight, grad_bias
