"""Where a program's data is, and which scores count. The forward and both backward kernels share this.

A matrix reaches a kernel as (pointer, token stride, head stride). `select` narrows it to one sequence and
head, as (pointer, token stride), and from there on the kernels know nothing of the layout.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import dot_precision, power_of_two


def split_projections(projections: list[Tensor]) -> list[Tensor]:
    return list(projections[0].unbind(1)) if len(projections) == 1 else projections


def matrix(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.stride(0), tensor.stride(1)


def problem(q: Tensor, max_seqlen: int, dropout_p: float) -> dict[str, int]:
    """What launch settings depend on. Lengths fall in two classes, which bounds the compilations."""
    return {"dim": _padded_dim(q), "itemsize": q.itemsize, "long": max_seqlen > 512, "dropout": dropout_p > 0}


def shared_arguments(
    q: Tensor, cu_seqlens: Tensor, key_counts: Tensor | None, seed: Tensor | None, dropout_p: float,
    causal: bool, tile_length: int,
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid for tiles of `tile_length` tokens, and the arguments that all three kernels take."""
    tokens, heads, dim = q.shape
    sequences = len(cu_seqlens) - 1
    return ((tokens // tile_length + sequences + 1) * heads,), {
        "cu_seqlens_ptr": cu_seqlens, "key_counts_ptr": key_counts, "seed_ptr": seed,
        "sequences": sequences, "tokens": tokens, "heads": heads, "scale": dim**-0.5, "dropout_p": dropout_p,
        "DIM": dim, "BLOCK_DIM": _padded_dim(q), "CAUSAL": causal, "PRECISION": dot_precision(q.dtype),
    }


def _padded_dim(q: Tensor) -> int:
    return max(power_of_two(q.shape[-1]), 16)  # the smallest side that tl.dot takes


RUN_TIME_SIZES = ["sequences", "tokens", "heads"]


@triton.jit
def _sequence_start(cu_seqlens_ptr, sequence, sequences, tokens):
    # The host cannot check cu_seqlens without waiting for the device. Clamping keeps a bad one in bounds.
    start = tl.load(cu_seqlens_ptr + sequence, mask=sequence <= sequences, other=tokens).to(tl.int32)
    return tl.where(sequence == 0, 0, tl.minimum(tl.maximum(start, 0), tokens))


@triton.jit
def locate(cu_seqlens_ptr, key_counts_ptr, sequences, tokens, heads, BLOCK: tl.constexpr):
    """Returns this program's first token in its sequence, its dropout stream and head, and the sequence's
    start, length and number of keys.

    Sequence i owns the tiles from start // BLOCK + i on. That leaves it enough, and at most one idle, however
    uneven the lengths are. The slots after the last sequence count as one more, with no keys, so they get
    their zeros from the ordinary code.
    """
    tile, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    sequence, beyond = tl.cast(0, tl.int32), sequences + 1
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        begun = _sequence_start(cu_seqlens_ptr, middle, sequences, tokens) // BLOCK + middle <= tile
        sequence, beyond = tl.where(begun, middle, sequence), tl.where(begun, beyond, middle)

    start = _sequence_start(cu_seqlens_ptr, sequence, sequences, tokens)
    length = _sequence_start(cu_seqlens_ptr, sequence + 1, sequences, tokens) - start
    key_count = tl.where(sequence < sequences, length, 0)
    if key_counts_ptr is not None:
        given = tl.load(key_counts_ptr + sequence, mask=sequence < sequences, other=0)
        key_count = tl.minimum(given.to(tl.int32), length)
    first = (tile - sequence - start // BLOCK) * BLOCK
    return first, sequence * heads + head, head.to(tl.int64), start.to(tl.int64), length, key_count


@triton.jit
def select(matrix, start, head):
    return matrix[0] + start * matrix[1] + head * matrix[2], matrix[1]


@triton.jit
def _tile_pointers(view, first, count, BLOCK: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    token, feature = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    corner = view[0] + tl.cast(first, tl.int64) * view[1]
    return corner + (token.to(tl.int64) * view[1] + feature), (token < count - first) & (feature < DIM)


@triton.jit
def load_tokens(view, first, count, BLOCK: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Tokens [first, first + BLOCK) of a view, with zeros from `count` on."""
    pointers, inside = _tile_pointers(view, first, count, BLOCK, DIM, BLOCK_DIM)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tokens(view, first, count, tile, DIM: tl.constexpr):
    pointers, inside = _tile_pointers(view, first, count, tile.shape[0], DIM, tile.shape[1])
    tl.store(pointers, tile, mask=inside)


@triton.jit
def keys_seen(first_query, key_count, BLOCK_QUERIES: tl.constexpr, CAUSAL: tl.constexpr):
    """How many keys the last query of a tile can see."""
    if CAUSAL:
        key_count = tl.minimum(key_count, first_query + BLOCK_QUERIES)
    return key_count


@triton.jit
def hide_scores(scores, first_query, query, first_key, key, key_count,
                BLOCK_KEYS: tl.constexpr, CAUSAL: tl.constexpr):
    """Sets to -inf the scores that do not count. `query` and `key` index the tile, either way round."""
    seen_by_all = key_count
    if CAUSAL:
        seen_by_all = tl.minimum(key_count, first_query + 1)
    # A branch, because only tiles on an edge need this. A second loop for them would double the code.
    if first_key + BLOCK_KEYS > seen_by_all:
        visible = first_key + key < key_count
        if CAUSAL:
            visible = visible & (first_key + key <= first_query + query)
        scores = tl.where(visible, scores, float("-inf"))
    return scores
