"""Batch norm, alone and fused with the residual and activation that follow it in a CNN."""

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._checks import (
    ArgumentValueError,
    check_activation,
    check_floating,
    check_indices,
    check_operand,
)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.batch_norm`."""
    return batch_norm_act(input, running_mean, running_var, weight, bias, training, momentum, eps, activation=None)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = "relu",
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """activation(batch_norm(input) + residual). `activation` is "relu", "gelu", "gelu_tanh", "silu" or None.

    Training adds one to `num_batches_tracked`. With no `momentum`, the running statistics are the mean over that many.
    """
    check_floating("input", input, least_dims=2)
    if activation is not None:
        check_activation(activation)
    channels, device = input.shape[1], input.device
    vectors = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    for name, vector in vectors.items():
        check_operand(name, vector, (channels,), device)
    check_operand("residual", residual, input.shape, device)
    if num_batches_tracked is not None:
        check_indices("num_batches_tracked", num_batches_tracked, (), device)
    _check_statistics(running_mean, running_var, training)
    if training and channels and input.numel() == channels:
        raise ArgumentValueError(f"Expected more than 1 value per channel when training, got input size {input.size()}")
    if not eps >= 0:
        raise ArgumentValueError(f"eps must not be negative, and is {eps}")

    strided = any(vector is not None and not vector.is_contiguous() for vector in (running_mean, running_var))
    obstacle = "running statistics that are not contiguous" if strided else None if channels else "zero channels"
    if residual is not None and residual.dtype == torch.float64:
        obstacle = str(residual.dtype)
    options = bool(training), None if momentum is None else float(momentum), float(eps), activation
    return backend.choose("batch_norm", input, obstacle).batch_norm(
        input, residual, weight, bias, running_mean, running_var, num_batches_tracked, *options
    )


def _check_statistics(running_mean: Tensor | None, running_var: Tensor | None, training: bool) -> None:
    if running_mean is None or running_var is None:
        if not training:
            raise ArgumentValueError("running_mean and running_var must be defined in evaluation mode")
        if running_mean is not running_var:
            raise ArgumentValueError("give both of running_mean and running_var, or neither")
    elif torch.is_grad_enabled() and (running_mean.requires_grad or running_var.requires_grad):
        raise ArgumentValueError("the running statistics require a gradient, and batch norm has none for them")
