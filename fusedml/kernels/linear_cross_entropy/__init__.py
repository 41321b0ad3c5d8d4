"""Each row's cross-entropy on the logits hidden @ weight.T + bias, which are never all held at once.

Forward keeps a tile of logits in registers and saves each row's log-sum-exp, from which backward recomputes their
gradient. Where a row fits in a tile, that stays in registers too. Otherwise it is written a slice at a time.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.launch import contiguous, differentiably, if_given, refuse_double_backward
from fusedml.kernels.linear_cross_entropy.forward import linear_cross_entropy_forward
from fusedml.kernels.linear_cross_entropy.sliced_backward import linear_cross_entropy_sliced_backward
from fusedml.kernels.linear_cross_entropy.whole_row_backward import linear_cross_entropy_whole_row_backward

_WIDEST_ROW = 256
# The weight's gradient has a program for every 128 classes, and fewer than this would leave half an H100 idle.
_FEWEST_CLASSES = 8192


def _takes_whole_rows(weight: Tensor) -> bool:
    return weight.itemsize == 2 and weight.shape[1] <= _WIDEST_ROW and weight.shape[0] >= _FEWEST_CLASSES


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int,
        smoothing: float, whole_rows: bool,
    ) -> Tensor:
        ctx.options, ctx.whole_rows = (ignore_index, smoothing), whole_rows
        loss, log2_sum, slope = linear_cross_entropy_forward(hidden, whole_rows, weight, bias, target, *ctx.options)
        ctx.save_for_backward(hidden, weight, bias, target, log2_sum, slope)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        hidden, weight, bias, target, log2_sum, slope = ctx.saved_tensors
        ignore_index, smoothing = ctx.options
        arguments = hidden, weight, bias, target, log2_sum, grad_loss, ignore_index, smoothing
        if ctx.whole_rows:
            grad_hidden, grad_weight, grad_bias = linear_cross_entropy_whole_row_backward(*arguments, slope)
        else:
            grad_hidden, grad_weight, grad_bias = linear_cross_entropy_sliced_backward(*arguments)
        return grad_hidden.to(hidden.dtype), grad_weight, if_given(bias, grad_bias), None, None, None, None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
) -> Tensor:
    whole_rows = torch.is_grad_enabled() and hidden.requires_grad and _takes_whole_rows(weight)
    tensors = [contiguous(tensor) for tensor in (hidden, weight, bias, target)]
    return differentiably(_LinearCrossEntropy, *tensors, ignore_index, smoothing, whole_rows)
