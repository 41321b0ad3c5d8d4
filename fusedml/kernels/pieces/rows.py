"""Tiles of a contiguous [rows, WIDTH] matrix, computed on in float32."""

import triton
import triton.language as tl


@triton.jit
def row_indices(tile, BLOCK_ROWS: tl.constexpr):
    """A tile's rows, as a column. 64-bit, because row * WIDTH passes 2**31 at ordinary batch sizes."""
    return tl.cast(tile, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]


@triton.jit
def load_tile(ptr, row, col, inside, WIDTH: tl.constexpr):
    return tl.load(ptr + row * WIDTH + col, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _load_for_each_row(ptr, col, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    # Loaded as [1, WIDTH], a vector is spread over the warps, and whole tiles then cross shared memory to match it.
    col = tl.broadcast_to(col, (ROWS, col.shape[1]))
    return tl.load(ptr + col, mask=col < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def add_row(x, ptr, col, WIDTH: tl.constexpr):
    """Adds a bias, if there is one, to each row."""
    if ptr is not None:
        x += _load_for_each_row(ptr, col, x.shape[0], WIDTH)
    return x


@triton.jit
def scale_by_row(x, ptr, col, WIDTH: tl.constexpr):
    """Multiplies each row by a weight, if there is one."""
    if ptr is not None:
        x *= _load_for_each_row(ptr, col, x.shape[0], WIDTH)
    return x


@triton.jit
def store_partial_sum(partial_ptr, index, tile, col, WIDTH: tl.constexpr):
    """Writes a tile's column sums to [index, program, :], for `sum_partials` to finish."""
    row = index * tl.num_programs(0) + tl.program_id(0).to(tl.int64)
    tl.store(partial_ptr + row * WIDTH + col, tl.sum(tile, axis=0, keep_dims=True), mask=col < WIDTH)
