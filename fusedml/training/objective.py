"""What pretraining minimises: the masked-language-model loss, and next-sentence prediction's if it is asked for."""

import math
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.models import BertForMaskedLM, BertForPreTraining
from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.batches import Batches, Part, Sharing
from fusedml.training.framing import PAIR_FRAME, SINGLE_FRAME, Framer, Inputs
from fusedml.training.masking import Masker, draws
from fusedml.training.next_sentence import Pairer
from fusedml.training.ranks import Ranks
from fusedml.training.split import Spans, counting_within

_MASKS, _PAIRS = range(2)  # random streams


class TextObjective:
    """On one text: the training part or the held-out part. `frame` is how many tokens a sequence adds to its piece."""

    terms = 1

    def __init__(
        self,
        model: Any,
        tokens: np.ndarray,
        documents: Spans,
        tokenizer: Tokenizer,
        seq_len: int,
        frame: int,
        batch_tokens: int,
        sharing: Sharing,
    ) -> None:
        self.model, self.pieces = model, documents.cut(seq_len - frame)
        self.batches = Batches(self.pieces.lengths + frame, batch_tokens, sharing)
        self.framer = Framer(tokens, tokenizer, self.batches)

    def encode(self, part: Part, seed: int, step: int, held_out: bool = False) -> tuple[Inputs, list[int]]:
        """The part's inputs, and how many labels it has for each term of the loss."""
        raise NotImplementedError

    def word_labels(self, inputs: Inputs) -> np.ndarray:
        raise NotImplementedError

    def losses(self, *inputs: Tensor) -> Tensor:
        return self.model.summed_losses(self.framer.unpack(*inputs[:4]), *inputs[4:])

    def evaluate(self, ranks: Ranks, log_frequencies: np.ndarray) -> dict[str, float]:
        """Over the same targets at every call. A text of a few words may have none, and then has no figures."""
        sums, counts, unigram = torch.zeros(self.terms, dtype=torch.float64, device=ranks.device), [0] * self.terms, 0.0
        for index, batch in enumerate(self.batches.once()):
            for part in batch.parts:
                inputs, part_counts = self.encode(part, 0, index, held_out=True)
                sums += self.losses(*(tensor.to(ranks.device) for tensor in inputs))
                counts = np.add(counts, part_counts).tolist()
                unigram -= float(log_frequencies[self.word_labels(inputs)].sum())
        unigram, *totals = ranks.sum([unigram, *sums.tolist(), *counts])
        if not totals[self.terms]:
            return {}
        means = np.divide(totals[: self.terms], np.maximum(totals[self.terms :], 1)).tolist()
        figures = dict(zip(("held_out_loss", "next_sentence_loss"), means, strict=False))
        return figures | {"unigram_loss": unigram / totals[self.terms]}


class Objective(TextObjective):
    """BERT's."""

    def __init__(
        self,
        model: BertForMaskedLM | BertForPreTraining,
        tokens: np.ndarray,
        documents: Spans,
        tokenizer: Tokenizer,
        masker: Masker,
        seq_len: int,
        batch_tokens: int,
        sharing: Sharing,
    ) -> None:
        pairs = isinstance(model, BertForPreTraining)
        frame = PAIR_FRAME if pairs else SINGLE_FRAME
        super().__init__(model, tokens, documents, tokenizer, seq_len, frame, batch_tokens, sharing)
        self.masker, self.terms = masker, 1 + pairs
        self.pairer = Pairer(tokens, documents, self.pieces, tokenizer) if pairs else None
        # Four standard deviations spare. Past that, a part's last few targets go unmasked.
        expected = masker.share * self.batches.part_tokens
        self._most_targets = 16 * math.ceil((expected + 4 * math.sqrt(expected) + 1) / 16)

    def encode(self, part: Part, seed: int, step: int, held_out: bool = False) -> tuple[Inputs, list[int]]:
        """Held out, every target is hidden, as those left unchanged would flatter the model."""
        start, end, own_offsets = part.offsets[0], part.offsets[-1], part.offsets[:-1] - part.offsets[0]
        bits = draws((seed, step, _MASKS), start, end)
        if self.pairer is None:
            framed = self.framer.frame(self.pieces.take(part.members))
        else:
            pair_bits = draws((seed, step, _PAIRS), start, end)[own_offsets[:, None] + np.arange(PAIR_FRAME)]
            *halves, next_labels = self.pairer.pair(part.members, pair_bits)
            framed = self.framer.frame(*halves)
            lengths = np.diff(framed.cu_seqlens)  # a pair may be shorter than the room that it was given
            bits = bits[np.repeat(own_offsets, lengths) + counting_within(lengths)]
        room = self._most_targets
        ids, slots, labels = self.masker.mask(
            framed.ids, bits, held_out, room if self.batches.sharing.fixed_shapes else None
        )

        counts, for_pairs, padded = [len(slots)], [], self.framer.padded
        if self.pairer is not None:
            # The last layer computes the slots alone, so the pooler's tokens join them.
            firsts, examples = framed.cu_seqlens[:-1], self.batches.part_examples
            before = np.searchsorted(slots, firsts)
            slots, labels = np.insert(slots, before, firsts), np.insert(labels, before, IGNORED)
            for_pairs = [padded(before + np.arange(len(firsts)), examples, 0), padded(next_labels, examples, IGNORED)]
            counts.append(int((next_labels != IGNORED).sum()))
            room += examples
        targets = padded(slots, room, self.batches.part_tokens - 1), padded(labels, room, IGNORED)
        return (*self.framer.inputs(framed._replace(ids=ids)), *targets, *for_pairs), counts

    def word_labels(self, inputs: Inputs) -> np.ndarray:
        labels = inputs[5].numpy()
        return labels[labels != IGNORED]
