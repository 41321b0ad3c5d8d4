"""The parts of a transformer's feed-forward block."""

from torch import Tensor

from fusedml import backend, reference
from fusedml.functional._checks import check_floating, check_operand
from fusedml.functional._rows import as_rows, shaped_like


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. A product that fuses with nothing stays on the vendor's library."""
    return reference.linear(input, weight, bias)


def bias_gelu(x: Tensor, bias: Tensor | None, approximate: str = "none") -> Tensor:
    """gelu(x + bias), in the dtype of `x`. `approximate` is "none" or "tanh", as in torch."""
    check_floating("x", x)
    check_operand("bias", bias, x.shape[-1:], x.device)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return shaped_like(backend.choose("bias_gelu", x).bias_gelu(as_rows(x), bias, approximate == "tanh"), x)
