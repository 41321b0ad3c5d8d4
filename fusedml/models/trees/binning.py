"""Cutting each feature at its quantiles. As in XGBoost, a value goes left of a cut if it is less."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional.trees import MOST_BINS

MOST_CATEGORIES = MOST_BINS - 1

_LARGEST = np.finfo(np.float32).max


class Binned(NamedTuple):
    bins: Tensor
    bin_count: int  # with the last one, for missing values
    cuts: np.ndarray  # [features, bin_count - 1], finite and then NaN
    cut_counts: Tensor
    categorical: Tensor | None


def bin_features(x: Tensor, max_bin: int, category_counts: list[int | None], weights: Tensor | None = None) -> Binned:
    """Category columns hold codes, and each code is its own bin."""
    most_cuts = min(max_bin, MOST_BINS - 1)
    # As integers, since a GPU's running sums of floats differ from run to run.
    masses = None if weights is None else (weights / weights.max() * 2**30).ceil().long()
    own_cuts = [
        _cuts(*_quantiles(column, masses, most_cuts), most_cuts) if count is None else np.arange(1, count + 1)
        for column, count in zip(x.unbind(1), category_counts, strict=True)
    ]
    # One bin past the last cut is filled only by infinities, and a feature that has those has a cut fewer.
    bin_count = min(max(map(len, own_cuts)) + 2, MOST_BINS)
    cuts = np.full((len(own_cuts), bin_count - 1), np.nan, np.float32)
    for row, values in zip(cuts, own_cuts, strict=True):
        row[: len(values)] = values
    bins = backend.choose("trees", x).bin_values(x, torch.from_numpy(cuts).to(x.device), bin_count - 1)
    cut_counts = torch.tensor(list(map(len, own_cuts)), dtype=torch.int32, device=x.device)
    categorical = [count is not None for count in category_counts]
    return Binned(
        bins, bin_count, cuts, cut_counts, torch.tensor(categorical, device=x.device) if any(categorical) else None
    )


def _quantiles(column: Tensor, masses: Tensor | None, count: int) -> tuple[np.ndarray, np.float32]:
    """Up to `count` of its values, which is all of them if it has no more, and its highest."""
    if masses is None and column.is_cpu:  # numpy's sort is vectorised, and many times faster than torch's
        values = torch.from_numpy(np.sort(column.numpy()))
    else:
        values, order = column.where(column == column, torch.nan).sort()  # CUDA puts a negative NaN first
    values, sizes = values[: int((values == values).sum())].unique_consecutive(return_counts=True)  # NaN sorts last
    if len(values) > count:
        if masses is not None:
            sizes = masses[order].cumsum(0)[sizes.cumsum(0) - 1].diff(prepend=masses.new_zeros(1))
        # A value counts for one bin's rows at most, or a column of mostly zeros would spend its cuts on them.
        counted = sizes.clamp(max=sizes.sum() // count).cumsum(0)
        wanted = torch.arange(count + 1, dtype=torch.float64, device=column.device) * counted[-1] / count
        values = values[torch.searchsorted(counted, wanted.long(), right=True).clamp(max=len(values) - 1)]
    found = values.cpu().numpy()
    return found[:count], found.max(initial=-np.inf)


def _cuts(quantiles: np.ndarray, highest: np.float32, most: int) -> np.ndarray:
    """Between the values, and one beyond them all, which lets a split part the missing from the present."""
    values = np.unique(quantiles.clip(-_LARGEST, _LARGEST))
    if highest >= _LARGEST:  # nothing finite is beyond, so the outer cut goes below
        return np.unique([*values[: min(most, MOST_BINS - 2) - 1], _LARGEST])
    highest = max(highest, -_LARGEST)
    return np.array([*values[1:], min(float(highest) + abs(float(highest)) + 1e-5, _LARGEST)], np.float32)
