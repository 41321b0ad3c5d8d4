"""Attention's backward pass, in two kernels so that every gradient has one writer and needs no atomics.

With P the softmax and dP = grad_out @ v.T, the scores' gradient is P * (dP - delta), where delta is each
query's sum of grad_out * out. The first kernel gives a tile of queries its gradient, and leaves delta for the
second, which gives a tile of keys and values theirs. Both recompute P from the saved log-sum.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.attention.tiles import (
    RUN_TIME_SIZES,
    hide_scores,
    keys_seen,
    load_tokens,
    locate,
    matrix,
    problem,
    select,
    shared_arguments,
    split_projections,
    store_tokens,
)
from fusedml.kernels.launch import launcher
from fusedml.kernels.pieces.dropout import keep_in_scores, keep_scale
from fusedml.kernels.pieces.softmax import LOG2_E
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def _attention_query_gradient_kernel(q_matrix, k_matrix, v_matrix, out_matrix, grad_out_matrix, grad_q_matrix,
                                     log2_sum_ptr, delta_ptr, cu_seqlens_ptr, key_counts_ptr, seed_ptr,
                                     sequences, tokens, heads, scale, dropout_p,
                                     DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, CAUSAL: tl.constexpr,
                                     PRECISION: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
                                     BLOCK_KEYS: tl.constexpr):
    first_query, stream, head, start, length, key_count = locate(
        cu_seqlens_ptr, key_counts_ptr, sequences, tokens, heads, BLOCK_QUERIES)
    if first_query >= length:
        return
    k_view, v_view = select(k_matrix, start, head), select(v_matrix, start, head)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    if seed_ptr is not None:
        seed, kept_scale = tl.load(seed_ptr), keep_scale(dropout_p)

    q = load_tokens(select(q_matrix, start, head), first_query, length, BLOCK_QUERIES, DIM, BLOCK_DIM)
    out = load_tokens(select(out_matrix, start, head), first_query, length, BLOCK_QUERIES, DIM, BLOCK_DIM)
    grad_out = load_tokens(select(grad_out_matrix, start, head), first_query, length,
                           BLOCK_QUERIES, DIM, BLOCK_DIM)
    statistic, inside = head * tokens + start + first_query + query, first_query + query < length
    log2_sum = tl.load(log2_sum_ptr + statistic, mask=inside, other=float("inf"))
    delta = tl.sum(grad_out.to(tl.float32) * out.to(tl.float32), axis=1)
    tl.store(delta_ptr + statistic, delta, mask=inside)
    grad_q = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)

    for first_key in range(0, keys_seen(first_query, key_count, BLOCK_QUERIES, CAUSAL), BLOCK_KEYS):
        k = load_tokens(k_view, first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
        v = load_tokens(v_view, first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = hide_scores(scores, first_query, query[:, None], first_key, key[None, :], key_count,
                             BLOCK_KEYS, CAUSAL)
        weights = tl.exp2(scores * (scale * LOG2_E) - log2_sum[:, None])
        grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=PRECISION)
        if seed_ptr is not None:
            keep = keep_in_scores(seed, dropout_p, stream, first_query, query[:, None], first_key,
                                  key[None, :])
            grad_weights = tl.where(keep, grad_weights * kept_scale, 0.0)
        grad_scores = weights * (grad_weights - delta[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)

    store_tokens(select(grad_q_matrix, start, head), first_query, length, grad_q * scale, DIM)


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def _attention_key_gradient_kernel(q_matrix, k_matrix, v_matrix, grad_out_matrix, grad_k_matrix,
                                   grad_v_matrix, log2_sum_ptr, delta_ptr, cu_seqlens_ptr, key_counts_ptr,
                                   seed_ptr, sequences, tokens, heads, scale, dropout_p,
                                   DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, CAUSAL: tl.constexpr,
                                   PRECISION: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
                                   BLOCK_KEYS: tl.constexpr):
    first_key, stream, head, start, length, key_count = locate(
        cu_seqlens_ptr, key_counts_ptr, sequences, tokens, heads, BLOCK_KEYS)
    if first_key >= length:
        return
    q_view, grad_out_view = select(q_matrix, start, head), select(grad_out_matrix, start, head)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    kept_scale = keep_scale(dropout_p)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)

    k = load_tokens(select(k_matrix, start, head), first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
    v = load_tokens(select(v_matrix, start, head), first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
    grad_k = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    grad_v = tl.zeros((BLOCK_KEYS, BLOCK_DIM), tl.float32)
    first_viewer = first_key // BLOCK_QUERIES * BLOCK_QUERIES if CAUSAL else 0

    # Tiles are [keys, queries], so that both gradients take them as the left operand, from registers.
    for first_query in range(first_viewer, tl.where(first_key < key_count, length, 0), BLOCK_QUERIES):
        q = load_tokens(q_view, first_query, length, BLOCK_QUERIES, DIM, BLOCK_DIM)
        grad_out = load_tokens(grad_out_view, first_query, length, BLOCK_QUERIES, DIM, BLOCK_DIM)
        statistic, inside = head * tokens + start + first_query + query, first_query + query < length
        log2_sum = tl.load(log2_sum_ptr + statistic, mask=inside, other=float("inf"))
        delta = tl.load(delta_ptr + statistic, mask=inside, other=0.0)

        scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        scores = hide_scores(scores, first_query, query[None, :], first_key, key[:, None], key_count,
                             BLOCK_KEYS, CAUSAL)
        weights = tl.exp2(scores * (scale * LOG2_E) - log2_sum[None, :])
        kept_weights = weights
        grad_weights = tl.dot(v, tl.trans(grad_out), input_precision=PRECISION)
        if seed_ptr is not None:
            keep = keep_in_scores(seed, dropout_p, stream, first_query, query[None, :], first_key,
                                  key[:, None])
            kept_weights = tl.where(keep, weights, 0.0)
            grad_weights = tl.where(keep, grad_weights * kept_scale, 0.0)
        grad_v = tl.dot(kept_weights.to(q.dtype), grad_out, grad_v, input_precision=PRECISION)
        grad_scores = weights * (grad_weights - delta[None, :])
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION)

    store_tokens(select(grad_k_matrix, start, head), first_key, length, grad_k * scale, DIM)
    store_tokens(select(grad_v_matrix, start, head), first_key, length, grad_v * kept_scale, DIM)


def _backward_tile(dim: int, itemsize: int) -> tuple[int, int, Settings]:
    """The tokens that a program owns, those that it takes at each step, and its warps and stages."""
    if itemsize == 4:
        return (64 if dim <= 64 else 32 if dim == 128 else 16), 16, {"num_warps": 4, "num_stages": 1}
    if dim == 256:
        return 32, 32, {"num_warps": 8, "num_stages": 1}
    return 64, (64 if dim <= 64 else 32), {"num_warps": 4, "num_stages": 2}


@Tunable
def attention_query_gradient_settings(
    gpu: Gpu, dim: int, itemsize: int, long: bool, dropout: bool,
) -> Settings:
    owned, step, launch = _backward_tile(dim, itemsize)
    return {"BLOCK_QUERIES": owned, "BLOCK_KEYS": step, **launch}


@Tunable
def attention_key_gradient_settings(gpu: Gpu, dim: int, itemsize: int, long: bool, dropout: bool) -> Settings:
    owned, step, launch = _backward_tile(dim, itemsize)
    # Two accumulators leave room for half the scores.
    return {"BLOCK_QUERIES": max(step // 2, 16), "BLOCK_KEYS": owned, **launch}


def _outputs(projections: list[Tensor], *_: Any) -> list[Tensor]:
    return [projection.new_empty(projection.shape) for projection in projections]


@launcher(_outputs)
def attention_backward(
    projections: list[Tensor], cu_seqlens: Tensor, key_counts: Tensor | None, seed: Tensor | None,
    out: Tensor, log2_sum: Tensor, grad_out: Tensor, max_seqlen: int, dropout_p: float, causal: bool,
) -> list[Tensor]:
    grads = _outputs(projections)
    q, k, v = split_projections(projections)
    grad_q, grad_k, grad_v = split_projections(grads)
    delta = torch.empty_like(log2_sum)
    gpu, sizes = gpu_of(q.device), problem(q, max_seqlen, dropout_p)
    call = (q, cu_seqlens, key_counts, seed, dropout_p, causal)

    settings = attention_query_gradient_settings(gpu, **sizes)
    grid, shared = shared_arguments(*call, settings["BLOCK_QUERIES"])
    _attention_query_gradient_kernel[grid](
        *map(matrix, (q, k, v, out, grad_out, grad_q)), log2_sum, delta, **shared, **settings,
    )
    settings = attention_key_gradient_settings(gpu, **sizes)
    grid, shared = shared_arguments(*call, settings["BLOCK_KEYS"])
    _attention_key_gradient_kernel[grid](
        *map(matrix, (q, k, v, grad_out, grad_k, grad_v)), log2_sum, delta, **shared, **settings,
    )
    return grads
