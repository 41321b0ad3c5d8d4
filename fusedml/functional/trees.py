"""Histograms of gradients and hessians, and the best split of each, for growing decision trees."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._checks import (
    ArgumentTypeError,
    ArgumentValueError,
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    is_free_to_read,
)

MOST_BINS = 256
MOST_ROWS = 2**31 - 2**16

_LEAST_GAIN = 1e-6  # XGBoost's


class Penalties(NamedTuple):
    reg_lambda: float
    reg_alpha: float
    gamma: float
    min_child_weight: float

    def for_splits(self, gain_scale: float = 1.0) -> list[float]:
        """Checked, and rounded to float32 as XGBoost has them. Even with no `gamma`, a split has to gain something."""
        for name, value in self._asdict().items():
            if not value >= 0:
                raise ArgumentValueError(f"{name} must not be negative, and is {value}")
        gamma = max(self.gamma, _LEAST_GAIN * gain_scale, torch.finfo(torch.float32).tiny)
        return torch.tensor(self._replace(gamma=gamma), dtype=torch.float32, device="cpu").tolist()


class Split(NamedTuple):
    """For each node. One with no split worth making has feature -1 and gain -inf, and everything on its left."""

    feature: Tensor
    threshold: Tensor  # the last bin that goes left; for a categorical feature, see goes_left
    missing_left: Tensor
    gain: Tensor
    goes_left: Tensor  # [nodes, bins]
    sums: Tensor  # [nodes, 2 sides, 2]: of the gradients and the hessians


def to_fixed_point(pairs: Tensor, bits: int = 30, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    """[..., 2] gradients and hessians as integers under 2**bits in size, and the float64 value of each one's unit.

    A positive hessian stays positive. If anything is NaN or infinite, so is a unit.
    """
    peaks = pairs.flatten(0, -2).abs().amax(0) if pairs.numel() else pairs.new_ones(2)
    units = peaks.double().clamp(min=1e-28).log2().floor().sub(bits - 1).exp2()
    scaled = pairs * units.reciprocal().to(pairs.dtype)
    scaled[..., 1].ceil_()
    return scaled.round_().to(dtype), units


def histogram(
    bins: Tensor, gradient: Tensor, hessian: Tensor, node: Tensor | None = None, nodes: int = 1, bin_count: int = 256
) -> Tensor:
    """The sums of the rows' gradients and hessians, float64 [nodes, features, bin_count, 2].

    `bins` is uint8 [rows, features], and `node` gives each row's node, or -1 to leave it out. Each value is first
    rounded to 2**-30 of the largest, and the sums of those are exact, so they are the same on every run.
    """
    if not isinstance(bins, Tensor) or bins.dtype != torch.uint8 or bins.ndim != 2:
        raise ArgumentTypeError("bins must be a uint8 tensor of [rows, features]")
    if not (2 <= bin_count <= MOST_BINS and nodes >= 1 and bins.shape[1] >= 1 and len(bins) <= MOST_ROWS):
        raise ArgumentValueError(
            f"histogram takes 2 to {MOST_BINS} bins, a node, a feature, and {MOST_ROWS:,} rows at most"
        )
    for name, vector in (("gradient", gradient), ("hessian", hessian)):
        check_floating(name, vector)
        check_operand(name, vector, bins.shape[:1], bins.device)
    if is_free_to_read(bins) and bins.numel() and int(bins.max()) >= bin_count:
        raise IndexError(f"bins holds {int(bins.max())}, which is outside 0 to {bin_count - 1}")
    node = bins.new_zeros(len(bins), dtype=torch.int32) if node is None else node
    check_indices("node", node, bins.shape[:1], bins.device)
    check_index_range("node", node, nodes, ignore_index=-1)

    pairs = torch.stack([gradient, hessian], dim=1).detach()
    pairs, units = to_fixed_point(pairs.to(torch.promote_types(pairs.dtype, torch.float32)))
    in_order, order = node.sort()
    edges = torch.searchsorted(in_order, torch.arange(nodes + 1, device=bins.device), out_int32=True)
    spans = torch.stack([edges[:-1], edges[1:]], dim=1)
    chosen = backend.choose("histogram", units.float())
    return chosen.histograms(bins.contiguous(), spans, bin_count, pairs, order.int(), None, None, None) * units


def best_split(
    histogram: Tensor,
    reg_lambda: float = 1.0,
    gamma: float = 0.0,
    min_child_weight: float = 1.0,
    reg_alpha: float = 0.0,
    *,
    categorical: Tensor | None = None,
    allowed: Tensor | None = None,
) -> Split:
    """The split of each node with the most gain, from [nodes, features, bins, 2] whose last bin is for missing values.

    The gain is GL**2 / (HL + lambda) + GR**2 / (HR + lambda) - G**2 / (H + lambda), and has to reach `gamma`. Features
    that are `categorical`, a mask of [features], split by set. `allowed` is a mask of [nodes, features].
    """
    check_floating("histogram", histogram)
    if (
        histogram.ndim != 4
        or histogram.shape[3] != 2
        or not histogram.numel()
        or not 2 <= histogram.shape[2] <= MOST_BINS
    ):
        raise ArgumentValueError(
            f"histogram must be [nodes, features, 2 to {MOST_BINS}, 2], not {list(histogram.shape)}"
        )
    (nodes, features, bin_count, _), device = histogram.shape, histogram.device
    for name, mask, shape in (("categorical", categorical, (features,)), ("allowed", allowed, (nodes, features))):
        if mask is not None and (mask.dtype, mask.shape, mask.device) != (torch.bool, shape, device):
            raise ArgumentValueError(f"{name} must be a bool tensor of {list(shape)} on {device}")
    if is_free_to_read(histogram) and not histogram.isfinite().all():
        raise ArgumentValueError("histogram holds NaN or an infinity")

    sums, units = to_fixed_point(histogram.detach().double(), 52, torch.int64)
    gain, choice, sums, goes_left = backend.choose("best_split", units.float()).best_splits(
        sums.contiguous(),
        units,
        torch.full((features,), bin_count - 1, dtype=torch.int32, device=device),
        *(None if mask is None else mask.contiguous() for mask in (categorical, allowed)),
        *Penalties(reg_lambda, reg_alpha, gamma, min_child_weight).for_splits(),
    )
    return Split(choice[:, 0].long(), choice[:, 1].long(), choice[:, 2].bool(), gain, goes_left, sums * units)
