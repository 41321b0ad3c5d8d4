"""The loss of each row: log-sum-exp less the (smoothed) target's logit.

A few thousand rows make too few tiles to fill a GPU, so the classes are split among programs too. Each
leaves four numbers a row in `partial`, [4, splits, rows], and a second kernel merges them.

Given `mixture`, [splits, rows, width], the same pass also sums the weight's rows by their terms of the softmax, as
attention sums values. That is the hidden states' gradient but for the target's term.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, launcher, padded_for_dot
from fusedml.kernels.linear_cross_entropy.logits import logits_tile_settings
from fusedml.kernels.pieces.product import add_bias, linear_tile, load_operand, store_result
from fusedml.kernels.pieces.softmax import LN_2, LOG2_E, finite_or_zero, softmax_step
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs

_MAX_SPLITS = 64
# Terms are at most 1, and in float16 those of a confident row's other classes would underflow.
_LIFT = tl.constexpr(2.0**15)


@triton.jit(do_not_specialize=["rows"])
def _logit_statistics_kernel(hidden_ptr, weight_ptr, bias_ptr, target_ptr, partial_ptr, mixture_ptr, rows, classes,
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
    if mixture_ptr is not None:
        col = tl.arange(0, BLOCK_WIDTH)
        hidden = load_operand(hidden_ptr, row, col, rows, WIDTH)
        mixture = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)

    for first in range(split * BLOCK_CLASSES, classes, splits * BLOCK_CLASSES):
        column = first + tl.arange(0, BLOCK_CLASSES)
        if mixture_ptr is None:
            logits = linear_tile(hidden_ptr, weight_ptr, bias_ptr, row, column, rows, classes,
                                 WIDTH, BLOCK_WIDTH, PRECISION)
        else:
            weight = load_operand(weight_ptr + tl.cast(first, tl.int64) * WIDTH, tl.arange(0, BLOCK_CLASSES), col,
                                  classes - first, WIDTH)
            logits = add_bias(tl.dot(hidden, tl.trans(weight), input_precision=PRECISION), bias_ptr, column, classes)
        is_target = column[None, :] == target[:, None]
        target_logit += tl.sum(tl.where(is_target, logits, 0.0), axis=1)
        if SMOOTHING:
            logit_sum += tl.sum(logits, axis=1)  # columns past the last class hold zeros
        logits = tl.where(column[None, :] < classes, logits, float("-inf"))
        terms, shrink, row_max, row_sum = softmax_step(logits, LOG2_E, 1.0, row_max, row_sum)
        if mixture_ptr is not None:
            terms = tl.where(is_target, 0.0, terms * _LIFT).to(weight.dtype)
            mixture = tl.dot(terms, weight, mixture * shrink[:, None], input_precision=PRECISION)

    if mixture_ptr is not None:
        store_result(mixture_ptr + tl.cast(split, tl.int64) * rows * WIDTH, row, col, rows, mixture * (1.0 / _LIFT),
                     WIDTH)
    plane = tl.cast(splits, tl.int64) * rows
    partial_ptrs = partial_ptr + tl.cast(split, tl.int64) * rows + row
    tl.store(partial_ptrs, row_max, mask=row < rows)
    tl.store(partial_ptrs + plane, row_sum, mask=row < rows)
    tl.store(partial_ptrs + 2 * plane, target_logit, mask=row < rows)
    tl.store(partial_ptrs + 3 * plane, logit_sum, mask=row < rows)


# debug=True keeps the device assert. It is here because a call in a matrix kernel would serialise its wgmma.
@triton.jit(do_not_specialize=["rows", "splits", "ignore_index"], debug=True)
def _merge_loss_kernel(partial_ptr, target_ptr, loss_ptr, log2_sum_ptr, mixing, weight_sum_ptr,
                       rows, classes, splits, ignore_index, smoothing, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
                       BLOCK_ROWS: tl.constexpr, BLOCK_SPLITS: tl.constexpr):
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

    if mixing is not None:
        mixture_ptr, weight_ptr, slope_ptr = mixing
        col = tl.arange(0, BLOCK_WIDTH)
        # Near certainty the target's own term all but cancels, which takes float32.
        target_row = load_operand(weight_ptr, tl.maximum(target, 0), col, classes, WIDTH).to(tl.float32)
        slope = (tl.exp2(target_logit * LOG2_E - log2_sum) - (1.0 - smoothing))[:, None] * target_row
        for each in range(splits):
            first = tl.cast(each, tl.int64) * rows
            share = tl.exp2(tl.load(partial_ptr + first + row, mask=row < rows, other=0.0) - log2_sum)
            slope += share[:, None] * load_operand(mixture_ptr + first * WIDTH, row, col, rows, WIDTH)
        if weight_sum_ptr is not None:
            slope -= smoothing / classes * tl.load(weight_sum_ptr + col, mask=col < WIDTH, other=0.0)[None, :]
        store_result(slope_ptr, row, col, rows, tl.where(ignored[:, None], 0.0, slope), WIDTH)


@Tunable
def linear_cross_entropy_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return logits_tile_settings(itemsize)


@Tunable
def logit_mixture_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    if gpu.capability == 90:
        return {"BLOCK_ROWS": 128, "BLOCK_CLASSES": 64, "num_warps": 8, "num_stages": 3}
    return {"BLOCK_ROWS": 64, "BLOCK_CLASSES": 32, "num_warps": 8, "num_stages": 2}


def _outputs(hidden: Tensor, mixes: bool, *_: Any) -> list[Tensor]:
    rows, width = hidden.shape
    return [hidden.new_empty(shape, dtype=torch.float32) for shape in ((rows,), (rows,), (rows, width if mixes else 0))]


@launcher(_outputs)
def linear_cross_entropy_forward(
    hidden: Tensor, mixes: bool, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int,
    smoothing: float,
) -> list[Tensor]:
    """Returns each row's loss and log-sum-exp and, if it `mixes`, that loss's gradient for the row's hidden state."""
    loss, log2_sum, slope = outputs = _outputs(hidden, mixes)
    (rows, width), classes, gpu = hidden.shape, weight.shape[0], gpu_of(hidden.device)
    if mixes:
        settings = logit_mixture_settings(gpu, width=width, itemsize=hidden.itemsize)
        settings = settings | {"BLOCK_WIDTH": padded_for_dot(width)}
    else:
        settings = linear_cross_entropy_forward_settings(gpu, width=width, itemsize=hidden.itemsize)
    row_tiles = ceil_div(rows, settings["BLOCK_ROWS"])
    tiles = row_tiles * ceil_div(classes, settings["BLOCK_CLASSES"])
    programs = persistent_programs(gpu, settings, tiles, registers=256 if mixes else 128)
    splits = min(max(programs // max(row_tiles, 1), 1), _MAX_SPLITS)
    partial, mixture = loss.new_empty((4, splits, rows)), loss.new_empty((splits, rows, width)) if mixes else None
    _logit_statistics_kernel[(row_tiles, splits)](
        hidden, weight, bias, target, partial, mixture, rows, classes,
        WIDTH=width, SMOOTHING=smoothing > 0, PRECISION=dot_precision(hidden.dtype), **settings,
    )
    weight_sum = weight.sum(0, dtype=torch.float32) if mixes and smoothing else None
    block_rows = 8 if mixes else 32
    _merge_loss_kernel[(ceil_div(rows, block_rows),)](
        partial, target, loss, log2_sum, (mixture, weight, slope) if mixes else None, weight_sum,
        rows, classes, splits, ignore_index, smoothing, WIDTH=width, BLOCK_WIDTH=padded_for_dot(width),
        BLOCK_ROWS=block_rows, BLOCK_SPLITS=_MAX_SPLITS, sanitize_overflow=False,
    )
    return outputs
