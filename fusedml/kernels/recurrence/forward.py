"""The time loop. Each step reads its own rows of `fed` and `carries`, and writes the next step's.

So those two are both how a team's members exchange h, and what backward needs: no buffer is ever overwritten.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.recurrence import cells, teams
from fusedml.kernels.recurrence.cells import step
from fusedml.kernels.recurrence.teams import join_team, load_gates, load_units, meet, row_at, store_gates, store_units


@triton.jit
def _recurrent_terms(fed_ptr, weight_ptr, row, active, first_unit, GATES: tl.constexpr, UNITS: tl.constexpr,
                     BLOCK_UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """fed @ weight.T for these units of every gate, as one product whose columns interleave the gates."""
    SLOTS: tl.constexpr = 1 if GATES == 1 else 4
    column = tl.arange(0, SLOTS * BLOCK_UNITS)[None, :]
    gate, unit = column % SLOTS, first_unit + column // SLOTS
    total = tl.zeros((row.shape[0], SLOTS * BLOCK_UNITS), tl.float32)
    for first in range(0, UNITS, BLOCK_DEPTH):
        depth = first + tl.arange(0, BLOCK_DEPTH)
        # Past L1, since other multiprocessors wrote it.
        fed = tl.load(fed_ptr + row * UNITS + depth[None, :], mask=active & (depth < UNITS)[None, :], other=0.0,
                      cache_modifier=".cg")
        weight = tl.load(weight_ptr + (gate * UNITS + unit) * UNITS + depth[:, None],
                         mask=(gate < GATES) & (unit < UNITS) & (depth < UNITS)[:, None], other=0.0)
        total = tl.dot(fed, weight, total, input_precision=PRECISION)
    if GATES == 1:
        return (total,)
    else:
        even, odd = tl.split(tl.reshape(total, (row.shape[0], BLOCK_UNITS, 2, 2)))
        first_gate, third_gate = tl.split(even)
        second_gate, fourth_gate = tl.split(odd)
        return first_gate, second_gate, third_gate, fourth_gate


@triton.jit
def _hand_on(h, carry, fed_ptr, carries_ptr, mask_ptr, row, state, unit, inside, UNITS: tl.constexpr):
    if mask_ptr is not None:
        h *= load_units(mask_ptr, state, unit, inside, UNITS)
    store_units(fed_ptr, row, unit, inside, h, UNITS)
    store_units(carries_ptr, row, unit, inside, carry, UNITS)


@triton.jit(do_not_specialize=teams.RUN_TIME_SIZES)
def _recurrence_forward_kernel(projected_ptr, weight_ptr, bias_ptr, first_h_ptr, first_carry_ptr, mask_ptr,
                               y_ptr, last_h_ptr, last_c_ptr, fed_ptr, carries_ptr, saved_ptr,
                               arrivals_ptr, schedule_ptr, steps, batch, step_stride, sequence_stride, members,
                               CELL: tl.constexpr, GATES: tl.constexpr, SAVED: tl.constexpr, UNITS: tl.constexpr,
                               DIRECTIONS: tl.constexpr, PRECISION: tl.constexpr, BLOCK_BATCH: tl.constexpr,
                               BLOCK_UNITS: tl.constexpr, BLOCK_DEPTH: tl.constexpr):
    team, member, direction, sequence, length, longest = join_team(schedule_ptr, steps, batch, members,
                                                                   DIRECTIONS, BLOCK_BATCH)
    state, onward = direction.to(tl.int64) * batch + sequence, 1 - 2 * direction
    weight_ptr += direction.to(tl.int64) * (GATES * UNITS * UNITS)
    row = row_at((length - 1) * direction, sequence, direction, schedule_ptr, steps, batch, step_stride,
                 sequence_stride, DIRECTIONS)
    for first_unit in range(member * BLOCK_UNITS, UNITS, members * BLOCK_UNITS):
        unit = first_unit + tl.arange(0, BLOCK_UNITS)[None, :]
        inside = (length > 0) & (unit < UNITS)
        _hand_on(load_units(first_h_ptr, state, unit, inside, UNITS),
                 load_units(first_carry_ptr, state, unit, inside, UNITS),
                 fed_ptr, carries_ptr, mask_ptr, row, state, unit, inside, UNITS)

    for count in range(longest):
        meet(arrivals_ptr, team, (count + 1) * members)
        time = direction * (longest - 1) + onward * count
        row = row_at(time, sequence, direction, schedule_ptr, steps, batch, step_stride, sequence_stride, DIRECTIONS)
        next_row = row_at(time + onward, sequence, direction, schedule_ptr, steps, batch, step_stride, sequence_stride,
                          DIRECTIONS)
        active, ends = time < length, time == (length - 1) * (1 - direction)
        for first_unit in range(member * BLOCK_UNITS, UNITS, members * BLOCK_UNITS):
            unit = first_unit + tl.arange(0, BLOCK_UNITS)[None, :]
            inside = active & (unit < UNITS)
            projected = load_gates(projected_ptr, row, unit, inside, GATES, UNITS)
            carry = load_units(carries_ptr, row, unit, inside, UNITS)
            recurrent = _recurrent_terms(fed_ptr, weight_ptr, row, active, first_unit, GATES, UNITS,
                                         BLOCK_UNITS, BLOCK_DEPTH, PRECISION)
            if bias_ptr is not None:
                bias = load_units(bias_ptr, direction + 0 * sequence, unit, inside, UNITS)
                recurrent = recurrent[0], recurrent[1], recurrent[2] + bias
            h, carry, saved = step(projected, recurrent, carry, CELL)

            _hand_on(h, carry, fed_ptr, carries_ptr, mask_ptr, next_row, state, unit, inside & ~ends, UNITS)
            store_units(y_ptr, row, unit, inside, h, UNITS)
            store_gates(saved_ptr, row, unit, inside, saved, UNITS)
            store_units(last_h_ptr, state, unit, inside & ends, h, UNITS)
            store_units(last_c_ptr, state, unit, inside & ends, carry, UNITS)


def _outputs(projected: Tensor, weight: Tensor, cell: str, batch: int, saves: bool, *_: Any) -> list[Tensor]:
    (rows, directions, _gates), units = projected.shape, weight.shape[2]
    y, fed = (projected.new_empty((rows, directions, units)) for _ in range(2))
    last_h = projected.new_empty((directions, batch, units))
    last_c = projected.new_empty((directions, batch, units if cell == "lstm" else 0))
    carries = projected.new_empty((rows, directions, units if cells.GATES[cell] > 1 else 0), dtype=torch.float32)
    saved = projected.new_empty((rows, directions, cells.SAVED[cell] * units if saves else 0))
    return [y, last_h, last_c, fed, carries, saved]


@launcher(_outputs)
def recurrence_forward(
    projected: Tensor, weight: Tensor, cell: str, batch: int, saves: bool, bias: Tensor | None, first_h: Tensor | None,
    first_c: Tensor | None, mask: Tensor | None, schedule: Tensor | None, steps: int, batch_first: bool,
) -> list[Tensor]:
    outputs = _outputs(projected, weight, cell, batch, saves)
    grid, shared = teams.plan(teams.recurrence_forward_settings, cell, weight, schedule, steps, batch, batch_first)
    _recurrence_forward_kernel[grid](
        projected, weight, bias, first_h, first_h if cell == "gru" else first_c, mask,
        *(output if output.shape[2] else None for output in outputs), **shared,
    )
    return outputs
