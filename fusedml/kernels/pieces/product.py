"""Tiles of a linear layer's product. `row` and `column` are vectors of indices, and `row` is 64-bit."""

import triton
import triton.language as tl


@triton.jit
def load_operand(ptr, row, column, rows, COLUMNS: tl.constexpr):
    """A tile of a contiguous [rows, COLUMNS] matrix in its own dtype, with zeros past either edge."""
    inside = (row < rows)[:, None] & (column < COLUMNS)[None, :]
    return tl.load(ptr + row[:, None] * COLUMNS + column[None, :], mask=inside, other=0.0)


@triton.jit
def store_result(ptr, row, column, rows, tile, COLUMNS: tl.constexpr):
    inside = (row < rows)[:, None] & (column < COLUMNS)[None, :]
    tl.store(ptr + row[:, None] * COLUMNS + column[None, :], tile, mask=inside)


@triton.jit
def add_bias(tile, bias_ptr, column, columns):
    if bias_ptr is not None:
        tile += tl.load(bias_ptr + column, mask=column < columns, other=0.0).to(tl.float32)[None, :]
    return tile


@triton.jit
def linear_tile(x_ptr, weight_ptr, bias_ptr, row, column, rows, columns,
                FEATURES: tl.constexpr, BLOCK_FEATURES: tl.constexpr, PRECISION: tl.constexpr):
    """x @ weight.T + bias in float32, with x rounded to the weight's dtype. Columns past the edge hold zeros."""
    product = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for first in range(0, FEATURES, BLOCK_FEATURES):
        feature = first + tl.arange(0, BLOCK_FEATURES)
        x = load_operand(x_ptr, row, feature, rows, FEATURES)
        weight = load_operand(weight_ptr, column.to(tl.int64), feature, columns, FEATURES)
        product = tl.dot(x.to(weight.dtype), tl.trans(weight), product, input_precision=PRECISION)
    return add_bias(product, bias_ptr, column, columns)
