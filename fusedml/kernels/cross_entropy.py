"""Each row's cross-entropy on given logits, in one read forward and one read and write backward.

With class weights w and smoothing s over C classes, the target t spreads (1 - s) * w[t] on itself and s * w[c] / C on
each class c. The loss is the sum of that spread times -log softmax, and the gradient is softmax * (its total) - spread.

Logits are [outer, rows, classes], with either the classes or, as in segmentation, the rows next to each other.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, contiguous, differentiably, launcher, power_of_two, refuse_double_backward
from fusedml.kernels.pieces.softmax import LN_2, LOG2_E, finite_or_zero, softmax_step
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit
def _locate(rows, classes, CLASSES_LAST: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Returns this program's rows as flat indices, which of them exist, their logits' offsets, and the step from one
    class to the next and the number of classes, rounded in a way that tells the compiler how wide a load can be."""
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    outer = (tl.program_id(0) // tiles).to(tl.int64)
    row = (tl.program_id(0) % tiles).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    if CLASSES_LAST:
        classes = classes // ALIGNMENT * ALIGNMENT
        return outer * rows + row, row < rows, (outer * rows + row) * classes, 1, classes
    else:
        rows = tl.cast(rows // ALIGNMENT * ALIGNMENT, tl.int64)
        return outer * rows + row, row < rows, outer * rows * classes + row, rows, classes


@triton.jit
def _class_weights(weight_ptr, index, inside):
    if weight_ptr is None:
        return inside.to(tl.float32)
    else:
        return tl.load(weight_ptr + index, mask=inside, other=0.0).to(tl.float32)


# debug=True keeps the device assert.
@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"], debug=True)
def _cross_entropy_forward_kernel(logits_ptr, target_ptr, weight_ptr, loss_ptr, stats_ptr, rows, classes, ignore_index,
                                  smoothing, SMOOTHING: tl.constexpr, CLASSES_LAST: tl.constexpr,
                                  ALIGNMENT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr):
    row, exists, offset, step, classes = _locate(rows, classes, CLASSES_LAST, ALIGNMENT, BLOCK_ROWS)
    target = tl.load(target_ptr + row, mask=exists, other=0)
    known = (target >= 0) & (target < classes)
    tl.device_assert(known | (target == ignore_index), "cross_entropy: a target is outside the classes")
    counted = exists & known & (target != ignore_index)
    target_logit = tl.load(logits_ptr + offset + target * step, mask=counted, other=0.0).to(tl.float32)
    row_max = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    weighted_gaps = tl.zeros((BLOCK_ROWS,), tl.float32)
    weight_sum = tl.cast(0.0, tl.float32)

    for first in range(0, classes, BLOCK_CLASSES):
        column = first + tl.arange(0, BLOCK_CLASSES)[None, :]
        # Ignored rows, which in masked-language modelling are most of them, are never read.
        inside = counted[:, None] & (column < classes)
        logits = tl.load(logits_ptr + offset[:, None] + column * step, mask=inside, other=float("-inf")).to(tl.float32)
        _, _, row_max, row_sum = softmax_step(logits, 1.0, LOG2_E, row_max, row_sum)
        if SMOOTHING:
            weights = _class_weights(weight_ptr, column, column < classes)
            # Measured from the target's logit, so that an offset common to the row cancels before the sum.
            weighted_gaps += tl.sum(tl.where(inside, weights * (target_logit[:, None] - logits), 0.0), axis=1)
            weight_sum += tl.sum(weights)

    row_max, log2_sum = finite_or_zero(row_max), tl.log2(row_sum)
    total = (1.0 - smoothing) * _class_weights(weight_ptr, target, counted) + smoothing / classes * weight_sum
    loss = total * (row_max - target_logit + log2_sum * LN_2) + smoothing / classes * weighted_gaps
    tl.store(loss_ptr + row, tl.where(counted, loss, 0.0), mask=exists)
    tl.store(stats_ptr + 3 * row, row_max, mask=exists)
    tl.store(stats_ptr + 3 * row + 1, log2_sum, mask=exists)
    tl.store(stats_ptr + 3 * row + 2, total, mask=exists)


@triton.jit(do_not_specialize=["rows", "classes", "ignore_index"])
def _cross_entropy_backward_kernel(logits_ptr, target_ptr, weight_ptr, stats_ptr, grad_loss_ptr, grad_logits_ptr,
                                   rows, classes, ignore_index, smoothing, SMOOTHING: tl.constexpr,
                                   CLASSES_LAST: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
                                   BLOCK_CLASSES: tl.constexpr):
    row, exists, offset, step, classes = _locate(rows, classes, CLASSES_LAST, ALIGNMENT, BLOCK_ROWS)
    target = tl.load(target_ptr + row, mask=exists, other=-1)
    counted = (target >= 0) & (target < classes) & (target != ignore_index)
    # Masked, not multiplied by zero: the mean over no rows sends back an infinite gradient.
    grad_loss = tl.load(grad_loss_ptr + row, mask=counted, other=0.0)[:, None]
    row_max = tl.load(stats_ptr + 3 * row, mask=counted, other=0.0)[:, None]
    log2_sum = tl.load(stats_ptr + 3 * row + 1, mask=counted, other=0.0)[:, None]
    total = tl.load(stats_ptr + 3 * row + 2, mask=counted, other=0.0)[:, None]
    on_target = (1.0 - smoothing) * _class_weights(weight_ptr, target, counted)[:, None]

    for first in range(0, classes, BLOCK_CLASSES):
        column = first + tl.arange(0, BLOCK_CLASSES)[None, :]
        offsets = offset[:, None] + column * step
        logits = tl.load(logits_ptr + offsets, mask=counted[:, None] & (column < classes), other=0.0).to(tl.float32)
        spread = tl.where(column == target.to(tl.int32)[:, None], on_target, 0.0)
        if SMOOTHING:
            spread += smoothing / classes * _class_weights(weight_ptr, column, column < classes)
        grad_logits = (tl.exp2((logits - row_max) * LOG2_E - log2_sum) * total - spread) * grad_loss
        tl.store(grad_logits_ptr + offsets, grad_logits, mask=exists[:, None] & (column < classes))


@Tunable
def cross_entropy_settings(gpu: Gpu, classes: int, classes_last: bool, itemsize: int) -> Settings:
    block_classes = min(classes, 4096 if classes_last else 16)
    return {"BLOCK_ROWS": min(4096 // block_classes, 256), "BLOCK_CLASSES": block_classes, "num_warps": 8}


def _grid_and_arguments(logits: Tensor, ignore_index: int, smoothing: float) -> tuple[tuple[int], dict[str, Any]]:
    outer, rows, classes = logits.shape
    classes_last = logits.is_contiguous()
    settings = cross_entropy_settings(
        gpu_of(logits.device), classes=min(power_of_two(classes), 2**15), classes_last=classes_last,
        itemsize=logits.itemsize,
    )
    return (outer * ceil_div(rows, settings["BLOCK_ROWS"]),), {
        "rows": rows, "classes": classes, "ignore_index": ignore_index, "smoothing": smoothing,
        "SMOOTHING": smoothing > 0, "CLASSES_LAST": classes_last,
        "ALIGNMENT": math.gcd(classes if classes_last else rows, 8), **settings,
    }


def _forward_outputs(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[:2]
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty((*shape, 3), dtype=torch.float32)


@launcher(_forward_outputs)
def cross_entropy_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
) -> tuple[Tensor, Tensor]:
    loss, stats = _forward_outputs(logits)
    grid, shared = _grid_and_arguments(logits, ignore_index, smoothing)
    _cross_entropy_forward_kernel[grid](logits, target, weight, loss, stats, sanitize_overflow=False, **shared)
    return loss, stats


def _backward_output(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


@launcher(_backward_output)
def cross_entropy_backward(
    logits: Tensor, target: Tensor, weight: Tensor | None, stats: Tensor, grad_loss: Tensor, ignore_index: int,
    smoothing: float,
) -> Tensor:
    grad_logits = _backward_output(logits)
    grid, shared = _grid_and_arguments(logits, ignore_index, smoothing)
    _cross_entropy_backward_kernel[grid](logits, target, weight, stats, grad_loss, grad_logits, **shared)
    return grad_logits


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float,
    ) -> Tensor:
        loss, stats = cross_entropy_forward(logits, target, weight, ignore_index, smoothing)
        ctx.save_for_backward(logits, target, weight, stats)
        ctx.options = ignore_index, smoothing
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        logits, target, weight, stats = ctx.saved_tensors
        grad_logits = cross_entropy_backward(logits, target, weight, stats, grad_loss.contiguous(), *ctx.options)
        return grad_logits, None, None, None, None


def cross_entropy(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float) -> Tensor:
    """`logits` is [batch, classes, ...], and the result has the shape of `target`, [batch, ...]."""
    classes_last = logits.movedim(1, -1)
    if logits.ndim == 2 or classes_last.is_contiguous():
        rows = classes_last.contiguous().view(1, target.numel(), logits.shape[1])
    else:
        rows = logits.contiguous().flatten(2).transpose(1, 2)
    loss = differentiably(_CrossEntropy, rows, target.contiguous(), contiguous(weight), ignore_index, smoothing)
    return loss.view(target.shape)
