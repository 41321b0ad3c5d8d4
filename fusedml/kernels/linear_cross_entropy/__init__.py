"""Each row's cross-entropy on the logits hidden @ weight.T + bias, which are never all held at once.

Forward keeps a tile of logits in registers and saves each row's log-sum-exp. Backward recomputes the logits
and writes their gradient for one slice of the classes at a time, which cuBLAS multiplies out.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.launch import contiguous, differentiably, if_given, refuse_double_backward
from fusedml.kernels.linear_cross_entropy.backward import linear_cross_entropy_backward
from fusedml.kernels.linear_cross_entropy.forward import linear_cross_entropy_forward


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int,
        smoothing: float,
    ) -> Tensor:
        loss, log2_sum = linear_cross_entropy_forward(hidden, weight, bias, target, ignore_index, smoothing)
        ctx.save_for_backward(hidden, weight, bias, target, log2_sum)
        ctx.ignore_index, ctx.smoothing = ignore_index, smoothing
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        hidden, weight, bias, target, log2_sum = ctx.saved_tensors
        grad_hidden, grad_weight, grad_bias = linear_cross_entropy_backward(
            hidden, weight, bias, target, log2_sum, grad_loss.contiguous(), ctx.ignore_index, ctx.smoothing,
        )
        return grad_hidden.to(hidden.dtype), grad_weight, if_given(bias, grad_bias), None, None, None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
) -> Tensor:
    tensors = [contiguous(tensor) for tensor in (hidden, weight, bias, target)]
    return differentiably(_LinearCrossEntropy, *tensors, ignore_index, smoothing)
