"""Each node's best split. One kernel scores every feature, and a second picks among them and describes the winner.

A split at threshold t sends the first t + 1 bins left: in their own order, or for categories in the order of G / H. Its
gain is score(left) + score(right) - score(node), where score = max(|G| - alpha, 0)**2 / (H + lambda).

Ties go as in XGBoost: to the lowest feature, then to missing values on the right, and then to the lowest threshold, or
to the highest if missing values go left.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher, power_of_two


@triton.jit
def _score(gradient, hessian, units, penalties):
    shrunk = tl.maximum(tl.abs(gradient.to(tl.float64) * units[0]) - penalties[1], 0.0)
    return shrunk * shrunk / (hessian.to(tl.float64) * units[1] + penalties[0])


@triton.jit
def _gains(left, total, possible, units, penalties):
    right = total[0] - left[0], total[1] - left[1]
    lighter = tl.minimum(left[1], right[1])
    gain = _score(*left, units, penalties) + _score(*right, units, penalties) - _score(*total, units, penalties)
    possible = possible & (lighter > 0) & (lighter.to(tl.float64) * units[1] >= penalties[3])
    return tl.where(possible & (gain >= penalties[2]), gain, float("-inf"))


@triton.jit
def _load_bins(ptr, bin, bin_count):
    present = bin < bin_count - 1
    return tl.load(ptr + 2 * bin, mask=present, other=0), tl.load(ptr + 2 * bin + 1, mask=present, other=0)


@triton.jit
def _scan(histograms_ptr, units_ptr, cut_counts_ptr, categorical_ptr, node, feature, features, bin_count, penalties,
          BLOCK_BINS: tl.constexpr):
    """One feature's best gain, threshold and side for missing values, the left and total sums, and the bins' order."""
    ptr, place = histograms_ptr + (node.to(tl.int64) * features + feature) * bin_count * 2, tl.arange(0, BLOCK_BINS)
    units, bin = (tl.load(units_ptr), tl.load(units_ptr + 1)), place
    gradients, hessians = _load_bins(ptr, bin, bin_count)
    if categorical_ptr is not None:
        if tl.load(categorical_ptr + feature) != 0:
            ratio = tl.where(hessians > 0, (gradients.to(tl.float64) / hessians.to(tl.float64)).to(tl.float32),
                             float("inf"))
            # Flipping a negative float's other bits makes its order that of an integer.
            bits = ratio.to(tl.int32, bitcast=True)
            bin = (tl.sort((bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) * 256 + place) & 255).to(tl.int32)
            gradients, hessians = _load_bins(ptr, bin, bin_count)

    missing = tl.load(ptr + 2 * bin_count - 2), tl.load(ptr + 2 * bin_count - 1)
    total = tl.sum(gradients) + missing[0], tl.sum(hessians) + missing[1]
    below, possible = (tl.cumsum(gradients), tl.cumsum(hessians)), place < tl.load(cut_counts_ptr + feature)
    gains = _gains(below, total, possible, units, penalties)
    gain = tl.max(gains)
    threshold, missing_left = tl.min(tl.where(gains == gain, place, BLOCK_BINS)), tl.cast(0, tl.int32)
    if missing[1] > 0:
        gains = _gains((below[0] + missing[0], below[1] + missing[1]), total, possible, units, penalties)
        if tl.max(gains) > gain:
            gain, missing_left = tl.max(gains), tl.cast(1, tl.int32)
            threshold = tl.max(tl.where(gains == gain, place, 0))
    left = (tl.sum(tl.where(place <= threshold, gradients, 0)) + missing_left * missing[0],
            tl.sum(tl.where(place <= threshold, hessians, 0)) + missing_left * missing[1])
    return gain, threshold, missing_left, left, total, bin


@triton.jit(do_not_specialize=["features", "bin_count"])
def _feature_gains_kernel(histograms_ptr, units_ptr, cut_counts_ptr, categorical_ptr, allowed_ptr, gains_ptr, features,
                          bin_count, penalties, BLOCK_BINS: tl.constexpr):
    gain, allowed = tl.cast(float("-inf"), tl.float64), tl.program_id(0) >= 0
    if allowed_ptr is not None:
        allowed = tl.load(allowed_ptr + tl.program_id(0)) != 0
    if allowed:
        gain = _scan(histograms_ptr, units_ptr, cut_counts_ptr, categorical_ptr, tl.program_id(0) // features,
                     tl.program_id(0) % features, features, bin_count, penalties, BLOCK_BINS)[0]
    tl.store(gains_ptr + tl.program_id(0), gain)


@triton.jit(do_not_specialize=["features", "bin_count"])
def _best_split_kernel(histograms_ptr, units_ptr, cut_counts_ptr, categorical_ptr, gains_ptr, gain_ptr, choice_ptr,
                       sums_ptr, goes_left_ptr, features, bin_count, penalties, BLOCK_BINS: tl.constexpr):
    node, place = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_BINS)
    gain, feature = tl.cast(float("-inf"), tl.float64), tl.cast(0, tl.int32)
    for first in range(0, features, BLOCK_BINS):
        gains = tl.load(gains_ptr + node * features + first + place, mask=first + place < features, other=float("-inf"))
        if tl.max(gains) > gain:
            gain = tl.max(gains)
            feature = first + tl.min(tl.where(gains == gain, place, BLOCK_BINS))
    _, threshold, missing_left, left, total, bin = _scan(histograms_ptr, units_ptr, cut_counts_ptr, categorical_ptr,
                                                         node, feature, features, bin_count, penalties, BLOCK_BINS)
    splits = gain > float("-inf")
    threshold, missing_left = tl.where(splits, threshold, bin_count - 1), tl.where(splits, missing_left, 1)
    tl.store(gain_ptr + node, gain)
    choice = tl.where(splits, feature, -1), threshold, missing_left
    for i in tl.static_range(3):
        tl.store(choice_ptr + 3 * node + i, choice[i])
    for i in tl.static_range(2):
        tl.store(sums_ptr + 4 * node + i, tl.where(splits, left[i], total[i]))
        tl.store(sums_ptr + 4 * node + 2 + i, tl.where(splits, total[i] - left[i], 0))
    goes_left = tl.where(bin == bin_count - 1, missing_left != 0, place <= threshold)
    tl.store(goes_left_ptr + node * bin_count + bin, goes_left, mask=bin < bin_count)


def _outputs(histograms: Tensor, *_: Any) -> list[Tensor]:
    nodes, _features, bin_count, _pair = histograms.shape
    kinds = ((), torch.float64), ((3,), torch.int32), ((2, 2), torch.int64), ((bin_count,), torch.bool)
    return [histograms.new_empty((nodes, *shape), dtype=dtype) for shape, dtype in kinds]


@launcher(_outputs)
def best_splits(
    histograms: Tensor, units: Tensor, cut_counts: Tensor, categorical: Tensor | None, allowed: Tensor | None,
    reg_lambda: float, reg_alpha: float, gamma: float, min_child_weight: float,
) -> list[Tensor]:
    """Returns each node's gain, its (feature, threshold, missing left), each side's sums, and which bins go left.

    A node that does not split has gain -inf and feature -1, and everything on the left.
    """
    outputs, (nodes, features, bin_count, _) = _outputs(histograms), histograms.shape
    gains = histograms.new_empty((nodes, features), dtype=torch.float64)
    inputs = histograms, units, cut_counts, categorical
    sizes = features, bin_count, (reg_lambda, reg_alpha, gamma, min_child_weight), power_of_two(bin_count)
    _feature_gains_kernel[(nodes * features,)](*inputs, allowed, gains, *sizes, num_warps=2)
    _best_split_kernel[(nodes,)](*inputs, gains, *outputs, *sizes, num_warps=2)
    return outputs
