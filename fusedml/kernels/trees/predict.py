"""The sum of each row's leaves over a forest, for each output.

`links` is int32 [nodes, 3]: 4 * feature + 2 * is categorical + missing goes left, and the two children. A leaf is its
own children. `values` holds thresholds and leaves, and `sets` the categories that go right, as bits in [nodes, 8].

Leaves are added to the base margin one by one in float32, as in training, where each tree made up for the roundings
before it. In any other order, one huge target leaves its rounding error in every row's prediction.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import ceil_div, launcher


@triton.jit(do_not_specialize=["rows", "outputs", "trees"])
def _forest_kernel(x_ptr, links_ptr, values_ptr, sets_ptr, roots_ptr, depths_ptr, sums_ptr, base, rows, outputs,
                   trees, row_stride, feature_stride, BLOCK_ROWS: tl.constexpr, BLOCK_TREES: tl.constexpr):
    output = tl.program_id(0) % outputs
    row = (tl.program_id(0) // outputs).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    x_ptr += tl.minimum(row, rows - 1) * row_stride
    total = tl.zeros((BLOCK_ROWS, 1), tl.float32) + base
    # Several trees at once, since each step waits on three loads in a chain.
    for first in range(0, trees, BLOCK_TREES):
        tree = first + tl.arange(0, BLOCK_TREES)[None, :]
        node = tl.load(roots_ptr + output * trees + tree, mask=tree < trees, other=0)
        node = tl.broadcast_to(node, (BLOCK_ROWS, BLOCK_TREES))
        for _ in range(tl.max(tl.load(depths_ptr + output * trees + tree, mask=tree < trees, other=0))):
            test = tl.load(links_ptr + 3 * node)
            value = tl.load(x_ptr + (test >> 2).to(tl.int64) * feature_stride)
            right = value >= tl.load(values_ptr + node)
            if sets_ptr is not None:
                by_set, known = (test & 2) != 0, (value >= 0.0) & (value < 256.0)
                category = tl.where(known, value, 0.0).to(tl.int32)
                word = tl.load(sets_ptr + 8 * node.to(tl.int64) + (category >> 5), mask=by_set & known, other=0)
                right = tl.where(by_set, (word >> (category & 31) & 1) != 0, right)
            right = tl.where(value == value, right, (test & 1) == 0)
            node = tl.load(links_ptr + 3 * node + 1 + right.to(tl.int32))
        leaves = tl.where(tree < trees, tl.load(values_ptr + node), 0.0)
        for i in tl.static_range(BLOCK_TREES):
            total += tl.sum(tl.where(tree == first + i, leaves, 0.0), axis=1, keep_dims=True)
    tl.store(sums_ptr + row * outputs + output, total, mask=row < rows)


def _output(x: Tensor, roots: Tensor, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], roots.shape[0]))


@launcher(_output)
def forest_sums(
    x: Tensor, roots: Tensor, depths: Tensor, links: Tensor, values: Tensor, sets: Tensor | None, base: float
) -> Tensor:
    """`roots` and `depths` are [outputs, trees]."""
    sums, block_rows = _output(x, roots), 128
    _forest_kernel[(ceil_div(x.shape[0], block_rows) * roots.shape[0],)](
        x, links, values, sets, roots, depths, sums, base, x.shape[0], *roots.shape, *x.stride(),
        BLOCK_ROWS=block_rows, BLOCK_TREES=8,
    )
    return sums
