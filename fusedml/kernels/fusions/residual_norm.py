"""layer_norm(dropout(product + bias) + residual), at the end of a product's kernel and the start of its backward.

A product lies in the tensor cores' layout and fills half the registers, so normalizing it there spills. Instead a
program writes it, which backward needs anyway, and reads it back from L2 a strip of rows at a time. Backward does the
reverse. The barriers are there because other threads of the program read what one wrote.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.pieces.add_norm import add_norm, add_norm_backward
from fusedml.kernels.pieces.product import store_result


@triton.jit
def finish_with_norm(product, product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, norm_bias_ptr, seed_ptr,
                     y_ptr, stats_ptr, row, rows, eps, dropout_p, WIDTH: tl.constexpr, STRIP: tl.constexpr):
    store_result(product_ptr, row, tl.arange(0, product.shape[1]), rows, product, WIDTH)
    tl.debug_barrier()
    STRIPS: tl.constexpr = product.shape[0] // STRIP
    for strip in range(STRIPS):
        add_norm(product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, norm_bias_ptr, seed_ptr, y_ptr, None, stats_ptr,
                 tl.program_id(0) * STRIPS + strip, rows, eps, dropout_p, WIDTH, STRIP, product.shape[1])


@triton.jit
def begin_with_norm(grad_y_ptr, product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, seed_ptr, stats_ptr,
                    grad_product_ptr, grad_residual_ptr, partial_ptr, rows, dropout_p,
                    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr, STRIP: tl.constexpr):
    first_strip = tl.program_id(0) * (BLOCK_ROWS // STRIP)
    add_norm_backward(grad_y_ptr, None, product_ptr, bias_ptr, residual_ptr, norm_weight_ptr, seed_ptr, stats_ptr,
                      grad_product_ptr, grad_residual_ptr, partial_ptr, first_strip, first_strip + BLOCK_ROWS // STRIP,
                      1, rows, dropout_p, WIDTH, STRIP, BLOCK_COLS)
    tl.debug_barrier()


def forward_outputs(residual: Tensor, weight: Tensor, out_dtype: torch.dtype, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """y, the product and the statistics."""
    stats = residual.new_empty((residual.shape[0], 2), dtype=torch.float32)
    return torch.empty_like(residual, dtype=out_dtype), weight.new_empty(residual.shape), stats
