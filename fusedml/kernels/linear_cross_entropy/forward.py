"""The loss of each row: log-sum-exp less the (smoothed) target's logit.

A few thousand rows make too few tiles to fill a GPU, so the classes are split among programs too. Each
leaves four numbers a row in `partial`, [4, splits, rows], and a second kernel merges them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, launcher
from fusedml.kernels.linear_cross_entropy.logits import logits_tile, logits_tile_settings
from fusedml.kernels.pieces.softmax import LN_2, LOG2_E, finite_or_zero, softmax_step
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs

_MAX_SPLITS = 64


@triton.jit(do_not_specialize=["rows"])
def _logit_statistics_kernel(hidden_ptr, weight_ptr, bias_ptr, target_ptr, partial_ptr, rows, classes,
                             WIDTH: tl.constexpr, SMOOTHING: tl.constexpr, PRECISION: tl.constexpr,
                             BLOCK_ROWS: tl.constexpr, BLOCK_CLASSES: tl.constexpr,
                             BLOCK_WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    target = tl.load(target_ptr + row, mask=row < rows, other=-1).to(tl.int32)
    row_max = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    target_logit = tl.zeros((BLOCK_ROWS,), tl.float32)
    logit_sum = tl.zeros((BLOCK_ROWS,), tl.float32)

    for first in range(split * BLOCK_CLASSES, classes, splits * BLOCK_CLASSES):
        column = first + tl.arange(0, BLOCK_CLASSES)
        logits = logits_tile(hidden_ptr, weight_ptr, bias_ptr, row, column, rows, classes,
                             WIDTH, BLOCK_WIDTH, PRECISION)
        target_logit += tl.sum(tl.where(column[None, :] == target[:, None], logits, 0.0), axis=1)
        if SMOOTHING:
            logit_sum += tl.sum(logits, axis=1)  # columns past the last class hold zeros
        logits = tl.where(column[None, :] < classes, logits, float("-inf"))
        _, _, row_max, row_sum = softmax_step(logits, LOG2_E, 1.0, row_max, row_sum)

    plane = tl.cast(splits, tl.int64) * rows
    partial_ptrs = partial_ptr + tl.cast(split, tl.int64) * rows + row
    tl.store(partial_ptrs, row_max, mask=row < rows)
    tl.store(partial_ptrs + plane, row_sum, mask=row < rows)
    tl.store(partial_ptrs + 2 * plane, target_logit, mask=row < rows)
    tl.store(partial_ptrs + 3 * plane, logit_sum, mask=row < rows)


# debug=True keeps the device assert. It is here because a call in a matrix kernel would serialise its wgmma.
@triton.jit(do_not_specialize=["rows", "splits", "ignore_index"], debug=True)
def _merge_loss_kernel(partial_ptr, target_ptr, loss_ptr, log2_sum_ptr, rows, classes, splits, ignore_index,
                       smoothing, BLOCK_ROWS: tl.constexpr, BLOCK_SPLITS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    split = tl.arange(0, BLOCK_SPLITS).to(tl.int64)[:, None]
    inside = (split < splits) & (row < rows)[None, :]
    plane = tl.cast(splits, tl.int64) * rows
    partial_ptrs = partial_ptr + split * rows + row[None, :]

    split_max = tl.load(partial_ptrs, mask=inside, other=float("-inf"))
    shift = finite_or_zero(tl.max(split_max, axis=0))
    split_sum = tl.load(partial_ptrs + plane, mask=inside, other=0.0)
    log2_sum = shift + tl.log2(tl.sum(split_sum * tl.exp2(split_max - shift[None, :]), axis=0))
    target_logit = tl.sum(tl.load(partial_ptrs + 2 * plane, mask=inside, other=0.0), axis=0)
    logit_sum = tl.sum(tl.load(partial_ptrs + 3 * plane, mask=inside, other=0.0), axis=0)
    loss = log2_sum * LN_2 - (1.0 - smoothing) * target_logit - smoothing * logit_sum / classes

    target = tl.load(target_ptr + row, mask=row < rows, other=0)
    ignored = target == ignore_index
    tl.device_assert(ignored | ((target >= 0) & (target < classes)),
                     "linear_cross_entropy: a target is outside the classes")
    tl.store(loss_ptr + row, tl.where(ignored, 0.0, loss), mask=row < rows)
    tl.store(log2_sum_ptr + row, log2_sum, mask=row < rows)


@Tunable
def linear_cross_entropy_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return logits_tile_settings(itemsize)


def _outputs(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, dtype=torch.float32), hidden.new_empty(rows, dtype=torch.float32)


@launcher(_outputs)
def linear_cross_entropy_forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, smoothing: float,
) -> tuple[Tensor, Tensor]:
    loss, log2_sum = _outputs(hidden)
    (rows, width), classes = hidden.shape, weight.shape[0]
    gpu = gpu_of(hidden.device)
    settings = linear_cross_entropy_forward_settings(gpu, width=width, itemsize=hidden.itemsize)
    row_tiles = ceil_div(rows, settings["BLOCK_ROWS"])
    programs = persistent_programs(gpu, settings, row_tiles * ceil_div(classes, settings["BLOCK_CLASSES"]))
    splits = min(max(programs // max(row_tiles, 1), 1), _MAX_SPLITS)
    partial = loss.new_empty((4, splits, rows))
    _logit_statistics_kernel[(row_tiles, splits)](
        hidden, weight, bias, target, partial, rows, classes,
        WIDTH=width, SMOOTHING=smoothing > 0, PRECISION=dot_precision(hidden.dtype), **settings,
    )
    block_rows = 32
    _merge_loss_kernel[(ceil_div(rows, block_rows),)](
        partial, target, loss, log2_sum, rows, classes, splits, ignore_index, smoothing,
        BLOCK_ROWS=block_rows, BLOCK_SPLITS=_MAX_SPLITS, sanitize_overflow=False,
    )
    return loss, log2_sum
