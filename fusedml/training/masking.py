"""BERT's masking. What happens to a token depends only on the seed, the step and its position in the whole batch."""

from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from fusedml.training.vocabulary import MASK, SPECIAL_TOKENS, continues_word, embedding_rows

SHARE = 0.15


class Masked(NamedTuple):
    ids: np.ndarray
    slots: np.ndarray  # the targets' positions, ascending
    labels: np.ndarray


def draws(key: tuple[int, ...], start: int, end: int) -> np.ndarray:
    """64 random bits for each position from `start` to `end`, in the stream that `key` names."""
    return np.random.PCG64(key).advance(int(start)).random_raw(int(end - start))


class Masker:
    def __init__(self, tokenizer: Tokenizer, whole_words: bool = False, share: float = SHARE) -> None:
        self.ordinary = np.ones(embedding_rows(tokenizer), bool)
        self.ordinary[[tokenizer.token_to_id(token) for token in SPECIAL_TOKENS]] = False
        self.continues = continues_word(tokenizer) if whole_words else None
        self.mask_id, self.share = tokenizer.token_to_id(MASK), share

    def mask(self, ids: np.ndarray, bits: np.ndarray, always_hide: bool = False, most: int | None = None) -> Masked:
        """Shows 80% of the targets as [MASK], 10% as a random token and 10% unchanged. `bits` is each token's draw."""
        chosen = (bits & 0xFFFFFF) < self.share * 2**24
        if self.continues is not None:
            # A sequence may open in the middle of a word, whose pieces then go by the draw of its [CLS].
            chosen = chosen[np.maximum.accumulate(np.where(self.continues[ids], 0, np.arange(len(ids))))]
        slots = np.flatnonzero(chosen & self.ordinary[ids])[:most]
        labels, shown = ids[slots], ids.copy()
        tenth, any_token = (bits[slots] >> 24 & 0xFFFF) * 10 >> 16, (bits[slots] >> 40) * len(self.ordinary) >> 24
        shown[slots] = np.where(always_hide | (tenth < 8), self.mask_id, np.where(tenth == 8, any_token, labels))
        return Masked(shown, slots, labels)
