"""Predicting each next token, on the batches that BERT trains on. [CLS] opens a text, and [SEP] ends a document."""

import numpy as np
from tokenizers import Tokenizer

from fusedml.models import GPT2LMHeadModel
from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.batches import Part, Sharing
from fusedml.training.framing import SINGLE_FRAME, Inputs
from fusedml.training.objective import TextObjective
from fusedml.training.split import Spans


class CausalObjective(TextObjective):
    def __init__(
        self,
        model: GPT2LMHeadModel,
        tokens: np.ndarray,
        documents: Spans,
        tokenizer: Tokenizer,
        seq_len: int,
        batch_tokens: int,
        sharing: Sharing,
    ) -> None:
        super().__init__(model, tokens, documents, tokenizer, seq_len, SINGLE_FRAME, batch_tokens, sharing)
        self._ends_document = np.isin(self.pieces.starts + self.pieces.lengths, documents.starts + documents.lengths)

    def encode(self, part: Part, seed: int, step: int, held_out: bool = False) -> tuple[Inputs, list[int]]:
        framed = self.framer.frame(self.pieces.take(part.members))
        labels, ends = np.roll(framed.ids, -1), framed.cu_seqlens[1:]
        labels[ends - 1] = labels[ends[~self._ends_document[part.members]] - 2] = IGNORED
        inputs = *self.framer.inputs(framed), self.framer.padded(labels, self.batches.part_tokens, IGNORED)
        return inputs, [int((labels != IGNORED).sum())]

    def word_labels(self, inputs: Inputs) -> np.ndarray:
        labels = inputs[4].numpy()
        return labels[labels != IGNORED]
