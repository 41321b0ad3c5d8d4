"""The parts of a transformer's feed-forward block."""

import torch
from torch import Tensor

from fusedml import backend, reference
from fusedml.functional._checks import check_floating, check_operand, check_probability
from fusedml.functional._rows import as_rows, shaped_like


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. A product that fuses with nothing stays on the vendor's library."""
    return reference.linear(input, weight, bias)


def linear_with_bias_apart(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A linear layer's output, and any bias that is left for the next kernel to add."""
    # The product adds a bias for nothing. Only a kernel, which also takes its gradient, gains by waiting.
    if backend.prefers_torch(x) or not torch.is_grad_enabled():
        return linear(x, weight, bias), None
    return linear(x, weight), bias


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: str = "none", dropout_p: float = 0.0) -> Tensor:
    """dropout(gelu(x + bias)), in the dtype of `x`. `approximate` is "none" or "tanh", as in torch."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return bias_activation(x, bias, "gelu" if approximate == "none" else "gelu_tanh", dropout_p)


def bias_relu(x: Tensor, bias: Tensor | None, dropout_p: float = 0.0) -> Tensor:
    """dropout(relu(x + bias)), in the dtype of `x`."""
    return bias_activation(x, bias, "relu", dropout_p)


def bias_activation(x: Tensor, bias: Tensor | None, activation: str, dropout_p: float) -> Tensor:
    check_floating("x", x)
    check_operand("bias", bias, (x.shape[-1],), x.device)
    check_probability("dropout_p", dropout_p)
    chosen = backend.choose("bias_relu" if activation == "relu" else "bias_gelu", x)
    return shaped_like(chosen.bias_activation(as_rows(x), bias, activation, float(dropout_p)), x)
