"""The second half of a sum over rows. Programs leave partial sums, and this adds them in a fixed order.

Float atomics would save the launch, but their order, and so the result's last bits, changes from run to run.
"""

from collections.abc import Iterable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div


@triton.jit(do_not_specialize=["parts"])
def _sum_partials_kernel(partial_ptrs, out_ptrs, widths, parts, BLOCK_PARTS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    col = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    for i in tl.static_range(len(out_ptrs)):
        if (tl.program_id(1) == i) & (tl.program_id(0) * BLOCK_COLS < widths[i]):
            total = tl.zeros((BLOCK_PARTS, BLOCK_COLS), tl.float32)
            for first in range(0, parts, BLOCK_PARTS):
                part = tl.cast(first, tl.int64) + tl.arange(0, BLOCK_PARTS)[:, None]
                inside = (part < parts) & (col < widths[i])
                total += tl.load(partial_ptrs[i] + part * widths[i] + col, mask=inside, other=0.0)
            tl.store(out_ptrs[i] + col, tl.sum(total, axis=0), mask=col < widths[i])


def sum_partials(partials: Iterable[Tensor], outputs: Sequence[Tensor | None]) -> None:
    """outputs[i] = partials[i].sum(0) where it is wanted. Each partial is float32 [parts, its own width]."""
    wanted = [pair for pair in zip(partials, outputs, strict=True) if pair[1] is not None]
    if not wanted:
        return
    sources, sums = zip(*wanted, strict=True)
    widths = tuple(source.shape[1] for source in sources)
    # Tall, narrow tiles: there is little to read, so the time is the length of each program's chain of loads.
    block_cols = 32
    _sum_partials_kernel[(ceil_div(max(widths), block_cols), len(sums))](
        sources, sums, widths, sources[0].shape[0], BLOCK_PARTS=128, BLOCK_COLS=block_cols,
    )
