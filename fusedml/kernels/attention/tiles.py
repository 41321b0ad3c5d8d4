"""Where a program's data is.

A matrix reaches a kernel as (pointer, batch stride, token stride, head stride). `select` narrows it to a view of
one sequence and head, (pointer, token stride), and from there on the kernels know nothing of the layout.
"""

import triton
import triton.language as tl


@triton.jit
def _sequence_start(cu_seqlens_ptr, sequence, sequences, tokens):
    # The host cannot check cu_seqlens without waiting for the device. Clamping keeps a bad one in bounds.
    start = tl.load(cu_seqlens_ptr + sequence, mask=sequence <= sequences, other=tokens).to(tl.int32)
    return tl.where(sequence == 0, 0, tl.minimum(tl.maximum(start, 0), tokens))


@triton.jit
def _span(cu_seqlens_ptr, sequence, sequences, tokens):
    start = _sequence_start(cu_seqlens_ptr, sequence, sequences, tokens)
    return start, _sequence_start(cu_seqlens_ptr, sequence + 1, sequences, tokens) - start


@triton.jit
def _find_packed_tile(cu_seqlens_ptr, tile, sequences, tokens, BLOCK: tl.constexpr):
    """Returns the tile's first token within its sequence, and that sequence's index.

    Sequence i owns the tiles from start // BLOCK + i on. That leaves it enough, and at most one idle, however
    uneven the lengths are.
    """
    sequence, beyond = tl.cast(0, tl.int32), sequences + 1
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        begun = _sequence_start(cu_seqlens_ptr, middle, sequences, tokens) // BLOCK + middle <= tile
        sequence, beyond = tl.where(begun, middle, sequence), tl.where(begun, beyond, middle)
    return (tile - sequence - _sequence_start(cu_seqlens_ptr, sequence, sequences, tokens) // BLOCK) * BLOCK, sequence


@triton.jit
def locate(offsets, key_counts_ptr, sequences, tokens, key_tokens, owned_heads, OWNS_KEYS: tl.constexpr,
           BLOCK: tl.constexpr):
    """Returns the first token and the head that this program owns, its sequence, the places of that sequence's
    queries and keys as (batch, start), and how many queries, keys and visible keys it has.

    `offsets` is None for a dense batch, or else the cu_seqlens of the queries and of the keys.
    """
    program, owned_tokens = tl.program_id(0), key_tokens if OWNS_KEYS else tokens
    if offsets is None:
        # Neighbouring programs share a head, whose keys and values then stay in L2.
        tiles = tl.cdiv(owned_tokens, BLOCK)
        first, head, sequence = program % tiles * BLOCK, program // tiles % owned_heads, program // tiles // owned_heads
        place = sequence.to(tl.int64), tl.cast(0, tl.int64)
        key_place, queries, keys, visible = place, tokens, key_tokens, key_tokens
    else:
        # Neighbouring programs share tokens, whose heads are next to each other in memory.
        head = program % owned_heads
        first, sequence = _find_packed_tile(offsets[1] if OWNS_KEYS else offsets[0], program // owned_heads, sequences,
                                            owned_tokens, BLOCK)
        start, queries = _span(offsets[0], sequence, sequences, tokens)
        key_start, keys = _span(offsets[1], sequence, sequences, key_tokens)
        place, key_place = (tl.cast(0, tl.int64), start.to(tl.int64)), (tl.cast(0, tl.int64), key_start.to(tl.int64))
        # The slots after the last sequence are one more, with no visible keys, so the ordinary code zeroes them.
        visible = tl.where(sequence < sequences, keys, 0)
        if key_counts_ptr is not None:
            given = tl.load(key_counts_ptr + sequence, mask=sequence < sequences, other=0)
            visible = tl.minimum(given.to(tl.int32), visible)
    return first, head, sequence, place, key_place, queries, keys, visible


@triton.jit
def select(matrix, place, head):
    return matrix[0] + place[0] * matrix[1] + place[1] * matrix[2] + tl.cast(head, tl.int64) * matrix[3], matrix[2]


@triton.jit
def first_statistic(place, head, heads, tokens):
    """The offset of a sequence's first query in [batch, heads, tokens]."""
    return (place[0] * heads + head) * tokens + place[1]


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
