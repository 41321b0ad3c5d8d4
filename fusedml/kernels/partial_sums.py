"""The second half of a sum over rows. Programs leave partial sums, and this adds them in a fixed order.

Float atomics would save the launch, but their order, and so the result's last bits, changes from run to run.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div


@triton.jit(do_not_specialize=["parts"])
def _sum_partials_kernel(partial_ptr, out_ptrs, parts, width,
                         BLOCK_PARTS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    col = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    index = tl.program_id(1)
    total = tl.zeros((BLOCK_PARTS, BLOCK_COLS), tl.float32)
    for first in range(0, parts, BLOCK_PARTS):
        part = first + tl.arange(0, BLOCK_PARTS)[:, None]
        row = index.to(tl.int64) * parts + part
        total += tl.load(partial_ptr + row * width + col, mask=(part < parts) & (col < width), other=0.0)
    column_sum = tl.sum(total, axis=0)
    for i in tl.static_range(len(out_ptrs)):
        if index == i:
            tl.store(out_ptrs[i] + col, column_sum, mask=col < width)


def sum_partials(partial: Tensor, outputs: Sequence[Tensor | None]) -> None:
    """outputs[i] = partial[i].sum(0), for a float32 `partial` of [len(outputs), parts, width]."""
    if all(output is None for output in outputs):
        return
    _, parts, width = partial.shape
    # Triton 3.6 cannot take None in a tuple, so a sum that nobody wants goes to a scratch row.
    outputs = [partial.new_empty(width) if output is None else output for output in outputs]
    # Tall, narrow tiles: there is little to read, so the time is the length of each program's chain of loads.
    block_cols = 32
    _sum_partials_kernel[(ceil_div(width, block_cols), len(outputs))](
        partial, tuple(outputs), parts, width, BLOCK_PARTS=128, BLOCK_COLS=block_cols,
    )
