"""y = activation(batch_norm(x) + residual), for x of [images, channels, ...] in any memory order.

Backward needs x, and nothing more unless there is both a residual and an activation. For ReLU it then keeps y, which
the next layer keeps anyway, and for the others the residual.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.batch_norm.backward import batch_norm_backward
from fusedml.kernels.batch_norm.forward import batch_norm_forward
from fusedml.kernels.batch_norm.statistics import batch_statistics
from fusedml.kernels.launch import contiguous, differentiably, refuse_double_backward


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, mean: Tensor,
        variance: Tensor, eps: float, activation: str | None, training: bool,
    ) -> Tensor:
        y = batch_norm_forward(x, residual, mean, variance, weight, bias, eps, activation)
        kept = None if residual is None or activation is None else y if activation == "relu" else residual
        ctx.save_for_backward(x, kept, weight, bias, mean, variance)
        ctx.options = eps, activation, training
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, kept, weight, bias, mean, variance = ctx.saved_tensors
        (eps, activation, training), (_, *wanted) = ctx.options, ctx.needs_input_grad[:4]
        grad_x, grad_residual, grad_weight, grad_bias = batch_norm_backward(
            x, grad_y, kept, weight, bias, mean, variance, eps, activation, training,
            wanted[1] or wanted[2],
        )
        grads = grad_y if kept is None else grad_residual, grad_weight, grad_bias
        return grad_x, *(grad if wanted[i] else None for i, grad in enumerate(grads)), None, None, None, None, None


def batch_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, running_mean: Any, running_var: Any,
    batches: Tensor | None, training: bool, momentum: float | None, eps: float, activation: str | None,
) -> Tensor:
    mean, variance = running_mean, running_var
    if training:
        mean, variance = batch_statistics(x.detach(), running_mean, running_var, batches, momentum)
    return differentiably(
        _BatchNorm, x, residual, contiguous(weight), contiguous(bias), mean, variance, eps, activation, training,
    )
