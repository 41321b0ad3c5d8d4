"""Each row's cross-entropy: on given logits, or on hidden @ weight.T + bias a slice of the classes at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fusedml.reference.linear import linear
from fusedml.reference.tracing import is_traced

# A slice this small stays in a CPU's cache, and its memory is reused instead of being mapped afresh.
_SLICE_ELEMENTS = 2**21
_CACHED_ELEMENTS = 2**18
_NARROWEST_SLICE = 512


def cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    weight = None if weight is None else weight.to(dtype)

    def losses(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.to(dtype), target, weight, None, ignore_index, None, "none", smoothing)

    return _RowsAtATime.apply(logits, target, losses) if is_worth_slicing(logits) else losses(logits, target)


def is_worth_slicing(logits: Tensor) -> bool:
    return type(logits) is Tensor and logits.is_cpu and not is_traced() and logits.numel() > 4 * _SLICE_ELEMENTS


class _RowsAtATime(torch.autograd.Function):
    """torch's own would map three tensors the size of the logits, which takes longer than computing them twice."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, losses: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(logits, target)
        ctx.losses, ctx.rows = losses, max(_CACHED_ELEMENTS // logits[0].numel(), torch.get_num_threads())
        return torch.cat(list(map(losses, logits.split(ctx.rows), target.split(ctx.rows))))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (logits, target), differentiable = ctx.saved_tensors, torch.is_grad_enabled()
        result = torch.empty_like(logits)
        for first in range(0, len(logits), ctx.rows):
            rows = slice(first, first + ctx.rows)
            with torch.enable_grad():
                part = logits[rows]
                [result[rows]] = torch.autograd.grad(
                    ctx.losses(part, target[rows]), part, grad[rows], create_graph=differentiable
                )
        return result, None, None


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    classes = weight.shape[0]
    width = classes
    if not is_traced():  # slices that follow the row count would recompile, and torch.func cannot checkpoint
        width = max(_SLICE_ELEMENTS // max(hidden.shape[0], 1), _NARROWEST_SLICE)
    if width >= classes:
        return cross_entropy(_logits(hidden, weight, bias), target, None, ignore_index, smoothing)

    weights = weight.split(width)
    # A finite floor, because a slice whose classes are all ruled out with -inf would have NaN gradients.
    biases = [None] * len(weights) if bias is None else bias.clamp(min=torch.finfo(bias.dtype).min).split(width)
    # Logits that take less room than the weight's gradient are kept for backward, and others are computed again.
    recomputed = functools.partial(checkpoint, _slice_terms, use_reentrant=False, preserve_rng_state=False)
    terms_of: Any = _slice_terms if len(hidden) <= hidden.shape[1] else recomputed
    hidden = hidden.to(torch.promote_types(hidden.dtype, torch.float32))  # so that its gradient adds up in float32
    terms = [
        terms_of(hidden, weights[index], biases[index], target - index * width, smoothing / classes, 1 - smoothing)
        for index in range(len(weights))
    ]
    log_sums, wanted = (torch.stack(term) for term in zip(*terms, strict=True))
    return torch.where(target == ignore_index, 0, log_sums.logsumexp(0) - wanted.sum(0))


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(hidden.dtype)
    return linear(hidden, weight, bias).to(torch.promote_types(hidden.dtype, torch.float32))


def _slice_terms(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, each_share: float, target_share: float
) -> tuple[Tensor, Tensor]:
    """This slice's log-sum-exp, and its part of the logit that the smoothed target expects."""
    logits = _logits(hidden.to(weight.dtype), weight, bias)
    column = target.clamp(0, weight.shape[0] - 1)
    wanted = torch.where(column == target, logits.gather(1, column[:, None])[:, 0], 0) * target_share
    if each_share:
        wanted = wanted + logits.sum(1) * each_share
    return logits.logsumexp(1), wanted
