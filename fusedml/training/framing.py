"""From stretches of tokens to BERT's packed input: [CLS] first [SEP], and then second [SEP] for a pair."""

from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.models.bert.model import PackedBatch
from fusedml.modules.packing import Sequences
from fusedml.training.batches import Batches
from fusedml.training.split import Spans, counting_within
from fusedml.training.vocabulary import CLS, PAD, SEP

SINGLE_FRAME, PAIR_FRAME = 2, 3  # the tokens that framing adds

Inputs = tuple[Tensor, ...]


class Framed(NamedTuple):
    ids: np.ndarray
    positions: np.ndarray
    types: np.ndarray
    cu_seqlens: np.ndarray


class Framer:
    def __init__(self, tokens: np.ndarray, tokenizer: Tokenizer, batches: Batches) -> None:
        self.tokens, self.batches = tokens, batches
        self.pad_id, self.cls_id, self.sep_id = map(tokenizer.token_to_id, (PAD, CLS, SEP))

    def frame(self, first: Spans, second: Spans | None = None) -> Framed:
        """A second stretch of no tokens makes no pair."""
        opening = first.lengths + SINGLE_FRAME
        lengths = opening if second is None else opening + second.lengths + (second.lengths > 0)
        ends, positions = lengths.cumsum(), counting_within(lengths)
        sources, types = np.repeat(first.starts - 1, lengths) + positions, np.zeros(len(positions), bool)
        if second is not None:
            types = positions >= np.repeat(opening, lengths)
            sources = np.where(types, np.repeat(second.starts - opening, lengths) + positions, sources)
        ids = self.tokens.take(sources, mode="clip").astype(np.int32)
        ids[ends - lengths], ids[ends - lengths + opening - 1], ids[ends - 1] = self.cls_id, self.sep_id, self.sep_id
        return Framed(ids, positions, types, np.concatenate([[0], ends]))

    def inputs(self, framed: Framed) -> Inputs:
        """What `unpack` takes, once it is on the device."""
        tokens = self.batches.part_tokens
        return (
            self.padded(framed.ids, tokens, self.pad_id),
            self.padded(framed.positions, tokens, 0),
            self.padded(framed.types, tokens, 0),
            self.padded(framed.cu_seqlens, self.batches.part_examples + 1, framed.cu_seqlens[-1]),
        )

    def padded(self, values: np.ndarray, size: int, filler: int) -> Tensor:
        """As int32, and filled out to `size` if shapes have to be fixed."""
        out = np.full(size if self.batches.sharing.fixed_shapes else len(values), filler, np.int32)
        out[: len(values)] = values
        return torch.from_numpy(out)

    def unpack(self, ids: Tensor, positions: Tensor, types: Tensor, cu_seqlens: Tensor) -> PackedBatch:
        return PackedBatch(ids, positions, types, Sequences(cu_seqlens, self.batches.longest))
