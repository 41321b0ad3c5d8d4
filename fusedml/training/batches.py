"""Sequences packed into batches of one fixed shape, as a CUDA graph needs.

A batch is a single int32 vector, so it reaches the device in one copy: token ids, positions, then cu_seqlens.
"""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.models.bert.model import PackedBatch
from fusedml.modules.packing import Sequences
from fusedml.training.split import Spans, counting_within
from fusedml.training.vocabulary import CLS, PAD, SEP

ADDED_TOKENS = 2  # [CLS] and [SEP]


class Batches:
    def __init__(
        self, tokens: np.ndarray, documents: Spans, tokenizer: Tokenizer, seq_len: int, batch_tokens: int
    ) -> None:
        self.tokens, self.seq_len, self.batch_tokens = tokens, seq_len, batch_tokens
        self.pieces = documents.cut(seq_len - ADDED_TOKENS)
        self.pad_id, self.cls_id, self.sep_id = map(tokenizer.token_to_id, (PAD, CLS, SEP))
        # Each place in cu_seqlens costs attention an idle program, so leave a margin and not the worst case.
        usual = batch_tokens / (self.pieces.lengths.mean() + ADDED_TOKENS)
        self.most_sequences = math.ceil(usual + 3 * math.sqrt(usual))

    def shuffled(self, seed: int) -> Iterator[Tensor]:
        """Without end, in a new order each epoch. A batch runs on from one epoch into the next."""
        epochs = (np.random.default_rng([seed, epoch]).permutation(len(self.pieces.starts)) for epoch in count())
        return self._fill(epochs)

    def once(self) -> Iterator[Tensor]:
        return self._fill(iter([np.arange(len(self.pieces.starts))]))

    def real_tokens(self, vector: Tensor) -> int:
        return int(vector[-1])

    def unpack(self, vector: Tensor) -> PackedBatch:
        ids, positions, cu_seqlens = vector.split([self.batch_tokens, self.batch_tokens, self.most_sequences + 1])
        return PackedBatch(ids, positions, torch.zeros_like(ids), Sequences(cu_seqlens, self.seq_len))

    def _fill(self, orders: Iterator[np.ndarray]) -> Iterator[Tensor]:
        waiting = np.empty(0, np.int64)
        while True:
            while len(waiting) < self.most_sequences and (order := next(orders, None)) is not None:
                waiting = np.concatenate([waiting, order])
            if not len(waiting):
                return
            ends = (self.pieces.lengths[waiting[: self.most_sequences]] + ADDED_TOKENS).cumsum()
            fitting = np.searchsorted(ends, self.batch_tokens, side="right")
            yield self._vector(self.pieces.take(waiting[:fitting]))
            waiting = waiting[fitting:]

    def _vector(self, pieces: Spans) -> Tensor:
        lengths = pieces.lengths + ADDED_TOKENS
        ends, positions = lengths.cumsum(), counting_within(lengths)
        ids = self.tokens.take(np.repeat(pieces.starts - 1, lengths) + positions, mode="clip").astype(np.int32)
        ids[ends - lengths], ids[ends - 1] = self.cls_id, self.sep_id
        spare = self.batch_tokens - len(ids)
        parts = [
            ids,
            np.full(spare, self.pad_id),
            positions,
            np.zeros(spare + 1, np.int32),  # the last of these opens cu_seqlens
            ends,
            np.full(self.most_sequences - len(ends), ends[-1]),
        ]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int32))
