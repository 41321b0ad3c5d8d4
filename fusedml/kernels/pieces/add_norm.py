"""layer_norm(dropout(x + input_bias) + residual) on tiles of whole rows, from memory to memory.

Backward redoes the sum from x and the residual: reading one more matrix there costs what writing the sum in forward
would, and the sum is never rounded to half precision.
"""

import triton
import triton.language as tl

from fusedml.kernels.pieces.dropout import drop_in_rows
from fusedml.kernels.pieces.normalize import normalize, normalize_backward
from fusedml.kernels.pieces.rows import add_row, load_tile, row_indices, store_partial_sum


@triton.jit
def _sum_inputs(x_ptr, input_bias_ptr, residual_ptr, seed_ptr, dropout_p, row, col, inside, WIDTH: tl.constexpr):
    total = add_row(load_tile(x_ptr, row, col, inside, WIDTH), input_bias_ptr, col, WIDTH)
    total = drop_in_rows(total, seed_ptr, dropout_p, row, col)
    if residual_ptr is not None:
        total += load_tile(residual_ptr, row, col, inside, WIDTH)
    return total


@triton.jit
def add_norm(x_ptr, input_bias_ptr, residual_ptr, weight_ptr, bias_ptr, seed_ptr, y_ptr, total_ptr, stats_ptr,
             tile, rows, eps, dropout_p, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    row, col = row_indices(tile, BLOCK_ROWS), tl.arange(0, BLOCK_COLS)[None, :]
    inside = (row < rows) & (col < WIDTH)
    total = _sum_inputs(x_ptr, input_bias_ptr, residual_ptr, seed_ptr, dropout_p, row, col, inside, WIDTH)
    if total_ptr is not None:
        tl.store(total_ptr + row * WIDTH + col, total, mask=inside)
    y = normalize(total, weight_ptr, bias_ptr, stats_ptr, eps, row, col, rows, WIDTH)
    tl.store(y_ptr + row * WIDTH + col, y, mask=inside)


@triton.jit
def add_norm_backward(grad_y_ptr, grad_total_ptr, x_ptr, input_bias_ptr, residual_ptr, weight_ptr, seed_ptr, stats_ptr,
                      grad_x_ptr, grad_residual_ptr, partial_ptr, first_tile, end_tile, tile_step, rows, dropout_p,
                      WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    """Takes a range of tiles, and leaves this program's partial sums for the weight, the bias and the input bias."""
    col = tl.arange(0, BLOCK_COLS)[None, :]
    # Whole tiles, so that threads exchange their sums once, after the loop.
    grad_input_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    grad_weight = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)

    for tile in range(first_tile, end_tile, tile_step):
        row = row_indices(tile, BLOCK_ROWS)
        inside = (row < rows) & (col < WIDTH)
        grad_y = load_tile(grad_y_ptr, row, col, inside, WIDTH)
        total = _sum_inputs(x_ptr, input_bias_ptr, residual_ptr, seed_ptr, dropout_p, row, col, inside, WIDTH)
        grad_total, weight_terms = normalize_backward(grad_y, total, weight_ptr, stats_ptr, row, col, rows, WIDTH)
        if grad_total_ptr is not None:
            grad_total += load_tile(grad_total_ptr, row, col, inside, WIDTH)
        grad_x = drop_in_rows(grad_total, seed_ptr, dropout_p, row, col)
        tl.store(grad_x_ptr + row * WIDTH + col, grad_x, mask=inside)
        if residual_ptr is not None:
            tl.store(grad_residual_ptr + row * WIDTH + col, grad_total, mask=inside)
        if input_bias_ptr is not None:
            grad_input_bias += grad_x
        grad_weight += weight_terms
        grad_bias += grad_y

    store_partial_sum(partial_ptr, 0, grad_weight, col, WIDTH)
    store_partial_sum(partial_ptr, 1, grad_bias, col, WIDTH)
    if input_bias_ptr is not None:
        store_partial_sum(partial_ptr, 2, grad_input_bias, col, WIDTH)
