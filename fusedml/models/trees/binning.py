"""Cutting each feature at its quantiles. As in XGBoost, a value goes left of a cut if it is less."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional.trees import MOST_BINS

MOST_CATEGORIES = MOST_BINS - 1

_SAMPLE_ROWS = 200_000
_SORTED_AT_ONCE = 2**24
_LARGEST = np.finfo(np.float32).max


class Binned(NamedTuple):
    bins: Tensor
    bin_count: int  # with the last one, for missing values
    cuts: np.ndarray  # [features, bin_count - 1], finite and then NaN
    cut_counts: Tensor
    categorical: Tensor | None


def bin_features(x: Tensor, max_bin: int, category_counts: list[int | None]) -> Binned:
    """Category columns hold codes, and each code is its own bin."""
    most_cuts, sample = min(max_bin, MOST_BINS - 1), x
    if len(x) > _SAMPLE_ROWS:
        sample = x[torch.from_numpy(np.random.default_rng(0).integers(len(x), size=_SAMPLE_ROWS)).to(x.device)]
    parts = sample.split(max(_SORTED_AT_ONCE // len(sample), 1), dim=1)
    quantiles = torch.cat([_quantiles(part.T, most_cuts) for part in parts]).cpu().numpy()
    pieces = x.split(max(_SORTED_AT_ONCE // x.shape[1], 1))
    highest = torch.stack([piece.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(0) for piece in pieces]).amax(0)

    own_cuts = [
        _cuts(values, top, most_cuts) if count is None else np.arange(1, count + 1)
        for values, top, count in zip(quantiles, highest.cpu().numpy(), category_counts, strict=True)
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


def _quantiles(columns: Tensor, count: int) -> Tensor:
    """[features, count], with repeats. They are all of a feature's values, if it has no more than that."""
    columns = columns.contiguous()
    # numpy's sort is vectorised, and many times faster than torch's on a CPU. Both put NaN last.
    values = torch.from_numpy(np.sort(columns.numpy())) if columns.is_cpu else columns.sort().values
    present, place = ~values.isnan(), torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
    is_new = torch.cat([present[:, :1], values[:, 1:] != values[:, :-1]], dim=1) & present
    # A value counts for one bin's rows at most, or a column of mostly zeros would spend its cuts on them.
    few = is_new.sum(1, keepdim=True) <= count
    share = torch.where(few, 1, (present.sum(1, keepdim=True) // count).clamp(min=1))
    counted = ((place - (place * is_new).cummax(1).values < share) & present).cumsum(1)
    wanted = torch.arange(count, device=values.device) * counted[:, -1:] // count + 1
    return values.gather(1, torch.searchsorted(counted, wanted).clamp(max=values.shape[1] - 1))


def _cuts(quantiles: np.ndarray, highest: np.float32, most: int) -> np.ndarray:
    """Between the values, and one beyond them all, which lets a split part the missing from the present."""
    values = np.unique(quantiles[~np.isnan(quantiles)].clip(-_LARGEST, _LARGEST))
    if highest >= _LARGEST:  # nothing finite is beyond, so the outer cut goes below
        return np.unique([*values[: min(most, MOST_BINS - 2) - 1], _LARGEST])
    highest = max(highest, -_LARGEST)
    return np.array([*values[1:], min(float(highest) + abs(float(highest)) + 1e-5, _LARGEST)], np.float32)
