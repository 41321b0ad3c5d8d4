"""Growing one tree, a whole level at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional.trees import to_fixed_point
from fusedml.models.trees.binning import Binned
from fusedml.models.trees.tree import Tree

MOST_DEPTH = 64
# On a GPU a level has room for every node that it could have, up to this many, so that the host never has to ask.
# Past it the host counts them once for each level, so that memory follows the nodes that exist.
_MOST_UNCOUNTED_NODES = {"cuda": 1024}
# A level whose histograms take more is done in batches, and then its children are all summed from their rows.
_HISTOGRAM_BYTES = 512 << 20

LeafRule = Callable[[Tensor, Tensor], Tensor]  # from the sums of the gradients and of the hessians


class _Level(NamedTuple):
    order: Tensor
    spans: Tensor
    parents: Tensor | None = None
    built: Tensor | None = None


@dataclass
class Grower:
    data: Binned
    max_depth: int
    penalties: list[float]  # lambda, alpha, gamma and min_child_weight
    features_by_tree: float
    features_by_node: float

    def __post_init__(self) -> None:
        (rows, features), device = self.data.bins.shape, self.data.bins.device
        self._operations = backend.choose("trees", torch.empty(0, device=device))
        whole = torch.tensor([[0, rows]], dtype=torch.int32, device=device)
        self._root = _Level(torch.arange(rows, dtype=torch.int32, device=device), whole)
        self._nodes_at_once = max(_HISTOGRAM_BYTES // (features * self.data.bin_count * 16), 1)
        self._most_uncounted = min(_MOST_UNCOUNTED_NODES.get(device.type, 0), self._nodes_at_once)
        self._categorical = None if self.data.categorical is None else self.data.categorical.cpu().numpy()

    def grow(self, pairs: Tensor, leaf_rule: LeafRule, seed: int) -> tuple[Tree, Tensor]:
        """From each row's gradient and hessian, [rows, 2]. Also returns each row's output."""
        pairs, units = to_fixed_point(pairs)
        splits, leaves = self.find_splits(pairs, units, seed)
        gain, choice, sums, goes_left = (torch.cat(field) for field in zip(*splits, strict=True))
        # The root, and then both sides of every slot of every level.
        sums = torch.cat([sums[0].sum(0, keepdim=True), sums.flatten(0, 1)]) * units
        weights = torch.where(sums[:, 1] > 0, leaf_rule(sums[:, 0], sums[:, 1]), 0).float()
        outputs = weights[1:].index_select(0, leaves)

        found = [tensor.cpu().numpy() for tensor in (gain, choice, goes_left, weights, sums[:, 1], units)]
        if not (np.isfinite(found.pop()).all() and np.isfinite(found[3]).all()):
            raise FloatingPointError("a gradient, a hessian or a leaf is NaN or too large for float32")
        return self._assemble([len(level[0]) for level in splits], *found), outputs

    def find_splits(self, pairs: Tensor, units: Tensor, seed: int) -> tuple[list[list[Tensor]], Tensor]:
        """Each level's splits, and for each row 2 * the slot at which it stopped + its side."""
        level, histograms, leaves = self._root, None, torch.empty_like(self._root.order)
        splits: list[list[Tensor]] = []
        for depth in range(self.max_depth):
            first_leaf, allowed = 2 * sum(len(each[0]) for each in splits), self._allowed(seed, depth, len(level.spans))
            found, histograms = self._split(level, histograms, pairs, units, allowed)
            splits.append(found)
            capacity = 0 if depth == self.max_depth - 1 else 2 * len(level.spans)
            if capacity > self._most_uncounted:
                capacity = 2 * int((found[1][:, 0] >= 0).sum())
            arguments = self.data.bins, level.spans, found[1], found[3], leaves, first_leaf
            level = _Level(*self._operations.partition(level.order, capacity, *arguments))
            if not capacity:
                break
        return splits, leaves

    def _split(
        self, level: _Level, parent_histograms: Tensor | None, pairs: Tensor, units: Tensor, allowed: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        data, found, step = self.data, [], self._nodes_at_once
        whole = len(level.spans) <= step
        for first in range(0, len(level.spans), step):
            subtracting = (parent_histograms, level.parents, level.built) if whole else (None, None, None)
            spans, own_allowed = (
                level.spans[first : first + step],
                None if allowed is None else allowed[first : first + step],
            )
            histograms = self._operations.histograms(data.bins, spans, data.bin_count, pairs, level.order, *subtracting)
            arguments = units, data.cut_counts, data.categorical, own_allowed, *self.penalties
            found.append(self._operations.best_splits(histograms, *arguments))
        return (found[0], histograms) if whole else ([torch.cat(field) for field in zip(*found, strict=True)], None)

    def _allowed(self, seed: int, depth: int, nodes: int) -> Tensor | None:
        """Drawn on the host, so that a node's features are the same on every device, however many slots are spare."""
        if self.features_by_tree == self.features_by_node == 1:
            return None
        features = self.data.bins.shape[1]
        in_tree = np.random.default_rng(seed).permutation(features)[: max(int(self.features_by_tree * features), 1)]
        ranks = np.random.default_rng([seed, depth + 1]).random((nodes, len(in_tree))).argsort(1)
        allowed = np.zeros((nodes, features), bool)
        allowed[:, in_tree] = ranks < max(int(self.features_by_node * len(in_tree)), 1)
        return torch.from_numpy(allowed).to(self.data.bins.device, non_blocking=True)

    def _assemble(
        self,
        capacities: list[int],
        gain: np.ndarray,
        choice: np.ndarray,
        goes_left: np.ndarray,
        weights: np.ndarray,
        covers: np.ndarray,
    ) -> Tree:
        """Numbers the nodes level by level, so that the children of the r-th split are 2r + 1 and 2r + 2."""
        slots, count = [], 1
        for first in np.cumsum([0, *capacities[:-1]]):
            slots.append(first + np.arange(count))
            count = 2 * (choice[slots[-1], 0] >= 0).sum()
        slot = np.concatenate(slots)
        nodes = np.flatnonzero(choice[slot, 0] >= 0)
        split, size = slot[nodes], 1 + 2 * len(nodes)
        feature, threshold, missing_left = choice[split].T
        sums_at = np.concatenate([[0], (1 + 2 * split[:, None] + [0, 1]).flatten()])

        def at_splits(values: np.ndarray, elsewhere: np.ndarray | float, dtype: type) -> np.ndarray:
            result: np.ndarray = np.full(size, elsewhere, dtype)
            result[nodes] = values
            return result

        by_set = np.flatnonzero([] if self._categorical is None else self._categorical[feature])

        def right_set(index: int) -> np.ndarray:
            """XGBoost refuses an empty one, so where only missing values go right, so does the first unused code."""
            categories = np.isfinite(self.data.cuts[feature[index]]).sum()
            codes = np.flatnonzero(~goes_left[split[index], :categories])
            return codes if len(codes) else np.array([categories])

        return Tree(
            left=at_splits(1 + 2 * np.arange(len(nodes)), -1, np.int32),
            right=at_splits(2 + 2 * np.arange(len(nodes)), -1, np.int32),
            feature=at_splits(feature, 0, np.int32),
            value=at_splits(self.data.cuts[feature, threshold], weights[sums_at], np.float32),
            missing_left=at_splits(missing_left, False, bool),
            gain=at_splits(gain[split].clip(max=np.finfo(np.float32).max), 0, np.float32),
            cover=covers[sums_at].clip(max=np.finfo(np.float32).max).astype(np.float32),
            weight=weights[sums_at],
            right_sets={int(nodes[index]): right_set(index) for index in by_set.tolist()},
        )
