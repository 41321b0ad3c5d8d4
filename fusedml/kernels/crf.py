"""A linear-chain CRF. A program takes one sequence from end to end, with the transitions as one tile in registers.

`transitions[i, j]` scores tag j after tag i. Positions that the mask hides are stepped over. The scores of the paths so
far are shifted to a maximum of zero at each step, so that a long sequence loses no digits.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import contiguous, differentiably, launcher, power_of_two, refuse_double_backward
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.softmax import finite_or_zero


@triton.jit
def _load_scores(ptr, tag, TAGS: tl.constexpr):
    return tl.load(ptr + tag, mask=tag < TAGS, other=float("-inf")).to(tl.float32)


@triton.jit
def _load_transitions(ptr, tag, TAGS: tl.constexpr):
    inside = (tag < TAGS)[:, None] & (tag < TAGS)[None, :]
    return tl.load(ptr + tag[:, None] * TAGS + tag[None, :], mask=inside, other=float("-inf")).to(tl.float32)


@triton.jit
def _counts(mask_ptr, position):
    if mask_ptr is None:
        return position >= 0
    else:
        return tl.load(mask_ptr + position) != 0


@triton.jit
def _softmax_terms(scores):
    """Down the first axis: the exponentials, their sum, and the shift that they share."""
    shift = finite_or_zero(tl.max(scores, axis=0))
    terms = tl.exp(scores - tl.expand_dims(shift, 0))
    return terms, tl.sum(terms, axis=0), shift


@triton.jit
def _softmax(scores):
    terms, total, _ = _softmax_terms(scores)
    return terms / tl.expand_dims(tl.where(total == 0.0, 1.0, total), 0)


@triton.jit
def _log_sum_exp(scores):
    _, total, shift = _softmax_terms(scores)
    return shift + tl.log(total)


# debug=True keeps the device assert.
@triton.jit(do_not_specialize=["steps"], debug=True)
def _crf_forward_kernel(emissions_ptr, transitions_ptr, start_ptr, end_ptr, tags_ptr, mask_ptr, likelihood_ptr,
                        paths_ptr, steps, TAGS: tl.constexpr, BLOCK_TAGS: tl.constexpr):
    """Leaves in `paths` the scores that each position found, and after a sequence's last those that it left."""
    sequence, tag = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TAGS)
    transitions, start = _load_transitions(transitions_ptr, tag, TAGS), _load_scores(start_ptr, tag, TAGS)
    paths_ptr += sequence * (steps + 1) * TAGS
    paths, likelihood, previous = start, tl.cast(0.0, tl.float32), tl.cast(-1, tl.int32)
    for time in range(steps):
        position = sequence * steps + time
        if _counts(mask_ptr, position):
            given = tl.load(tags_ptr + position)
            tl.device_assert((given >= 0) & (given < TAGS), "crf: a tag is outside the tags")
            given = tl.minimum(tl.maximum(given, 0), TAGS - 1).to(tl.int32)
            if previous < 0:
                link = tl.load(start_ptr + given).to(tl.float32)
            else:
                link = tl.load(transitions_ptr + previous * TAGS + given).to(tl.float32)
                tl.store(paths_ptr + tl.cast(time, tl.int64) * TAGS + tag, paths, mask=tag < TAGS)
                paths = _log_sum_exp(paths[:, None] + transitions)
            paths += _load_scores(emissions_ptr + position * TAGS, tag, TAGS)
            best = finite_or_zero(tl.max(paths, axis=0))
            paths -= best
            likelihood += link + tl.load(emissions_ptr + position * TAGS + given).to(tl.float32) - best
            previous = given

    tl.store(paths_ptr + tl.cast(steps, tl.int64) * TAGS + tag, paths, mask=tag < TAGS)
    if previous >= 0:
        likelihood += tl.load(end_ptr + previous).to(tl.float32)
        likelihood -= _log_sum_exp(paths + _load_scores(end_ptr, tag, TAGS))
    tl.store(likelihood_ptr + sequence, likelihood)


@triton.jit(do_not_specialize=["steps"])
def _crf_backward_kernel(grad_ptr, transitions_ptr, end_ptr, tags_ptr, mask_ptr, paths_ptr, grad_emissions_ptr,
                         partial_ptrs, steps, TAGS: tl.constexpr, BLOCK_TAGS: tl.constexpr):
    """Each gradient is how often the given tags use a score, less how often the model expects to.

    A position's marginals come from the next one's, so there is no second recursion in log space.
    """
    sequence, tag = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TAGS)
    transitions, grad = _load_transitions(transitions_ptr, tag, TAGS), tl.load(grad_ptr + sequence).to(tl.float32)
    paths_ptr += sequence * (steps + 1) * TAGS
    paths = _load_scores(paths_ptr + tl.cast(steps, tl.int64) * TAGS, tag, TAGS)
    marginals = _softmax(paths + _load_scores(end_ptr, tag, TAGS))
    grad_transitions = tl.zeros((BLOCK_TAGS, BLOCK_TAGS), tl.float32)
    grad_start, grad_end = tl.zeros((BLOCK_TAGS,), tl.float32), tl.zeros((BLOCK_TAGS,), tl.float32)
    later_time, later_tag = tl.cast(-1, tl.int64), tl.cast(-1, tl.int32)

    for count in range(steps):
        time = tl.cast(steps - 1 - count, tl.int64)
        position, surplus = sequence * steps + time, tl.zeros((BLOCK_TAGS,), tl.float32)
        if _counts(mask_ptr, position):
            given = tl.load(tags_ptr + position).to(tl.int32)
            if later_time >= 0:
                earlier = _load_scores(paths_ptr + later_time * TAGS, tag, TAGS)
                # The largest matrix does not fit in registers beside its gradient, and so is read at each step.
                links = transitions if BLOCK_TAGS < 128 else _load_transitions(transitions_ptr, tag, TAGS)
                pairs = _softmax(earlier[:, None] + links) * marginals[None, :]
                grad_transitions += tl.where((tag == given)[:, None] & (tag == later_tag)[None, :], 1.0, 0.0) - pairs
                marginals = tl.sum(pairs, axis=1)
            surplus = tl.where(tag == given, 1.0, 0.0) - marginals
            grad_start, grad_end = surplus, tl.where(later_time < 0, surplus, grad_end)
            later_time, later_tag = time, given
        tl.store(grad_emissions_ptr + position * TAGS + tag, grad * surplus, mask=tag < TAGS)

    tl.store(partial_ptrs[0] + (sequence * TAGS + tag[:, None]) * TAGS + tag[None, :], grad * grad_transitions,
             mask=(tag < TAGS)[:, None] & (tag < TAGS)[None, :])
    tl.store(partial_ptrs[1] + sequence * TAGS + tag, grad * grad_start, mask=tag < TAGS)
    tl.store(partial_ptrs[2] + sequence * TAGS + tag, grad * grad_end, mask=tag < TAGS)


