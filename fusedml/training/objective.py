"""The masked-language-model loss on packed batches, for training and on held-out text."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedml.models import BertForMaskedLM
from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.batches import Batches
from fusedml.training.masking import Masker


class HeldOutLoss(NamedTuple):
    model: float
    unigram: float  # of guessing the same targets from word frequencies alone


def training_loss(model: BertForMaskedLM, batches: Batches, masker: Masker, vector: Tensor) -> Tensor:
    batch = batches.unpack(vector)
    masked = masker.for_training(batch.words)
    total = model.summed_loss(batch._replace(words=masked.ids), masked.slots, masked.labels)
    return total / masked.targets.clamp(min=1)  # a batch may hold nothing but [UNK]


@torch.no_grad()
def held_out_loss(model: BertForMaskedLM, batches: Batches, masker: Masker, log_frequencies: Tensor) -> HeldOutLoss:
    """The mean loss at [MASK], over the same targets at every call."""
    generator = torch.Generator(model.device).manual_seed(0)
    sums = torch.zeros(3, dtype=torch.float64, device=model.device)
    was_training = model.training
    model.eval()
    for vector in batches.once():
        batch = batches.unpack(vector.to(model.device))
        ids, slots, labels, targets = masker.for_evaluation(batch.words, generator)
        unigram = -log_frequencies[labels.clamp(min=0)] * (labels != IGNORED)
        sums += torch.stack([model.summed_loss(batch._replace(words=ids), slots, labels), unigram.sum(), targets])
    model.train(was_training)
    return HeldOutLoss(*(sums[:2] / sums[2].clamp(min=1)).tolist())
