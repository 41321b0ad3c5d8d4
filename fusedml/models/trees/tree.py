"""A fitted tree on the host, and many of them laid out for predicting."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedml import backend


class Tree(NamedTuple):
    """An entry for each node. The root is first."""

    left: np.ndarray  # -1 for a leaf
    right: np.ndarray
    feature: np.ndarray
    value: np.ndarray  # float32: a leaf's output, or the threshold under which a row goes left
    missing_left: np.ndarray
    gain: np.ndarray
    cover: np.ndarray  # the sum of its rows' hessians
    weight: np.ndarray  # the output that it would have as a leaf
    right_sets: dict[int, np.ndarray]  # for a node that splits categories, the codes that go right

    def depth(self) -> int:
        return sum(1 for _ in self._levels()) - 1

    def without_unreachable_nodes(self) -> "Tree":
        """XGBoost's pruning leaves them in place."""
        kept = np.sort(np.concatenate(list(self._levels())))
        left, right, *others = (field[kept] for field in self[:-1])
        children = (np.where(left >= 0, kept.searchsorted(side), -1).astype(np.int32) for side in (left, right))
        sets = {int(kept.searchsorted(node)): codes for node, codes in self.right_sets.items() if node in kept}
        return Tree._make([*children, *others, sets])

    def _levels(self) -> Iterator[np.ndarray]:
        level = np.zeros(1, np.int64)
        while len(level):
            yield level
            level = level[self.left[level] >= 0]
            level = np.concatenate([self.left[level], self.right[level]])

    def shifted(self, offset: float, scale: float = 1.0) -> "Tree":
        value, weight = (each * np.float32(scale) + np.float32(offset) for each in (self.value, self.weight))
        return self._replace(value=np.where(self.left < 0, value, self.value), weight=weight)


class Forest:
    """`trees[k]` are those that add up to output k, and each output has as many."""

    def __init__(self, trees: Sequence[Sequence[Tree]]) -> None:
        flat = [tree for own in trees for tree in own]
        roots = np.cumsum([0, *(len(tree.left) for tree in flat)])
        links = np.concatenate([_links(tree, root) for tree, root in zip(flat, roots, strict=False)])
        sets = np.zeros((len(links), 8), np.uint32) if any(tree.right_sets for tree in flat) else None
        for tree, root in zip(flat, roots, strict=False):
            for node, codes in tree.right_sets.items():
                assert sets is not None
                np.bitwise_or.at(sets[root + node], codes >> 5, np.uint32(1) << (codes & 31).astype(np.uint32))
        by_output = [
            np.array(each, np.int32).reshape(len(trees), -1) for each in (roots[:-1], [t.depth() for t in flat])
        ]
        values = np.concatenate([tree.value for tree in flat])
        self._arrays = [*by_output, links, values, None if sets is None else sets.view(np.int32)]
        self._on_device: dict[torch.device, list[Tensor | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_device": {}}  # so that a copy opens where there is no GPU

    def sums(self, x: Tensor, base: float = 0.0) -> Tensor:
        """[rows, outputs], for float32 features."""
        if x.device not in self._on_device:
            self._on_device[x.device] = [
                None if each is None else torch.tensor(each, device=x.device) for each in self._arrays
            ]
        return backend.choose("trees", x).forest_sums(x, *self._on_device[x.device], base)


def _links(tree: Tree, root: int) -> np.ndarray:
    own, splits = np.arange(len(tree.left)), tree.left >= 0
    tests = np.where(splits, 4 * tree.feature + tree.missing_left, 0)
    tests[list(tree.right_sets)] += 2
    children = (root + np.where(splits, side, own) for side in (tree.left, tree.right))
    return np.stack([tests, *children], axis=1).astype(np.int32)
