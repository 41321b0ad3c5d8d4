"""One tile of hidden @ weight.T + bias."""

import triton
import triton.language as tl

from fusedml.kernels.settings import Settings


@triton.jit
def logits_tile(hidden_ptr, weight_ptr, bias_ptr, row, column, rows, classes,
                WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """Logits in float32. `row` is 64-bit, and what lies past either edge is finite and meaningless."""
    logits = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    feature = tl.arange(0, BLOCK_WIDTH)[None, :]
    hidden_ptrs = hidden_ptr + row[:, None] * WIDTH + feature
    weight_ptrs = weight_ptr + column.to(tl.int64)[:, None] * WIDTH + feature
    for first in range(0, WIDTH, BLOCK_WIDTH):
        inside = feature < WIDTH - first
        hidden = tl.load(hidden_ptrs + first, mask=inside & (row < rows)[:, None], other=0.0)
        weight = tl.load(weight_ptrs + first, mask=inside & (column < classes)[:, None], other=0.0)
        logits = tl.dot(hidden, tl.trans(weight), logits, input_precision=PRECISION)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + column, mask=column < classes, other=0.0).to(tl.float32)[None, :]
    return logits


def logits_tile_settings(itemsize: int) -> Settings:
    if itemsize == 2:
        return {"BLOCK_ROWS": 128, "BLOCK_CLASSES": 128, "BLOCK_WIDTH": 64, "num_warps": 8, "num_stages": 3}
    return {"BLOCK_ROWS": 64, "BLOCK_CLASSES": 64, "BLOCK_WIDTH": 32, "num_warps": 4, "num_stages": 3}
