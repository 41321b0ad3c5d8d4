"""Word vectors from counts of neighbouring tokens, for a model to start from.

Gradient descent takes many passes to place a rare token. Factorising how much more often than by chance each token
stands beside each common one takes seconds, and places them all.
"""

import numpy as np
import torch
from torch import Tensor

from fusedml.training.split import Spans, counting_within

_MOST_TOKENS, _STRETCH = 2**23, 1024
_MOST_WORDS, _CONTEXTS = 2**15, 1024
_WEIGHT_BY_OFFSET = {-1: 1.0, 1: 1.0, -2: 0.5, 2: 0.5}
_PRIOR_COUNT = 0.5


def word_vectors(tokens: np.ndarray, documents: Spans, log_frequencies: np.ndarray, width: int) -> Tensor:
    """[vocabulary, width], with a mean square of 1 in each row. A token that was not counted gets a random one."""
    stretches = documents.cut(_STRETCH)
    stretches = stretches.take(slice(None, None, -(-int(stretches.lengths.sum()) // _MOST_TOKENS)))
    sample = tokens[np.repeat(stretches.starts, stretches.lengths) + counting_within(stretches.lengths)]
    by_frequency = np.argsort(-log_frequencies, kind="stable")
    ranks = torch.from_numpy(np.argsort(by_frequency)[sample])
    words, contexts = min(len(by_frequency), _MOST_WORDS), min(len(by_frequency), _CONTEXTS)

    association = torch.empty(words, len(_WEIGHT_BY_OFFSET), contexts)
    for index, (offset, weight) in enumerate(_WEIGHT_BY_OFFSET.items()):
        beside = ranks.roll(-offset)
        pairs = (ranks * contexts + beside)[(ranks < words) & (beside < contexts)]
        counts = torch.bincount(pairs, minlength=words * contexts).view(words, contexts).float()
        by_chance = counts.sum(1, keepdim=True) * (counts.sum(0) / max(len(pairs), 1))
        association[:, index] = counts.add_(_PRIOR_COUNT).div_(by_chance.add_(_PRIOR_COUNT)).log_().mul_(weight)
    association = association.flatten(1)
    left, strengths, _ = torch.svd_lowrank(association.sub_(association.mean(0)), min(width, words), niter=3)
    # Turned at random, so that no dimension carries more than another.
    found = left * strengths.sqrt() @ torch.linalg.qr(torch.randn(width, len(strengths)))[0].T

    vectors, counted = torch.randn(len(by_frequency), width), torch.bincount(ranks, minlength=words)[:words] > 0
    vectors[torch.from_numpy(by_frequency[:words])[counted]] = found[counted]
    return torch.nn.functional.normalize(vectors) * width**0.5
