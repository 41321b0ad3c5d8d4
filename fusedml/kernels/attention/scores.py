"""From q @ k.T to softmax weights: which scores count, and what is added to them.

A mask reaches a kernel as (pointer, batch stride, head stride, query stride, key stride). `query` and `key` index a
tile from its corner, one as a column and the other as a row, so the same code serves a transposed tile.

Scores are normally scaled into base 2, and one statistic a query, the log of the softmax's denominator, gives back
its weights. A bias may be as low as finfo.min, which that scaling would overflow and beside which the log would be
lost. So BIASED scores stay in base e, and their maximum is kept as a second statistic.
"""

import triton
import triton.language as tl

from fusedml.kernels.pieces.softmax import LOG2_E, finite_or_zero, softmax_step

_SCAN = tl.constexpr(512)


@triton.jit
def _mask_of(mask, place, head):
    return mask[0] + place[0] * mask[1] + tl.cast(head, tl.int64) * mask[2]


@triton.jit
def unpadded_keys(mask, place, head, visible, BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr):
    """The first key that is not padding and the end of the last, so that tiles outside them can be skipped."""
    begin, end = tl.cast(0, tl.int32), visible
    if MASK_BY_KEY:
        begin, end = end, begin
        for first in range(0, visible, _SCAN):
            key = first + tl.arange(0, _SCAN)
            value = tl.load(_mask_of(mask, place, head) + key.to(tl.int64) * mask[4], mask=key < visible, other=0)
            real = (key < visible) & (value.to(tl.float32) != (float("-inf") if BIASED else 0.0))
            begin = tl.minimum(begin, tl.min(tl.where(real, key, visible)))
            end = tl.maximum(end, tl.max(tl.where(real, key + 1, 0)))
    return begin, end


@triton.jit
def keys_for_queries(mask, place, head, first_query, visible, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
                     CAUSAL: tl.constexpr, BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr):
    """The bounds of the loop over keys for a tile of queries."""
    begin, end = unpadded_keys(mask, place, head, visible, BIASED, MASK_BY_KEY)
    if CAUSAL:
        end = tl.minimum(end, first_query + BLOCK_QUERIES)
    return begin // BLOCK_KEYS * BLOCK_KEYS, end


@triton.jit
def mask_scores(scores, scale, mask, place, head, first_query, query, queries, first_key, key, visible,
                BLOCK_KEYS: tl.constexpr, CAUSAL: tl.constexpr, BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr):
    """Sets to -inf the scores that do not count. BIASED scores are also scaled here, and given their bias."""
    if mask is not None:
        pointers = _mask_of(mask, place, head) + (first_key + key).to(tl.int64) * mask[4]
        inside = first_key + key < visible
        if not MASK_BY_KEY:
            pointers = pointers + (first_query + query).to(tl.int64) * mask[3]
            inside = inside & (first_query + query < queries)
        value = tl.load(pointers, mask=inside, other=0)
        if BIASED:
            scores = scores * scale + value.to(tl.float32)
        else:
            scores = tl.where(value != 0, scores, float("-inf"))

    seen_by_all = visible
    if CAUSAL:
        seen_by_all = tl.minimum(visible, first_query + 1)
    # A branch, because only tiles on an edge need this. A second loop for them would double the code.
    if first_key + BLOCK_KEYS > seen_by_all:
        seen = first_key + key < visible
        if CAUSAL:
            seen = seen & (first_key + key <= first_query + query)
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def fold_scores(scores, scale, row_max, row_sum, BIASED: tl.constexpr):
    if BIASED:
        return softmax_step(scores, 1.0, LOG2_E, row_max, row_sum)
    else:
        return softmax_step(scores, scale * LOG2_E, 1.0, row_max, row_sum)


@triton.jit
def store_statistics(stats_ptr, index, inside, row_max, row_sum, BIASED: tl.constexpr):
    # A query with no keys gets +inf, which makes its weights zero in backward.
    log2_sum = tl.where(row_sum == 0.0, float("inf"), tl.log2(row_sum))
    if BIASED:
        tl.store(stats_ptr + 2 * index, log2_sum, mask=inside)
        tl.store(stats_ptr + 2 * index + 1, finite_or_zero(row_max), mask=inside)
    else:
        tl.store(stats_ptr + index, log2_sum + finite_or_zero(row_max), mask=inside)


@triton.jit
def load_statistics(stats_ptr, index, inside, BIASED: tl.constexpr):
    log2_sum = tl.load(stats_ptr + (2 * index if BIASED else index), mask=inside, other=float("inf"))
    if BIASED:
        return log2_sum, tl.load(stats_ptr + 2 * index + 1, mask=inside, other=0.0)
    else:
        return log2_sum, tl.zeros_like(log2_sum)


@triton.jit
def recompute_weights(scores, scale, log2_sum, row_max, BIASED: tl.constexpr):
    if BIASED:
        return tl.exp2((scores - row_max) * LOG2_E - log2_sum)
    else:
        return tl.exp2(scores * (scale * LOG2_E) - log2_sum)