@triton.jit(do_not_specialize=["steps"])
def _viterbi_kernel(emissions_ptr, transitions_ptr, start_ptr, end_ptr, mask_ptr, origins_ptr, tags_ptr, steps,
                    TAGS: tl.constexpr, BLOCK_TAGS: tl.constexpr):
    sequence, tag = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TAGS)
    transitions, paths = _load_transitions(transitions_ptr, tag, TAGS), _load_scores(start_ptr, tag, TAGS)
    seen = tl.cast(0, tl.int32)
    for time in range(steps):
        position, origin = sequence * steps + time, tag
        if _counts(mask_ptr, position):
            if seen > 0:
                paths, origin = tl.max(paths[:, None] + transitions, axis=0, return_indices=True)
            paths += _load_scores(emissions_ptr + position * TAGS, tag, TAGS)
            paths -= finite_or_zero(tl.max(paths, axis=0))
            seen += 1
        tl.store(origins_ptr + position * TAGS + tag, origin, mask=tag < TAGS)

    tl.debug_barrier()  # each thread follows origins that others wrote
    best = tl.argmax(paths + _load_scores(end_ptr, tag, TAGS), axis=0).to(tl.int32)
    for count in range(steps):
        position, best = sequence * steps + (steps - 1 - count), tl.minimum(best, TAGS - 1)  # NaN can pick any lane
        tl.store(tags_ptr + position, tl.where(_counts(mask_ptr, position), best, -1))
        best = tl.load(origins_ptr + position * TAGS + best).to(tl.int32)


def _sizes(emissions: Tensor) -> dict[str, int]:
    block = power_of_two(emissions.shape[2])
    # One warp needs no barrier to reduce, and the time is the chain of a sequence's steps.
    warps = min(max(block**2 // 1024, 1), 8)
    return {"steps": emissions.shape[1], "TAGS": emissions.shape[2], "BLOCK_TAGS": block, "num_warps": warps}


def _forward_outputs(emissions: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, steps, tags = emissions.shape
    likelihood = emissions.new_empty(batch, dtype=torch.float32)
    return likelihood, likelihood.new_empty((batch, steps + 1, tags))


@launcher(_forward_outputs)
def crf_forward(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    outputs = _forward_outputs(emissions)
    _crf_forward_kernel[(len(emissions),)](
        emissions, transitions, start, end, tags, mask, *outputs, sanitize_overflow=False, **_sizes(emissions),
    )
    return outputs


def _backward_outputs(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (emissions, transitions, start, end)]


@launcher(_backward_outputs)
def crf_backward(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None,
    paths: Tensor, grad: Tensor,
) -> list[Tensor]:
    grad_emissions, *sums = grads = _backward_outputs(emissions, transitions, start, end)
    partials = tuple(paths.new_empty((len(emissions), each.numel())) for each in sums)
    _crf_backward_kernel[(len(emissions),)](
        grad, transitions, end, tags, mask, paths, grad_emissions, partials, **_sizes(emissions),
    )
    sum_partials(partials, sums)
    return grads


def _best_tags(emissions: Tensor, *_: Any) -> Tensor:
    return emissions.new_empty(emissions.shape[:2], dtype=torch.int64)


@launcher(_best_tags)
def viterbi(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor | None) -> Tensor:
    tags, origins = _best_tags(emissions), torch.empty_like(emissions, dtype=torch.uint8)
    _viterbi_kernel[(len(emissions),)](emissions, transitions, start, end, mask, origins, tags, **_sizes(emissions))
    return tags


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None,
    ) -> Tensor:
        likelihood, paths = crf_forward(emissions, transitions, start, end, tags, mask)
        ctx.save_for_backward(emissions, transitions, start, end, tags, mask, paths)
        return likelihood

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        emissions, transitions, start, end, tags, mask, paths = ctx.saved_tensors
        return *crf_backward(emissions, transitions, start, end, tags, mask, paths, grad.contiguous()), None, None


def crf_log_likelihood(
    emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, tags: Tensor, mask: Tensor | None,
) -> Tensor:
    return differentiably(_LogLikelihood, *map(contiguous, (emissions, transitions, start, end, tags, mask)))


def crf_decode(emissions: Tensor, transitions: Tensor, start: Tensor, end: Tensor, mask: Tensor | None) -> Tensor:
    emissions, transitions, start, end = (each.detach().contiguous() for each in (emissions, transitions, start, end))
    return viterbi(emissions, transitions, start, end, contiguous(mask))
