"""Layer norm and its backward, on a float32 tile of whole rows that is zero past WIDTH.

`stats_ptr` is [rows, 2]: each row's mean and the reciprocal of its standard deviation.
"""

import triton
import triton.language as tl

from fusedml.kernels.pieces.rows import add_row, scale_by_row


@triton.jit
def _row_mean(x, WIDTH: tl.constexpr):
    # `/` is approximate on a GPU, and a constant row must centre to exactly zero: eps can be 1e-12.
    return tl.div_rn(tl.sum(x, axis=1, keep_dims=True), WIDTH * 1.0)


@triton.jit
def normalize(x, weight_ptr, bias_ptr, stats_ptr, eps, row, col, rows, WIDTH: tl.constexpr):
    mean = _row_mean(x, WIDTH)
    # The mean of what is left is the first sum's rounding error, which matters if the mean dwarfs the spread.
    mean += _row_mean(tl.where(col < WIDTH, x - mean, 0.0), WIDTH)
    centred = tl.where(col < WIDTH, x - mean, 0.0)
    inverse_std = tl.rsqrt(_row_mean(centred * centred, WIDTH) + eps)
    tl.store(stats_ptr + 2 * row, mean, mask=row < rows)
    tl.store(stats_ptr + 2 * row + 1, inverse_std, mask=row < rows)
    return add_row(scale_by_row(centred * inverse_std, weight_ptr, col, WIDTH), bias_ptr, col, WIDTH)


@triton.jit
def normalize_backward(grad_y, x, weight_ptr, stats_ptr, row, col, rows, WIDTH: tl.constexpr):
    """Returns the gradient of x, and each row's term in the gradient of the weight."""
    mean = tl.load(stats_ptr + 2 * row, mask=row < rows, other=0.0)
    inverse_std = tl.load(stats_ptr + 2 * row + 1, mask=row < rows, other=0.0)
    unit = tl.where(col < WIDTH, (x - mean) * inverse_std, 0.0)
    grad_unit = scale_by_row(grad_y, weight_ptr, col, WIDTH)
    projection = unit * _row_mean(grad_unit * unit, WIDTH) + _row_mean(grad_unit, WIDTH)
    return (grad_unit - projection) * inverse_std, grad_y * unit
