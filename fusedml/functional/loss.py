"""Cross-entropy."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product, loss_dtype
from fusedml.functional._checks import (
    ArgumentValueError,
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    check_probability,
)
from fusedml.functional._rows import as_rows


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`, to which probabilities as targets are left."""
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    check_floating("input", input)
    if isinstance(target, Tensor) and target.is_floating_point():
        return F.cross_entropy(input, target, weight, None, ignore_index, None, reduction, label_smoothing)
    if isinstance(target, Tensor) and target.dtype == torch.uint8:
        target = target.long()
    if input.ndim == 1:
        check_indices("target", target, (1,) if target.ndim else (), input.device)
        loss = cross_entropy(input[None], target.view(1), weight, None, ignore_index, None, reduction, label_smoothing)
        return loss.view(())

    batch, classes, *others = input.shape
    check_operand("weight", weight, (classes,), input.device)
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise ArgumentValueError("weight requires a gradient, but the loss has none for its class weights")
    _check_target(target, (batch, *others), classes, input.device, ignore_index, reduction, label_smoothing)
    target = target.long()
    losses = backend.choose("cross_entropy", input, None if classes else "zero classes").cross_entropy(
        input, target, weight, ignore_index, float(label_smoothing)
    )
    return _reduce(losses, target, weight, ignore_index, reduction).to(loss_dtype(input))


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
    _check_target(target, hidden.shape[:-1], classes, hidden.device, ignore_index, reduction, label_smoothing)
    losses = backend.choose("linear_cross_entropy", hidden).linear_cross_entropy(
        as_rows(hidden), weight, bias, target.flatten().long(), ignore_index, float(label_smoothing)
    )
    return _reduce(losses, target, None, ignore_index, reduction).to(dtype)


def _check_target(
    target: Tensor,
    shape: Sequence[int],
    classes: int,
    device: torch.device,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> None:
    check_indices("target", target, shape, device)
    check_index_range("target", target, classes, ignore_index)
    check_probability("label_smoothing", label_smoothing)
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")


def _reduce(losses: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses.view(target.shape)
    if reduction == "sum":
        return losses.sum()
    counted = target != ignore_index
    shares = counted if weight is None else weight.to(losses.dtype)[target * counted] * counted
    return losses.sum() / shares.sum()
