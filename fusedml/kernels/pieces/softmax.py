"""The online softmax, in base 2 because that is the exponential which the hardware has."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))


@triton.jit
def finite_or_zero(row_max):
    """A shift that is safe to subtract: a row with nothing but -inf so far would give -inf + inf."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def softmax_step(scores, scale, unit, row_max, row_sum):
    """Folds a tile into each row's maximum of scores * scale, and its sum of 2**((scores * scale - maximum) * unit).

    Returns the tile's terms of that sum, the factor by which earlier terms shrank, and the new maximum and sum.
    One factor is a literal 1, and the other is positive and includes LOG2_E. As `scale`, it makes the exponent one
    fused multiply-add. As `unit`, it costs an instruction more, and scores of any size stay exact.
    """
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    shift = finite_or_zero(new_max)
    terms = tl.exp2((scores * scale - shift[:, None]) * unit)
    shrink = tl.exp2((row_max - shift) * unit)
    return terms, shrink, new_max, row_sum * shrink + tl.sum(terms, axis=1)
