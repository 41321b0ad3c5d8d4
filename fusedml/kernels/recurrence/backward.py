"""The time loop in reverse. A step's gradient for h comes from the later step's gates, which the team has written."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.recurrence import cells, teams
from fusedml.kernels.recurrence.cells import step_backward
from fusedml.kernels.recurrence.teams import join_team, load_gates, load_units, meet, row_at, store_gates, store_units


@triton.jit
def _through_weight(grad_recurrent_ptr, weight_ptr, mask_ptr, row, wanted, state, unit, GATES: tl.constexpr,
                    UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """The gradient of the h that was fed to these rows."""
    total = tl.zeros((row.shape[0], unit.shape[1]), tl.float32)
    for first in range(0, GATES * UNITS, BLOCK_DEPTH):
        depth = first + tl.arange(0, BLOCK_DEPTH)
        # Past L1, since other multiprocessors wrote it.
        grad = tl.load(grad_recurrent_ptr + row * (GATES * UNITS) + depth[None, :],
                       mask=wanted & (depth < GATES * UNITS)[None, :], other=0.0, cache_modifier=".cg")
        weight = tl.load(weight_ptr + depth[:, None] * UNITS + unit,
                         mask=(depth < GATES * UNITS)[:, None] & (unit < UNITS), other=0.0)
        total = tl.dot(grad, weight, total, input_precision=PRECISION)
    if mask_ptr is not None:
        total *= load_units(mask_ptr, state, unit, wanted & (unit < UNITS), UNITS)
    return total


@triton.jit(do_not_specialize=teams.RUN_TIME_SIZES)
def _recurrence_backward_kernel(grad_y_ptr, grad_last_h_ptr, grad_last_c_ptr, weight_ptr, mask_ptr, carries_ptr,
                                saved_ptr, grad_projected_ptr, grad_recurrent_ptr, grad_first_h_ptr, grad_carry_ptr,
                                arrivals_ptr, schedule_ptr, steps, batch, step_stride, sequence_stride, members,
                                CELL: tl.constexpr, GATES: tl.constexpr, SAVED: tl.constexpr, UNITS: tl.constexpr,
                                DIRECTIONS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_BATCH: tl.constexpr,
                                BLOCK_UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr):
    team, member, direction, sequence, length, longest = join_team(schedule_ptr, steps, batch, members,
                                                                   DIRECTIONS, BLOCK_BATCH)
    state, onward = direction.to(tl.int64) * batch + sequence, 1 - 2 * direction
    weight_ptr += direction.to(tl.int64) * (GATES * UNITS * UNITS)

    for count in range(longest):
        time = (1 - direction) * (longest - 1) - onward * count
        row = row_at(time, sequence, direction, schedule_ptr, steps, batch, step_stride, sequence_stride, DIRECTIONS)
        next_row = row_at(time + onward, sequence, direction, schedule_ptr, steps, batch, step_stride, sequence_stride,
                          DIRECTIONS)
        active, ends = time < length, time == (length - 1) * (1 - direction)
        for first_unit in range(member * BLOCK_UNITS, UNITS, members * BLOCK_UNITS):
            unit = first_unit + tl.arange(0, BLOCK_UNITS)[None, :]
            inside = active & (unit < UNITS)
            saved = load_gates(saved_ptr, row, unit, inside, SAVED, UNITS)
            carry = load_units(carries_ptr, row, unit, inside, UNITS)
            grad_h = load_units(grad_y_ptr, row, unit, inside, UNITS)
            grad_h += load_units(grad_last_h_ptr, state, unit, inside & ends, UNITS)
            grad_carry = load_units(grad_carry_ptr, state, unit, inside & ~ends, UNITS)
            grad_carry += load_units(grad_last_c_ptr, state, unit, inside & ends, UNITS)
            grad_h += _through_weight(grad_recurrent_ptr, weight_ptr, mask_ptr, next_row, active & ~ends, state, unit,
                                      GATES, UNITS, BLOCK_DEPTH, PRECISION)

            grad_projected, grad_recurrent, grad_carry = step_backward(grad_h, grad_carry, saved, carry, CELL)
            store_gates(grad_recurrent_ptr, row, unit, inside, grad_recurrent, UNITS)
            store_gates(grad_projected_ptr, row, unit, inside, grad_projected, UNITS)
            store_units(grad_carry_ptr, state, unit, inside, grad_carry, UNITS)
        meet(arrivals_ptr, team, (count + 1) * members)

    if grad_first_h_ptr is not None:
        row = row_at((length - 1) * direction, sequence, direction, schedule_ptr, steps, batch, step_stride,
                     sequence_stride, DIRECTIONS)
        for first_unit in range(member * BLOCK_UNITS, UNITS, members * BLOCK_UNITS):
            unit = first_unit + tl.arange(0, BLOCK_UNITS)[None, :]
            inside = (length > 0) & (unit < UNITS)
            grad_h = _through_weight(grad_recurrent_ptr, weight_ptr, mask_ptr, row, length > 0, state, unit,
                                     GATES, UNITS, BLOCK_DEPTH, PRECISION)
            if CELL == "gru":
                grad_h += load_units(grad_carry_ptr, state, unit, inside, UNITS)
            store_units(grad_first_h_ptr, state, unit, inside, grad_h, UNITS)


def _outputs(grad_y: Tensor, grad_last_h: Tensor, cell: str, learns_first_h: bool, *_: Any) -> list[Tensor]:
    (rows, directions, units), batch, gates = grad_y.shape, grad_last_h.shape[1], cells.GATES[cell]
    # Only a GRU treats its two terms differently, so the others have one gradient for both.
    grads = [grad_y.new_empty((rows, directions, width)) for width in (gates * units * (cell == "gru"), gates * units)]
    widths = units * learns_first_h, units * (gates > 1)
    return grads + [grad_y.new_empty((directions, batch, width), dtype=torch.float32) for width in widths]


@launcher(_outputs)
def recurrence_backward(
    grad_y: Tensor, grad_last_h: Tensor, cell: str, learns_first_h: bool, grad_last_c: Tensor, weight: Tensor,
    mask: Tensor | None, carries: Tensor, saved: Tensor, schedule: Tensor | None, steps: int, batch_first: bool,
) -> list[Tensor]:
    """The gradients of the projected term, the recurrent term, the first h and the first carry."""
    outputs, batch = _outputs(grad_y, grad_last_h, cell, learns_first_h), grad_last_h.shape[1]
    grid, shared = teams.plan(teams.recurrence_backward_settings, cell, weight, schedule, steps, batch, batch_first)
    tensors = grad_y, grad_last_h, grad_last_c, weight, mask, carries, saved, *outputs
    present = [each if each is not None and each.shape[2] else None for each in tensors]
    _recurrence_backward_kernel[grid](*present, **shared)
    return outputs
