"""How programs share the work, and where each step's rows are.

A team takes one direction and one tile of sequences through every step, so teams never wait for each other. Its members
divide the hidden units, and meet after each step, because each needs all of the last h. Teams have several members
only if all programs fit on the GPU at once, which a cooperative launch then guarantees.

Matrices are [rows, directions, width], with a row for each step of each sequence. `schedule` is None for a dense batch.
For a packed one it holds each sequence's length, longest first, and then each step's first row.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, padded_for_dot
from fusedml.kernels.recurrence.cells import GATES, SAVED
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of

RUN_TIME_SIZES = ["steps", "batch", "step_stride", "sequence_stride", "members"]
# Up to here one multiprocessor streams all the weights in about the time that a meeting takes.
_MOST_UNITS_ALONE = 128


@triton.jit
def join_team(schedule_ptr, steps, batch, members, DIRECTIONS: tl.constexpr, BLOCK_BATCH: tl.constexpr):
    """Returns this program's team, place in it and direction, and its sequences, their lengths and the longest."""
    team, member = tl.program_id(0) // members, tl.program_id(0) % members
    first = team // DIRECTIONS * BLOCK_BATCH
    sequence = first + tl.arange(0, BLOCK_BATCH)[:, None]
    if schedule_ptr is None:
        length, longest = tl.where(sequence < batch, steps, 0), steps
    else:
        length = tl.load(schedule_ptr + sequence, mask=sequence < batch, other=0)
        longest = tl.load(schedule_ptr + first)
    return team, member, team % DIRECTIONS, sequence, length, longest


@triton.jit
def row_at(time, sequence, direction, schedule_ptr, steps, batch, step_stride, sequence_stride,
           DIRECTIONS: tl.constexpr):
    """Counted over rows and directions together."""
    if schedule_ptr is None:
        first = tl.cast(time, tl.int64) * step_stride
    else:
        first = tl.load(schedule_ptr + batch + tl.minimum(tl.maximum(time, 0), steps - 1)).to(tl.int64)
    return (first + sequence.to(tl.int64) * sequence_stride) * DIRECTIONS + direction


@triton.jit
def meet(arrivals_ptr, team, expected):
    """Waits until what the team has written so far can be read. `expected` counts its arrivals from the start."""
    tl.debug_barrier()
    if arrivals_ptr is not None:
        tl.atomic_add(arrivals_ptr + team, 1, sem="release", scope="gpu")
        while tl.atomic_add(arrivals_ptr + team, 0, sem="acquire", scope="gpu") < expected:
            pass
        tl.debug_barrier()


@triton.jit
def load_units(ptr, row, unit, inside, UNITS: tl.constexpr):
    """Zeros if there is no such matrix."""
    if ptr is None:
        return tl.zeros(inside.shape, tl.float32)
    else:
        return tl.load(ptr + row * UNITS + unit, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store_units(ptr, row, unit, inside, tile, UNITS: tl.constexpr):
    if ptr is not None:
        tl.store(ptr + row * UNITS + unit, tile, mask=inside)


@triton.jit
def load_gates(ptr, row, unit, inside, COUNT: tl.constexpr, UNITS: tl.constexpr):
    gates = (load_units(ptr, row * COUNT, unit, inside, UNITS),)
    for gate in tl.static_range(1, COUNT):
        gates += (load_units(ptr, row * COUNT + gate, unit, inside, UNITS),)
    return gates


@triton.jit
def store_gates(ptr, row, unit, inside, gates, UNITS: tl.constexpr):
    for gate in tl.static_range(len(gates)):
        store_units(ptr, row * len(gates) + gate, unit, inside, gates[gate], UNITS)


@Tunable
def recurrence_forward_settings(gpu: Gpu, units: int, sequences: int, itemsize: int) -> Settings:
    # Before sm_90 the compiler unrolls a product of eight slices, and then spills.
    depth = 64 if gpu.capability < 90 and units == 512 and itemsize == 2 and sequences < 64 else 128
    return _tile(units, sequences, min(units, depth // itemsize))


@Tunable
def recurrence_backward_settings(gpu: Gpu, units: int, sequences: int, itemsize: int) -> Settings:
    return _tile(units, sequences, min(units, 256 // itemsize))


def _tile(units: int, sequences: int, depth: int) -> Settings:
    """A program alone takes few sequences, so that there are many teams. A team's members take few units each."""
    if units <= _MOST_UNITS_ALONE:
        return {"BLOCK_BATCH": 16, "BLOCK_UNITS": min(units, 64), "BLOCK_DEPTH": depth, "num_warps": 8, "num_stages": 2}
    large = sequences == 64
    return {
        "BLOCK_BATCH": sequences, "BLOCK_UNITS": 32 if large else 16, "BLOCK_DEPTH": depth,
        "num_warps": 8 if large else 4, "num_stages": 3 if large else 4,
    }


def plan(
    tunable: Tunable, cell: str, weight: Tensor, schedule: Tensor | None, steps: int, batch: int, batch_first: bool,
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the arguments that both kernels end in."""
    (directions, _, units), gpu = weight.shape, gpu_of(weight.device)
    sequences = 16 if batch <= 16 else 32 if batch <= 128 else 64
    settings = tunable(gpu, units=padded_for_dot(units), sequences=sequences, itemsize=weight.itemsize)
    teams, unit_tiles = directions * ceil_div(batch, settings["BLOCK_BATCH"]), ceil_div(units, settings["BLOCK_UNITS"])
    room = 1 if units <= _MOST_UNITS_ALONE else max(gpu.multiprocessors // max(teams, 1), 1)
    members = ceil_div(unit_tiles, ceil_div(unit_tiles, room))
    return (teams * members,), {
        "arrivals_ptr": weight.new_zeros(teams, dtype=torch.int32) if members > 1 else None,
        "launch_cooperative_grid": members > 1, "members": members, "schedule_ptr": schedule, "steps": steps,
        "maxnreg": 255,  # or ptxas spills to make room for more programs, of which there are none
        "batch": batch, "step_stride": 1 if batch_first else batch, "sequence_stride": steps if batch_first else 1,
        "CELL": cell, "GATES": GATES[cell], "SAVED": SAVED[cell], "UNITS": units, "DIRECTIONS": directions,
        "PRECISION": dot_precision(weight.dtype), **settings,
    }
