"""A linear-chain conditional random field, over `emissions` of [batch, length, tags].

A path scores start[its first tag] + each emission + transitions[tag, next tag] + end[its last tag]. Positions where
`mask` is False are left out, wherever they are.
"""

from types import ModuleType

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._checks import (
    ArgumentValueError,
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    is_free_to_read,
)

# The transitions have to fit in one program's registers.
_MOST_TAGS = 128


def crf_log_likelihood(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None = None
) -> Tensor:
    """The log of each sequence's probability of `tags`, in at least float32. With no position, it is zero."""
    chosen = _checked(emissions, transitions, start, end, mask)
    check_indices("tags", tags, emissions.shape[:2], emissions.device)
    if is_free_to_read(tags):
        check_index_range("tags", tags if mask is None else tags[mask], emissions.shape[2])
    return chosen.crf_log_likelihood(emissions, transitions, start, end, tags, mask)


def crf_decode(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor | None = None
) -> Tensor:
    """The likeliest tags, [batch, length], with -1 where the mask is False."""
    return _checked(emissions, transitions, start, end, mask).crf_decode(emissions, transitions, start, end, mask)


def _checked(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor | None) -> ModuleType:
    check_floating("emissions", emissions)
    if emissions.ndim != 3 or not emissions.shape[2]:
        raise ArgumentValueError(f"emissions must be [batch, length, tags], not {list(emissions.shape)}")
    tags, device = emissions.shape[2], emissions.device
    for name, scores, shape in (
        ("transitions", transitions, (tags, tags)),
        ("start", start, (tags,)),
        ("end", end, (tags,)),
    ):
        check_floating(name, scores)
        check_operand(name, scores, shape, device)
    if mask is not None and (mask.dtype, mask.shape, mask.device) != (torch.bool, emissions.shape[:2], device):
        raise ArgumentValueError(
            f"mask must be bool of shape {list(emissions.shape[:2])} on {device}, "
            f"not {mask.dtype} {list(mask.shape)} on {mask.device}"
        )
    return backend.choose("CRF", emissions, f"over {_MOST_TAGS} tags" if tags > _MOST_TAGS else None)
