"""Cross-entropy."""

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product, loss_dtype
from fusedml.functional._checks import (
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    check_probability,
)
from fusedml.functional._rows import as_rows


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), target), without ever holding all the logits.

    `hidden` is [..., width], `weight` [classes, width] and `target` [...]. The loss is computed in float32
    and returned in `dtype`, by default the one torch would give: that of `hidden`, or float32 under autocast.
    """
    check_floating("hidden", hidden)
    check_floating("weight", weight, least_dims=2)
    dtype = dtype or loss_dtype(hidden)
    hidden, weight = for_product(hidden), for_product(weight)
    classes = weight.shape[0]
    check_operand("weight", weight, (classes, hidden.shape[-1]), hidden.device, hidden.dtype)
    check_operand("bias", bias, (classes,), hidden.device)
    if classes == 0:
        raise ValueError("weight must have a row for at least one class")
    check_indices("target", target, hidden.shape[:-1], hidden.device)
    check_index_range("target", target, classes, ignore_index)
    check_probability("label_smoothing", label_smoothing)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")

    losses = backend.choose("linear_cross_entropy", hidden).linear_cross_entropy(
        as_rows(hidden), weight, bias, target.flatten().long(), ignore_index, float(label_smoothing)
    )
    if reduction == "none":
        return losses.view(target.shape).to(dtype)
    total = losses.sum()
    return (total / (target != ignore_index).sum() if reduction == "mean" else total).to(dtype)
