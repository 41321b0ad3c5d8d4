"""BERT's masking, on the device and in fixed shapes."""

import math
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from fusedml.models.bert.masked_lm import IGNORED
from fusedml.training.vocabulary import MASK, SPECIAL_TOKENS, embedding_rows


class Masked(NamedTuple):
    ids: Tensor
    slots: Tensor  # distinct positions, always the same number of them
    labels: Tensor  # for each slot; IGNORED in the spare ones
    targets: Tensor  # how many slots are in use


class Masker:
    """Picks `share` of the ordinary tokens, and shows 80% as [MASK], 10% as a random token and 10% unchanged."""

    def __init__(self, tokenizer: Tokenizer, device: torch.device, share: float = 0.15) -> None:
        ordinary = torch.ones(embedding_rows(tokenizer), dtype=torch.bool)
        ordinary[[tokenizer.token_to_id(token) for token in SPECIAL_TOKENS]] = False
        self.ordinary = ordinary.to(device)
        self.mask_id, self.share = tokenizer.token_to_id(MASK), share

    def for_training(self, ids: Tensor) -> Masked:
        slots, used, targets = self._pick(ids, None)
        original = ids.index_select(0, slots)
        draw = torch.rand(slots.shape, device=ids.device)
        replaced = torch.where(draw < 0.8, self.mask_id, torch.randint_like(original, len(self.ordinary)))
        shown = torch.where(used & (draw < 0.9), replaced, original)
        return Masked(ids.scatter(0, slots, shown), slots, torch.where(used, original, IGNORED), targets)

    def for_evaluation(self, ids: Tensor, generator: torch.Generator) -> Masked:
        """Every target is shown as [MASK]: those left unchanged are nearly free, and would flatter the model."""
        slots, used, targets = self._pick(ids, generator)
        original = ids.index_select(0, slots)
        shown = torch.where(used, self.mask_id, original)
        return Masked(ids.scatter(0, slots, shown), slots, torch.where(used, original, IGNORED), targets)

    def _pick(self, ids: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        ordinary = self.ordinary.index_select(0, ids)
        scores = torch.where(ordinary, torch.rand(ids.shape, generator=generator, device=ids.device), -1)
        # A whole number of 16-row tiles keeps the head's products on cuBLAS's fast paths.
        slots = scores.topk(min(16 * math.ceil(self.share * len(ids) / 16 + 1e-3), len(ids))).indices
        targets = (self.share * ordinary.sum()).ceil()
        return slots, torch.arange(len(slots), device=ids.device) < targets, targets
