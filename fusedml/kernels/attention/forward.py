"""Attention's forward pass. A program takes a tile of queries through the keys with an online softmax."""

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
from fusedml.kernels.pieces.softmax import LOG2_E, softmax_step
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=RUN_TIME_SIZES)
def _attention_forward_kernel(q_matrix, k_matrix, v_matrix, out_matrix, log2_sum_ptr,
                              cu_seqlens_ptr, key_counts_ptr, seed_ptr,
                              sequences, tokens, heads, scale, dropout_p,
                              DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, CAUSAL: tl.constexpr,
                              PRECISION: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    first_query, stream, head, start, length, key_count = locate(
        cu_seqlens_ptr, key_counts_ptr, sequences, tokens, heads, BLOCK_QUERIES)
    if first_query >= length:
        return
    k_view, v_view = select(k_matrix, start, head), select(v_matrix, start, head)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)

    q = load_tokens(select(q_matrix, start, head), first_query, length, BLOCK_QUERIES, DIM, BLOCK_DIM)
    row_max = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
    out = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)

    for first_key in range(0, keys_seen(first_query, key_count, BLOCK_QUERIES, CAUSAL), BLOCK_KEYS):
        k = load_tokens(k_view, first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = hide_scores(scores, first_query, query[:, None], first_key, key[None, :], key_count,
                             BLOCK_KEYS, CAUSAL)
        weights, shrink, row_max, row_sum = softmax_step(scores, scale * LOG2_E, row_max, row_sum)
        if seed_ptr is not None:
            keep = keep_in_scores(seed, dropout_p, stream, first_query, query[:, None], first_key,
                                  key[None, :])
            weights = tl.where(keep, weights, 0.0)
        v = load_tokens(v_view, first_key, key_count, BLOCK_KEYS, DIM, BLOCK_DIM)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    # A query with no keys gives zeros, and a log-sum of +inf makes its weights zero in backward.
    no_keys = row_sum == 0.0
    row_sum = tl.where(no_keys, 1.0, row_sum)
    out *= (keep_scale(dropout_p) / row_sum)[:, None]
    store_tokens(select(out_matrix, start, head), first_query, length, out, DIM)
    tl.store(log2_sum_ptr + head * tokens + start + first_query + query,
             tl.where(no_keys, float("inf"), row_max + tl.log2(row_sum)), mask=first_query + query < length)


@Tunable
def attention_forward_settings(gpu: Gpu, dim: int, itemsize: int, long: bool, dropout: bool) -> Settings:
    if itemsize == 4:
        queries, keys = (64, 32) if dim <= 64 else (32, 16)
        return {"BLOCK_QUERIES": queries, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 1 + (dim <= 128)}
    if long and dim <= 128:
        stages = 3 if dim <= 64 or gpu.capability == 90 else 2
        return {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": stages}
    return {"BLOCK_QUERIES": 64, "BLOCK_KEYS": 64 if dim <= 64 else 32, "num_warps": 4, "num_stages": 2}


def _outputs(projections: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    first = projections[0]
    tokens, heads, dim = first.shape[0], first.shape[-2], first.shape[-1]
    return first.new_empty((tokens, heads, dim)), first.new_empty((heads, tokens), dtype=torch.float32)


@launcher(_outputs)
def attention_forward(
    projections: list[Tensor], cu_seqlens: Tensor, key_counts: Tensor | None, seed: Tensor | None,
    max_seqlen: int, dropout_p: float, causal: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the base-2 log of each softmax's denominator as [heads, tokens]."""
    out, log2_sum = _outputs(projections)
    q, k, v = split_projections(projections)
    settings = attention_forward_settings(gpu_of(q.device), **problem(q, max_seqlen, dropout_p))
    grid, shared = shared_arguments(q, cu_seqlens, key_counts, seed, dropout_p, causal,
                                    settings["BLOCK_QUERIES"])
    _attention_forward_kernel[grid](*map(matrix, (q, k, v, out)), log2_sum, **shared, **settings)
    return out, log2_sum
