"""Which examples make up each step's batch, and which process takes which part of it.

A batch depends on the seed and the step alone, so any number of processes and accumulated parts train one model.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np


class Sharing(NamedTuple):
    parts: int = 1
    own: range = range(1)
    fixed_shapes: bool = False  # as a CUDA graph needs


class Part(NamedTuple):
    members: np.ndarray  # indices of examples
    offsets: np.ndarray  # of each member's first token in the whole batch, and then of the last one's end


class Batch(NamedTuple):
    parts: list[Part]  # this process's, less any that are empty
    examples: int  # in all parts
    tokens: int


class Batches:
    def __init__(self, lengths: np.ndarray, batch_tokens: int, sharing: Sharing) -> None:
        """`lengths` counts each example's tokens, with [CLS] and [SEP]. One over `batch_tokens` is a batch alone."""
        self.lengths, self.batch_tokens, self.sharing = lengths, batch_tokens, sharing
        self.longest, mean = int(lengths.max()), float(lengths.mean())
        # An example goes to the part that it begins in, and may run on past that part's share.
        self._share = math.ceil(batch_tokens / sharing.parts)
        self.part_tokens = min(self._share + self.longest, max(batch_tokens, self.longest))
        # Each spare place costs attention an idle program, so leave a margin and not the worst case.
        self._most_examples = math.ceil(batch_tokens / mean + 3 * math.sqrt(batch_tokens / mean))
        self.part_examples = min(math.ceil(2 * self.part_tokens / mean) + 32, self._most_examples)

    def shuffled(self, seed: int, taken: int = 0) -> Iterator[Batch]:
        """Without end, in a new order each epoch, and from where `taken` examples have gone before."""
        first, skipped = divmod(taken, len(self.lengths))
        orders = (np.random.default_rng([seed, epoch]).permutation(len(self.lengths)) for epoch in count(first))
        return self._fill(next(orders)[skipped:], orders)

    def once(self) -> Iterator[Batch]:
        return self._fill(np.arange(len(self.lengths)), iter(()))

    def _fill(self, waiting: np.ndarray, orders: Iterator[np.ndarray]) -> Iterator[Batch]:
        while True:
            while len(waiting) < self._most_examples and (order := next(orders, None)) is not None:
                waiting = np.concatenate([waiting, order])
            if not len(waiting):
                return
            batch = self._divided(waiting[: self._most_examples])
            yield batch
            waiting = waiting[batch.examples :]

    def _divided(self, candidates: np.ndarray) -> Batch:
        offsets = np.concatenate([[0], self.lengths[candidates].cumsum()])
        taken = max(int(np.searchsorted(offsets, self.batch_tokens, side="right")) - 1, 1)
        edges = np.searchsorted(offsets[:taken], np.arange(self.sharing.parts + 1) * self._share)
        if self.sharing.fixed_shapes and len(crowded := np.flatnonzero(np.diff(edges) > self.part_examples)):
            taken = int(edges[crowded[0]]) + self.part_examples
            edges = np.minimum(edges, taken)
        spans = [(edges[part], edges[part + 1]) for part in self.sharing.own]
        parts = [Part(candidates[first:end], offsets[first : end + 1]) for first, end in spans if end > first]
        return Batch(parts, taken, int(offsets[taken]))
