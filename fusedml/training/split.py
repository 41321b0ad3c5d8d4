"""Dividing tokenized text into a training part and a held-out part, and cutting both into sequences."""

from typing import NamedTuple

import numpy as np

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT_TOKENS = 2**17
_FEWEST_HELD_OUT_TOKENS = 20


class Spans(NamedTuple):
    """Stretches of the corpus's tokens."""

    starts: np.ndarray
    lengths: np.ndarray

    def take(self, index: np.ndarray | slice) -> "Spans":
        return Spans(self.starts[index], self.lengths[index])

    def cut(self, longest: int) -> "Spans":
        """The same tokens, in pieces of at most `longest`."""
        pieces = -(-self.lengths // longest)
        offsets = counting_within(pieces) * longest
        left = np.repeat(self.lengths, pieces) - offsets
        return Spans(np.repeat(self.starts, pieces) + offsets, np.minimum(left, longest))


class Split(NamedTuple):
    training: Spans
    held_out: Spans
    description: str


def counting_within(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)


def nothing_held_out(boundaries: np.ndarray, reason: str) -> Split:
    documents = Spans(boundaries[:-1], np.diff(boundaries))
    return Split(documents, documents, f"none, as {reason}: losses are on the training text")


def hold_out(boundaries: np.ndarray) -> Split:
    """Sets aside whole documents where there are enough. The choice is fixed, so runs can be compared."""
    documents = Spans(boundaries[:-1], np.diff(boundaries))
    total = int(boundaries[-1])
    budget = min(int(_HELD_OUT_SHARE * total), _MOST_HELD_OUT_TOKENS)
    if budget < _FEWEST_HELD_OUT_TOKENS:
        return nothing_held_out(boundaries, "the text is too short")

    order = np.random.default_rng(0).permutation(len(documents.starts))
    order = order[documents.lengths[order] <= budget]
    chosen = order[documents.lengths[order].cumsum() <= budget]
    if documents.lengths[chosen].sum() < budget // 4:
        # Too few short documents. One long one will do, if that leaves most of the text to train on.
        long_enough = np.flatnonzero(
            (documents.lengths > budget) & (documents.lengths <= min(total // 5, _MOST_HELD_OUT_TOKENS))
        )
        chosen = long_enough[np.argsort(documents.lengths[long_enough], kind="stable")[:1]]
    if len(chosen):
        held_out = documents.take(np.sort(chosen))
        training = documents.take(np.delete(np.arange(len(documents.starts)), chosen))
        return Split(training, held_out, f"{len(chosen):,} of {len(documents.starts):,} documents")

    longest = documents.lengths.argmax()
    documents.lengths[longest] -= budget
    tail = Spans(np.array([documents.starts[longest] + documents.lengths[longest]]), np.array([budget]))
    return Split(documents, tail, "the end of the longest document, as there are too few to spare a whole one")


def training_counts(tokens: np.ndarray, split: Split, vocab_size: int) -> np.ndarray:
    """How often each token occurs in the training part."""
    counts = np.zeros(vocab_size, np.int64)
    for first in range(0, len(tokens), 1 << 22):
        counts += np.bincount(tokens[first : first + (1 << 22)], minlength=vocab_size)
    if split.held_out is not split.training:
        for start, length in zip(*split.held_out, strict=True):
            np.subtract.at(counts, tokens[start : start + length], 1)
    return counts
