"""Attention's backward pass, in two kernels so that every gradient has one writer and needs no atomics.

With P the softmax and dP = grad_out @ v.T, the scores' gradient is P * (dP - delta), where delta is each query's sum
of grad_out * out. The first kernel gives a tile of queries its gradient, and leaves delta for the second, which gives
a tile of keys and values theirs. Both recompute P from the saved statistics.

Where one tile holds all of a sequence's keys, the second kernel has all of P and dP. It then finds delta as the sum of
their product, and the queries' gradient too, and the first is not needed.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.attention import arguments
from fusedml.kernels.attention.scores import (
    keys_for_queries,
    load_statistics,
    mask_scores,
    recompute_weights,
    unpadded_keys,
)
from fusedml.kernels.attention.tiles import first_statistic, load_tokens, locate, select, store_tokens
from fusedml.kernels.launch import launcher
from fusedml.kernels.pieces.dropout import keep_in_product, keep_scale
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=arguments.RUN_TIME_SIZES)
def _attention_query_gradient_kernel(q_matrix, k_matrix, v_matrix, out_matrix, grad_out_matrix, grad_q_matrix,
                                     grad_mask_ptr, stats_ptr, delta_ptr,
                                     mask, offsets, key_counts_ptr, seed_ptr,
                                     sequences, tokens, key_tokens, heads, scale, dropout_p,
                                     GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
                                     CAUSAL: tl.constexpr, BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr,
                                     PRECISION: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
                                     BLOCK_KEYS: tl.constexpr):
    first_query, head, sequence, place, key_place, queries, _, visible = locate(
        offsets, key_counts_ptr, sequences, tokens, key_tokens, heads, False, BLOCK_QUERIES)
    if first_query >= queries:
        return
    k_view, v_view = select(k_matrix, key_place, head // GROUP), select(v_matrix, key_place, head // GROUP)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    if seed_ptr is not None:
        seed, kept_scale = tl.load(seed_ptr), keep_scale(dropout_p)
    q = load_tokens(select(q_matrix, place, head), first_query, queries, BLOCK_QUERIES, DIM, BLOCK_DIM)
    out = load_tokens(select(out_matrix, place, head), first_query, queries, BLOCK_QUERIES, VALUE_DIM, BLOCK_DIM)
    grad_out = load_tokens(select(grad_out_matrix, place, head), first_query, queries,
                           BLOCK_QUERIES, VALUE_DIM, BLOCK_DIM)
    index, inside = first_statistic(place, head, heads, tokens) + first_query + query, first_query + query < queries
    log2_sum, row_max = load_statistics(stats_ptr, index, inside, BIASED)
    delta = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), axis=1)
    tl.store(delta_ptr + index, delta, mask=inside)
    grad_q = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)

    begin, end = keys_for_queries(mask, place, head, first_query, visible, BLOCK_QUERIES, BLOCK_KEYS,
                                  CAUSAL, BIASED, MASK_BY_KEY)
    for first_key in range(begin, end, BLOCK_KEYS):
        k = load_tokens(k_view, first_key, visible, BLOCK_KEYS, DIM, BLOCK_DIM)
        v = load_tokens(v_view, first_key, visible, BLOCK_KEYS, VALUE_DIM, BLOCK_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = mask_scores(scores, scale, mask, place, head, first_query, query[:, None], queries,
                             first_key, key[None, :], visible, BLOCK_KEYS, CAUSAL, BIASED, MASK_BY_KEY)
        weights = recompute_weights(scores, scale, log2_sum[:, None], row_max[:, None], BIASED)
        grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=PRECISION)
        if seed_ptr is not None:
            keep = keep_in_product(seed, dropout_p, sequence * heads + head, first_query, query[:, None],
                                  first_key, key[None, :])
            grad_weights = tl.where(keep, grad_weights * kept_scale, 0.0)
        grad_scores = weights * (grad_weights - delta[:, None])
        if grad_mask_ptr is not None:
            tl.store(grad_mask_ptr + index[:, None] * key_tokens + first_key + key[None, :], grad_scores,
                     mask=inside[:, None] & (first_key + key < visible)[None, :])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)

    store_tokens(select(grad_q_matrix, place, head), first_query, queries, grad_q * scale, DIM)


@triton.jit(do_not_specialize=arguments.RUN_TIME_SIZES)
def _attention_key_gradient_kernel(q_matrix, k_matrix, v_matrix, grad_out_matrix, grad_q_matrix, grad_k_matrix,
                                   grad_v_matrix, stats_ptr, delta_ptr, mask, offsets, key_counts_ptr, seed_ptr,
                                   sequences, tokens, key_tokens, heads, scale, dropout_p,
                                   GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
                                   CAUSAL: tl.constexpr, BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr,
                                   PRECISION: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
                                   BLOCK_KEYS: tl.constexpr):
    first_key, key_head, sequence, place, key_place, queries, keys, visible = locate(
        offsets, key_counts_ptr, sequences, tokens, key_tokens, heads // GROUP, True, BLOCK_KEYS)
    ONE_PASS: tl.constexpr = grad_q_matrix is not None
    if first_key >= tl.maximum(keys, 1):  # with no keys, the queries may still need their zeros
        return
    if ONE_PASS:
        # The host takes max_seqlen on trust. If it was too low, the gradients must not look right.
        scale = tl.where(visible > BLOCK_KEYS, float("nan"), scale)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    kept_scale = keep_scale(dropout_p)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)
    k = load_tokens(select(k_matrix, key_place, key_head), first_key, visible, BLOCK_KEYS, DIM, BLOCK_DIM)
    v = load_tokens(select(v_matrix, key_place, key_head), first_key, visible, BLOCK_KEYS, VALUE_DIM, BLOCK_DIM)
    grad_k = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    grad_v = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    first_viewer = first_key // BLOCK_QUERIES * BLOCK_QUERIES if CAUSAL else 0

    for member in range(GROUP):
        head = key_head * GROUP + member
        q_view, grad_out_view = select(q_matrix, place, head), select(grad_out_matrix, place, head)
        begin, end = unpadded_keys(mask, place, head, visible, BIASED, MASK_BY_KEY)
        viewers_end = tl.where((first_key < end) & (first_key + BLOCK_KEYS > begin), queries, 0)
        end_query = tl.where(first_key == 0, queries, 0) if ONE_PASS else viewers_end

        # Tiles are [keys, queries], so that both gradients take them as the left operand, from registers.
        for first_query in range(first_viewer, end_query, BLOCK_QUERIES):
            q = load_tokens(q_view, first_query, viewers_end, BLOCK_QUERIES, DIM, BLOCK_DIM)
            grad_out = load_tokens(grad_out_view, first_query, viewers_end, BLOCK_QUERIES, VALUE_DIM, BLOCK_DIM)
            index = first_statistic(place, head, heads, tokens) + first_query + query
            log2_sum, row_max = load_statistics(stats_ptr, index, first_query + query < queries, BIASED)

            scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
            scores = mask_scores(scores, scale, mask, place, head, first_query, query[None, :], queries,
                                 first_key, key[:, None], visible, BLOCK_KEYS, CAUSAL, BIASED, MASK_BY_KEY)
            weights = recompute_weights(scores, scale, log2_sum[None, :], row_max[None, :], BIASED)
            kept_weights = weights
            grad_weights = tl.dot(v, tl.trans(grad_out), input_precision=PRECISION)
            if seed_ptr is not None:
                keep = keep_in_product(seed, dropout_p, sequence * heads + head, first_query, query[None, :],
                                      first_key, key[:, None])
                kept_weights = tl.where(keep, weights, 0.0)
                grad_weights = tl.where(keep, grad_weights * kept_scale, 0.0)
            grad_v = tl.dot(kept_weights.to(q.dtype), grad_out, grad_v, input_precision=PRECISION)
            if ONE_PASS:
                delta = tl.sum(weights * grad_weights, axis=0)
            else:
                delta = tl.load(delta_ptr + index, mask=first_query + query < queries, other=0.0)
            grad_scores = (weights * (grad_weights - delta[None, :])).to(q.dtype)
            grad_k = tl.dot(grad_scores, q, grad_k, input_precision=PRECISION)
            if ONE_PASS:
                grad_q = tl.dot(tl.trans(grad_scores), k, input_precision=PRECISION)
                store_tokens(select(grad_q_matrix, place, head), first_query, queries, grad_q * scale, DIM)

    store_tokens(select(grad_k_matrix, key_place, key_head), first_key, keys, grad_k * scale, DIM)
    store_tokens(select(grad_v_matrix, key_place, key_head), first_key, keys, grad_v * kept_scale, VALUE_DIM)


def _backward_tile(dim: int, itemsize: int) -> tuple[int, int, Settings]:
    """The tokens that a program owns, those that it takes at each step, and its warps and stages."""
    if itemsize == 4:
        return (64 if dim <= 64 else 32 if dim == 128 else 16), 16, {"num_warps": 4, "num_stages": 1}
    if dim == 256:
        return 32, 32, {"num_warps": 8, "num_stages": 1}
    return 64, (64 if dim <= 64 else 32), {"num_warps": 4, "num_stages": 2}


@Tunable
def attention_query_gradient_settings(gpu: Gpu, dim: int, itemsize: int, masked: bool, **_: bool) -> Settings:
    owned, step, launch = _backward_tile(dim, itemsize)
    return {"BLOCK_QUERIES": owned, "BLOCK_KEYS": min(step, 32) if masked else step, **launch}


@Tunable
def attention_key_gradient_settings(
    gpu: Gpu, dim: int, itemsize: int, keys: int, masked: bool, **_: bool,
) -> Settings:
    if keys == 128:
        return {"BLOCK_QUERIES": 16 if masked and gpu.capability < 90 else 32, "BLOCK_KEYS": 128,
                "num_warps": 8, "num_stages": 2}
    owned, step, launch = _backward_tile(dim, itemsize)
    # Two accumulators leave room for half the scores.
    return {"BLOCK_QUERIES": max(step // 2, 16), "BLOCK_KEYS": owned, **launch}


def _key_class(most_keys: int) -> int:
    """The tile that would hold them all, or 0 if none could."""
    return 0 if not 0 < most_keys <= 128 else 64 if most_keys <= 64 else 128


def _outputs(projections: list[Tensor], mask: Tensor | None, learns_mask: bool, *_: Any) -> list[Tensor]:
    # Zeros, because skipped tiles are never written. Autograd sums this over the axes that the mask broadcast.
    grad_mask = mask.new_zeros(mask.shape) if mask is not None and learns_mask else projections[0].new_empty(0)
    return [grad_mask, *(arguments.empty_in_order_of(projection, projection.shape) for projection in projections)]


@launcher(_outputs)
def attention_backward(
    projections: list[Tensor], mask: Tensor | None, learns_mask: bool, offsets: list[Tensor],
    key_counts: Tensor | None, seed: Tensor | None, out: Tensor, stats: Tensor, grad_out: Tensor,
    longest: int, scale: float, dropout_p: float, causal: bool,
) -> list[Tensor]:
    grad_mask, *grads = _outputs(projections, mask, learns_mask)
    q, k, v = arguments.split_projections(projections)
    grad_q, grad_k, grad_v = arguments.split_projections(grads)
    shared = arguments.shared_arguments(q, v, mask, offsets, key_counts, seed, scale, dropout_p, causal)
    gpu, problem = gpu_of(q.device), arguments.problem(q, v, mask, longest, dropout_p)
    # Wider heads or float32 would spill with a third gradient to make.
    has_room = q.itemsize == 2 and problem["dim"] <= 64 and not learns_mask
    keys = _key_class(longest if offsets else k.shape[1]) if has_room else 0
    key_settings = attention_key_gradient_settings(gpu, keys=keys, **problem)
    one_pass = 0 < keys <= key_settings["BLOCK_KEYS"]

    delta = None
    if not one_pass:
        delta, settings = stats.new_empty(stats.shape[:-1]), attention_query_gradient_settings(gpu, **problem)
        _attention_query_gradient_kernel[arguments.grid(q, offsets, settings["BLOCK_QUERIES"])](
            *map(arguments.matrix, (q, k, v, out, grad_out, grad_q)), grad_mask if learns_mask else None, stats, delta,
            **shared, **settings,
        )
    _attention_key_gradient_kernel[arguments.grid(k, offsets, key_settings["BLOCK_KEYS"])](
        *map(arguments.matrix, (q, k, v, grad_out)), arguments.matrix(grad_q) if one_pass else None,
        *map(arguments.matrix, (grad_k, grad_v)), stats, delta, **shared, **key_settings,
    )
    return [grad_mask, *grads]
