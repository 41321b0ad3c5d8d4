"""Pairs for next-sentence prediction: a stretch of text cut in two, whose second half is swapped half of the time."""

from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.split import Spans, counting_within
from fusedml.training.vocabulary import continues_word, embedding_rows

_SENTENCE_ENDS = ".!?\u3002\uff01\uff1f\u0964\u061f"


class Pairs(NamedTuple):
    first: Spans
    second: Spans
    labels: np.ndarray  # as in transformers, 1 if the second is from elsewhere


class Pairer:
    def __init__(self, tokens: np.ndarray, documents: Spans, pieces: Spans, tokenizer: Tokenizer) -> None:
        self.tokens, self.documents, self.pieces = tokens, documents, pieces
        self.continues = continues_word(tokenizer)
        self.ends_sentence = np.zeros(embedding_rows(tokenizer), bool)
        self.ends_sentence[[index for mark in _SENTENCE_ENDS if (index := tokenizer.token_to_id(mark)) is not None]] = 1

    def pair(self, members: np.ndarray, bits: np.ndarray) -> Pairs:
        """`bits` is [members, 3] of random draws. Where the second half starts and how long it is give nothing away."""
        own, other = self.pieces.take(members), self.pieces.take(bits[:, 0] % len(self.pieces.starts))
        cut, other_start = self._cuts(own, bits[:, 1]), other.starts + self._cuts(other, bits[:, 2]) % other.lengths
        document = self.documents.take(np.searchsorted(self.documents.starts, other.starts, side="right") - 1)
        lengths = np.minimum(own.lengths - cut, document.starts + document.lengths - other_start)
        swapped = (bits[:, 0] >> 63 == 1) & (other_start != own.starts + cut)
        second = Spans(np.where(swapped, other_start, own.starts + cut), lengths)
        return Pairs(Spans(own.starts, cut), second, np.where(lengths > 0, swapped, IGNORED))

    def _cuts(self, pieces: Spans, bits: np.ndarray) -> np.ndarray:
        """For each piece, a random start of a sentence within it, or else of a word, or else of a token."""
        within = counting_within(pieces.lengths)
        place = np.repeat(pieces.starts, pieces.lengths) + within
        fitness = (within > 0) * (1 + ~self.continues[self.tokens[place]] + self.ends_sentence[self.tokens[place - 1]])
        firsts = pieces.lengths.cumsum() - pieces.lengths
        best = fitness == np.repeat(np.maximum.reduceat(fitness, firsts), pieces.lengths)
        counts = np.add.reduceat(best, firsts, dtype=np.int64)
        chosen = counts.cumsum() - counts + (bits >> 1).astype(np.int64) % counts
        return np.maximum(within[best][chosen], 1)
