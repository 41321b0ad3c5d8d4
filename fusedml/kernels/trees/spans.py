"""Dividing a level's rows among programs, when only the device knows how many each node has."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def find_chunk(spans_ptr, chunk, nodes, CHUNK: tl.constexpr):
    """Returns the node, its span, and where this chunk starts. An idle chunk starts at or past the span's end.

    Node i owns the chunks from start // CHUNK + i on, which leaves it enough however uneven the nodes are.
    """
    node, beyond = tl.cast(0, tl.int32), nodes
    while beyond - node > 1:
        middle = (node + beyond) // 2
        begun = tl.load(spans_ptr + 2 * middle) // CHUNK + middle <= chunk
        node, beyond = tl.where(begun, middle, node), tl.where(begun, beyond, middle)
    start, end = tl.load(spans_ptr + 2 * node), tl.load(spans_ptr + 2 * node + 1)
    own = chunk - node - start // CHUNK
    return node, start, end, tl.where((own >= 0) & (own <= (end - start) // CHUNK), start + own * CHUNK, end)


def chunks(order: Tensor, spans: Tensor, chunk: int) -> int:
    return order.shape[0] // chunk + spans.shape[0]
