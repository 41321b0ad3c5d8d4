"""A linear-chain CRF, a position at a time over the whole batch."""

import torch
from torch import Tensor

# In place of -inf, since a tag that nothing can lead to would give NaN gradients.
_RULED_OUT = -1e30


def _prepared(emissions: Tensor, mask: Tensor | None, *scores: Tensor) -> list[Tensor]:
    """The mask, which positions follow one that counts, and then the emissions and the scores."""
    mask = emissions.new_ones(emissions.shape[:2], dtype=torch.bool) if mask is None else mask
    dtype = torch.promote_types(emissions.dtype, torch.float32)
    scores = (emissions.masked_fill(~mask[..., None], 0), *scores)
    return [mask, mask & (mask.cumsum(1) > 1), *(each.to(dtype).clamp(min=_RULED_OUT) for each in scores)]


def crf_log_likelihood(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None
) -> Tensor:
    mask, follows, emissions, transitions, start, end = _prepared(emissions, mask, transitions, start, end)
    # Each position's best score is taken out as it comes, or a long sequence's sums would round away the result.
    paths, shifts = start.expand(len(emissions), -1), [emissions.new_zeros(len(emissions), 0)]
    for scores, linked in zip(emissions.unbind(1), follows.unbind(1), strict=True):
        paths = torch.where(linked[:, None], (paths[:, :, None] + transitions).logsumexp(1), paths) + scores
        shifts.append(paths.detach().amax(1, keepdim=True))
        paths = paths - shifts[-1]

    tags = tags.long().masked_fill(~mask, 0)
    latest = tags.gather(1, (mask * torch.arange(mask.shape[1], device=mask.device)).cummax(1).values)
    links = torch.where(follows, transitions[latest.roll(1, 1), tags], start[tags] * mask)
    given = (links + emissions.gather(2, tags[..., None])[..., 0] - torch.cat(shifts, 1)).sum(1)
    given = given + end[latest[:, -1:]].sum(1)
    given = given + torch.where(given < _RULED_OUT / 2, -torch.inf, 0)
    return torch.where(mask.any(1), given - (paths + end).logsumexp(1), 0)


@torch.no_grad()
def crf_decode(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor | None) -> Tensor:
    mask, follows, emissions, transitions, start, end = _prepared(emissions, mask, transitions, start, end)
    paths, origins = start.expand(len(emissions), -1), []
    for scores, linked in zip(emissions.unbind(1), follows.unbind(1), strict=True):
        best, origin = (paths[:, :, None] + transitions).max(1)
        paths = torch.where(linked[:, None], best, paths) + scores
        paths -= paths.amax(1, keepdim=True)
        origins.append(torch.where(linked[:, None], origin, torch.arange(len(start), device=origin.device)))

    tags, tag = torch.empty_like(mask, dtype=torch.int64), (paths + end).argmax(1, keepdim=True)
    for time in reversed(range(len(origins))):
        tags[:, time : time + 1], tag = tag, origins[time].gather(1, tag)
    return tags.masked_fill(~mask, -1)
