"""Dropout masks that are a pure function of a seed and a position, so that backward redraws them.

One Philox call gives 128 bits: 16 for each of eight elements. (With 8 bits a rate of 0.1 would be 0.098.)
Each mask is laid out so that the eight elements of a call sit in one thread's registers, where the compiler
merges their equal calls into one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# The fewest rounds at which Philox passes BigCrush.
_PHILOX_ROUNDS = tl.constexpr(7)


def draw_seed(dropout_p: float, device: torch.device) -> Tensor | None:
    """A seed from torch's generator, left on the device so that each replay of a CUDA graph gets another."""
    return torch.randint(2**63 - 1, (1,), device=device) if dropout_p > 0 else None


@triton.jit
def _keep(seed, dropout_p, counter_0, counter_1, counter_2, second_pair, second_word, upper_half):
    counter_0, counter_1 = tl.broadcast(counter_0.to(tl.int32), counter_1.to(tl.int32))
    zero = tl.zeros_like(counter_0)
    a, b, c, d = tl.philox(seed, counter_0, counter_1, zero + counter_2, zero, _PHILOX_ROUNDS)
    word = tl.where(second_pair, tl.where(second_word, d, c), tl.where(second_word, b, a))
    bits = tl.where(upper_half, word >> 16, word & 0xFFFF).to(tl.int32)
    return bits >= tl.cast(dropout_p * 65536.0 + 0.5, tl.int32)


@triton.jit
def keep_in_rows(seed, dropout_p, row, col):
    """The mask for a row-wise kernel, whose threads each hold eight neighbouring columns."""
    return _keep(seed, dropout_p, col >> 3, row, 0, (col & 4) != 0, (col & 2) != 0, (col & 1) != 0)


@triton.jit
def keep_in_product(seed, dropout_p, stream, first_row, row, first_col, col):
    """The mask for a tile of a matrix product, such as attention's scores. It is the same if the tile is transposed.

    In a tensor-core tile a thread holds rows i and i + 8 at columns j, j + 1, j + 8 and j + 9.
    `row` and `col` count from the tile's corner, whose coordinates are multiples of 16.
    """
    return _keep(seed, dropout_p, first_col + (col & ~9), first_row + (row & ~8), stream,
                 (row & 8) != 0, (col & 8) != 0, (col & 1) != 0)


@triton.jit
def keep_scale(dropout_p):
    """1 / (1 - p). At p = 1 nothing is kept, and any finite factor serves."""
    return tl.div_rn(1.0, tl.where(dropout_p < 1.0, 1.0 - dropout_p, 1.0))


@triton.jit
def drop_in_rows(x, seed_ptr, dropout_p, row, col):
    """Dropout on a tile, or its backward. With no seed it compiles to nothing."""
    if seed_ptr is not None:
        x = tl.where(keep_in_rows(tl.load(seed_ptr), dropout_p, row, col), x * keep_scale(dropout_p), 0.0)
    return x
