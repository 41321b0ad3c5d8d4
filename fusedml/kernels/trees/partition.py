"""From one level's splits to the next level's nodes.

A node's rows are dealt from either end of its span, and each chunk reserves its places with an atomic add. That needs
no scan over the chunks, and no later result depends on the order that it leaves.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.trees.spans import chunks, find_chunk

_CHUNK = 1024


@triton.jit(do_not_specialize=["nodes", "features", "bin_count", "first_leaf"])
def _partition_kernel(bins_ptr, order_ptr, spans_ptr, choice_ptr, goes_left_ptr, leaves_ptr, new_order_ptr, counts_ptr,
                      nodes, features, bin_count, first_leaf, CHUNK: tl.constexpr):
    node, start, end, first = find_chunk(spans_ptr, tl.program_id(0), nodes, CHUNK)
    if first >= end:
        return
    place, feature = tl.arange(0, CHUNK), tl.load(choice_ptr + 3 * node)
    inside = place < end - first
    row = tl.load(order_ptr + first + place, mask=inside, other=0)
    bin = tl.load(bins_ptr + row.to(tl.int64) * features + tl.maximum(feature, 0))
    right = (tl.load(goes_left_ptr + node.to(tl.int64) * bin_count + bin) == 0) & inside
    if new_order_ptr is None:
        tl.store(leaves_ptr + row, first_leaf + 2 * node + right.to(tl.int32), mask=inside)
    elif feature < 0:
        tl.store(leaves_ptr + row, first_leaf + 2 * node, mask=inside)
    else:
        rights_so_far, rights = tl.cumsum(right.to(tl.int32)), tl.sum(right.to(tl.int32))
        left_base = start + tl.atomic_add(counts_ptr + 2 * node, tl.minimum(end - first, CHUNK) - rights, sem="relaxed")
        right_base = end - tl.atomic_add(counts_ptr + 2 * node + 1, rights, sem="relaxed") - rights
        destination = tl.where(right, right_base + rights_so_far - 1, left_base + place - rights_so_far)
        tl.store(new_order_ptr + destination, row, mask=inside)


@triton.jit
def _store_node(children, slot, start, end, parent, built, inside):
    spans_ptr, parents_ptr, built_ptr = children
    tl.store(spans_ptr + 2 * slot, start, mask=inside)
    tl.store(spans_ptr + 2 * slot + 1, end, mask=inside)
    tl.store(parents_ptr + slot, parent, mask=inside)
    tl.store(built_ptr + slot, built, mask=inside)


@triton.jit(do_not_specialize=["nodes", "capacity", "rows"])
def _children_kernel(spans_ptr, choice_ptr, counts_ptr, children, nodes, capacity, rows, BLOCK: tl.constexpr):
    used = tl.cast(0, tl.int32)
    for first in range(0, nodes, BLOCK):
        node = first + tl.arange(0, BLOCK)
        splits = tl.load(choice_ptr + 3 * node, mask=node < nodes, other=-1) >= 0
        start = tl.load(spans_ptr + 2 * node, mask=splits, other=0)
        end = tl.load(spans_ptr + 2 * node + 1, mask=splits, other=0)
        middle = start + tl.load(counts_ptr + 2 * node, mask=splits, other=0)
        slot, left_is_smaller = used + 2 * tl.cumsum(splits.to(tl.int32)) - 2, middle - start <= end - middle
        _store_node(children, slot, start, middle, node, left_is_smaller, splits)
        _store_node(children, slot + 1, middle, end, node, ~left_is_smaller, splits)
        used += 2 * tl.sum(splits.to(tl.int32))
    for first in range(used, capacity, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        _store_node(children, slot, rows, rows, 0, slot >= 0, slot < capacity)


def _outputs(order: Tensor, capacity: int, *_: Any) -> list[Tensor]:
    shapes = (order.shape[0] if capacity else 0,), (capacity, 2), (capacity,)
    return [*map(order.new_empty, shapes), order.new_empty(capacity, dtype=torch.bool)]


@launcher(_outputs, mutates=("leaves",))
def partition(
    order: Tensor, capacity: int, bins: Tensor, spans: Tensor, choice: Tensor, goes_left: Tensor, leaves: Tensor,
    first_leaf: int,
) -> list[Tensor]:
    """Returns the next level, with room for `capacity` nodes: its order, spans, parents, and the nodes to be built.

    A row that stops here gets first_leaf + 2 * node + side in `leaves`. With no capacity, every row stops.
    """
    new_order, *children = outputs = _outputs(order, capacity)
    nodes, counts = spans.shape[0], torch.zeros_like(spans) if capacity else None
    _partition_kernel[(chunks(order, spans, _CHUNK),)](
        bins, order, spans, choice, goes_left, leaves, new_order if capacity else None, counts,
        nodes, bins.shape[1], goes_left.shape[1], first_leaf, CHUNK=_CHUNK,
    )
    if capacity:
        _children_kernel[(1,)](spans, choice, counts, tuple(children), nodes, capacity, order.shape[0], BLOCK=256)
    return outputs
