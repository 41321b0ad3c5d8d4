"""out[i] = the sum of the rows whose key is i, with no atomics: the gradient of a table lookup.

Sorting the keys turns each output row into one run of inputs. Runs are very uneven (an eighth of a batch is
[MASK], and all of it may have one token type), so a first pass sums every chunk of CHUNK sorted rows that
lies within a run. An output row is then its run's two ragged ends plus those chunk sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, power_of_two
from fusedml.kernels.pieces.rows import load_tile

_CHUNK = 64


@triton.jit
def _sum_range(source_ptr, order_ptr, start, end, rows, col, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Sums source[start:end] or, given an order, source[order[start:end] % rows]."""
    total = tl.zeros((BLOCK_ROWS, col.shape[1]), tl.float32)
    for first in range(start, end, BLOCK_ROWS):
        row = tl.cast(first, tl.int64) + tl.arange(0, BLOCK_ROWS)[:, None]
        wanted = row < end
        if order_ptr is not None:
            row = (tl.load(order_ptr + row, mask=wanted, other=0).to(tl.int32) % rows).to(tl.int64)
        total += load_tile(source_ptr, row, col, wanted & (col < WIDTH), WIDTH)
    return total


@triton.jit(do_not_specialize=["rows"])
def _chunk_sum_kernel(source_ptr, sorted_keys_ptr, order_ptr, chunk_sums_ptr, rows, WIDTH: tl.constexpr,
                      CHUNK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    chunk = tl.program_id(0)
    col = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    start = chunk * CHUNK
    if tl.load(sorted_keys_ptr + start) == tl.load(sorted_keys_ptr + start + CHUNK - 1):
        total = _sum_range(source_ptr, order_ptr, start, start + CHUNK, rows, col, WIDTH, BLOCK_ROWS)
        tl.store(chunk_sums_ptr + chunk.to(tl.int64) * WIDTH + col, tl.sum(total, axis=0, keep_dims=True),
                 mask=col < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _run_sum_kernel(source_ptr, bounds_ptr, order_ptr, chunk_sums_ptr, out_ptr, rows, WIDTH: tl.constexpr,
                    CHUNK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    key = tl.program_id(0)
    col = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    start, end = tl.load(bounds_ptr + key), tl.load(bounds_ptr + key + 1)
    first_chunk, end_chunk = tl.cdiv(start, CHUNK), end // CHUNK
    head_end = tl.minimum(first_chunk * CHUNK, end)
    tail_start = tl.maximum(end_chunk * CHUNK, head_end)

    total = _sum_range(source_ptr, order_ptr, start, head_end, rows, col, WIDTH, BLOCK_ROWS)
    total += _sum_range(chunk_sums_ptr, None, first_chunk, end_chunk, rows, col, WIDTH, BLOCK_ROWS)
    total += _sum_range(source_ptr, order_ptr, tail_start, end, rows, col, WIDTH, BLOCK_ROWS)
    tl.store(out_ptr + key.to(tl.int64) * WIDTH + col, tl.sum(total, axis=0, keep_dims=True),
             mask=col < WIDTH)


def index_sum(source: Tensor, keys: Tensor, out: Tensor) -> None:
    """Fills all of `out`. `keys` is int32 [lookups, rows]: a row of `source` counts once for each lookup.

    A key outside `out` is left out.
    """
    rows, width = source.shape
    sorted_keys, order = keys.flatten().sort(stable=True)
    every_key = torch.arange(len(out) + 1, dtype=torch.int32, device=keys.device)
    bounds = torch.searchsorted(sorted_keys, every_key, out_int32=True)
    chunk_sums = source.new_empty((len(order) // _CHUNK, width), dtype=torch.float32)

    # One warp a program: most runs hold no row or one, so what counts is how many are in flight.
    block_cols = min(power_of_two(width), 256)
    tile = {"WIDTH": width, "CHUNK": _CHUNK, "BLOCK_ROWS": 2, "BLOCK_COLS": block_cols, "num_warps": 1}
    strips = ceil_div(width, block_cols)
    _chunk_sum_kernel[(len(chunk_sums), strips)](source, sorted_keys, order, chunk_sums, rows, **tile)
    _run_sum_kernel[(len(out), strips)](source, bounds, order, chunk_sums, out, rows, **tile)
