"""Histograms and splits, beside an exhaustive search in NumPy."""

from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedml
from fusedml.functional import best_split, histogram
from tests.support import DEVICE, ON_GPU

pytestmark = pytest.mark.usefixtures("either_backend")


def on_device(*arrays):
    return [torch.as_tensor(np.asarray(array), device=DEVICE) for array in arrays]


@given(
    rows=st.integers(0, 300),
    features=st.integers(1, 5),
    bin_count=st.sampled_from([2, 33, 256]),
    nodes=st.integers(1, 3),
)
def test_histogram(rows, features, bin_count, nodes):
    rng = np.random.default_rng(rows)
    bins, node = rng.integers(bin_count, size=(rows, features), dtype=np.uint8), rng.integers(-1, nodes, rows)
    pairs = np.stack([1e4 * rng.normal(size=rows), 1e-3 * rng.random(rows)], 1).astype(np.float32)
    expected = np.zeros((nodes + 1, features, bin_count, 2))
    np.add.at(expected, (node[:, None], np.arange(features), bins), pairs[:, None].astype(float))
    ours = histogram(*on_device(bins, *pairs.T, node), nodes, bin_count).cpu().numpy()
    assert (np.abs(ours - expected[:nodes]) <= rows * 2.0**-29 * np.abs(pairs).max(0, initial=0)).all()


def test_a_node_of_several_chunks_at_the_largest_values():
    rows = 4096 * 2 + 5
    values = np.full(rows, np.float32(2 - 2**-23))
    ours = histogram(*on_device(np.full((rows, 1), 255, np.uint8), -values, values))
    assert ours[0, 0, 255].tolist() == [-rows * (2 - 2**-23), rows * (2 - 2**-23)]


def test_more_unit_hessians_than_float32_can_count():
    histogram(*on_device(np.zeros((1, 1), np.uint8), [1.0], [1.0]))
    ones = torch.ones(2**24 + 1000, device=DEVICE)
    with fusedml.use_backend("triton" if ON_GPU else "reference"):  # the interpreter would take minutes
        assert histogram(ones.byte()[:, None], ones, ones)[0, 0, 1, 1].item() == 16_778_216


def exhaustive(sums, reg_lambda, gamma, min_child_weight, reg_alpha, categorical):
    """The best gain over every feature, every left set that it allows, and both sides for missing values."""

    def score(pair):
        return max(abs(pair[0]) - reg_alpha, 0) ** 2 / (pair[1] + reg_lambda)

    best, present = -np.inf, range(sums.shape[1] - 1)
    for own, by_set in zip(sums, categorical, strict=True):
        sets = [each for size in range(len(present) + 1) for each in combinations(present, size)]
        for chosen, missing in product(
            sets if by_set else [present[:size] for size in range(len(present) + 1)], (0, 1)
        ):
            left = own[list(chosen)].sum(0) + missing * own[-1]
            right = own.sum(0) - left
            if min(left[1], right[1]) >= max(min_child_weight, 1e-9):
                best = max(best, score(left) + score(right) - score(own.sum(0)))
    return best if best >= max(gamma, 1e-6) else -np.inf


@given(
    seed=st.integers(0, 999),
    limits=st.tuples(*(st.sampled_from(each) for each in ([0, 1, 8], [0, 2, 30], [0, 4], [0, 1.5]))),
    by_set=st.booleans(),
)
def test_best_split(seed, limits, by_set):
    rng = np.random.default_rng(seed)
    # An order by G / H is sure to hold the best set only where nothing is penalised.
    limits, categorical = (0, limits[1], 0, 0) if by_set else limits, [False, by_set, by_set]
    bins = rng.integers(6, size=(40, 3), dtype=np.uint8)
    sums = histogram(*on_device(bins, rng.normal(size=40), rng.random(40), np.arange(40) % 2), 2, 6)
    split = best_split(sums, *limits, categorical=on_device(categorical)[0])
    for node, own in enumerate(sums.cpu().numpy()):
        assert split.gain[node].item() == pytest.approx(exhaustive(own, *limits, categorical))
        goes_left = split.goes_left[node].cpu().numpy()
        sides = [own[split.feature[node], chosen].sum(0) for chosen in (goes_left, ~goes_left)]
        np.testing.assert_allclose(split.sums[node].cpu(), sides, atol=1e-9)
        assert (split.feature[node] < 0) == goes_left.all()


def test_ties_gamma_and_features_that_are_not_allowed():
    sums = torch.tensor([[-2.0, 1], [0, 0], [2, 1], [0, 0]], device=DEVICE).expand(2, 3, 4, 2)
    allowed = torch.tensor([[True] * 3, [False, False, True]], device=DEVICE)
    split = best_split(sums, gamma=4, allowed=allowed)
    assert [each.tolist() for each in split[:4]] == [[0, 2], [0, 0], [False, False], [4, 4]]
    assert best_split(sums, gamma=4.001).feature.tolist() == [-1, -1]


def test_mistakes():
    bins, ones = on_device(np.ones((3, 1), np.uint8), np.ones(3))
    with pytest.raises(TypeError, match="uint8"):
        histogram(bins.long(), ones, ones)
    with pytest.raises(ValueError, match=r"hessian must have shape \[3\]"):
        histogram(bins, ones, ones[:2])
    with pytest.raises(ValueError, match="reg_lambda must not be negative"):
        best_split(histogram(bins, ones, ones), -1)
