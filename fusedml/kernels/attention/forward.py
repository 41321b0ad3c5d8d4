"""Attention's forward pass. A program takes a tile of queries through the keys with an online softmax."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.attention import arguments
from fusedml.kernels.attention.scores import fold_scores, keys_for_queries, mask_scores, store_statistics
from fusedml.kernels.attention.tiles import first_statistic, load_tokens, locate, select, store_tokens
from fusedml.kernels.launch import launcher
from fusedml.kernels.pieces.dropout import keep_in_product, keep_scale
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit(do_not_specialize=arguments.RUN_TIME_SIZES)
def _attention_forward_kernel(q_matrix, k_matrix, v_matrix, out_matrix, stats_ptr,
                              mask, offsets, key_counts_ptr, seed_ptr,
                              sequences, tokens, key_tokens, heads, scale, dropout_p,
                              GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAUSAL: tl.constexpr,
                              BIASED: tl.constexpr, MASK_BY_KEY: tl.constexpr, PRECISION: tl.constexpr,
                              BLOCK_DIM: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr):
    first_query, head, sequence, place, key_place, queries, _, visible = locate(
        offsets, key_counts_ptr, sequences, tokens, key_tokens, heads, False, BLOCK_QUERIES)
    if first_query >= queries:
        return
    k_view, v_view = select(k_matrix, key_place, head // GROUP), select(v_matrix, key_place, head // GROUP)
    query, key = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_KEYS)
    if seed_ptr is not None:
        seed = tl.load(seed_ptr)
    q = load_tokens(select(q_matrix, place, head), first_query, queries, BLOCK_QUERIES, DIM, BLOCK_DIM)
    row_max = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
    out = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)

    begin, end = keys_for_queries(mask, place, head, first_query, visible, BLOCK_QUERIES, BLOCK_KEYS,
                                  CAUSAL, BIASED, MASK_BY_KEY)
    for first_key in range(begin, end, BLOCK_KEYS):
        k = load_tokens(k_view, first_key, visible, BLOCK_KEYS, DIM, BLOCK_DIM)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores = mask_scores(scores, scale, mask, place, head, first_query, query[:, None], queries,
                             first_key, key[None, :], visible, BLOCK_KEYS, CAUSAL, BIASED, MASK_BY_KEY)
        weights, shrink, row_max, row_sum = fold_scores(scores, scale, row_max, row_sum, BIASED)
        if seed_ptr is not None:
            keep = keep_in_product(seed, dropout_p, sequence * heads + head, first_query, query[:, None],
                                  first_key, key[None, :])
            weights = tl.where(keep, weights, 0.0)
        v = load_tokens(v_view, first_key, visible, BLOCK_KEYS, VALUE_DIM, BLOCK_DIM)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None], input_precision=PRECISION)

    out *= (keep_scale(dropout_p) / tl.where(row_sum == 0.0, 1.0, row_sum))[:, None]
    store_tokens(select(out_matrix, place, head), first_query, queries, out, VALUE_DIM)
    store_statistics(stats_ptr, first_statistic(place, head, heads, tokens) + first_query + query,
                     first_query + query < queries, row_max, row_sum, BIASED)


@Tunable
def attention_forward_settings(gpu: Gpu, dim: int, itemsize: int, long: bool, dropout: bool, masked: bool) -> Settings:
    if itemsize == 4:
        queries, keys = (64, 32) if dim <= 64 else (32, 16)
        return {"BLOCK_QUERIES": queries, "BLOCK_KEYS": keys, "num_warps": 4, "num_stages": 1 + (dim <= 128)}
    if long and dim <= 128 and not masked:
        stages = 3 if dim <= 64 or gpu.capability == 90 else 2
        return {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": stages}
    return {"BLOCK_QUERIES": 64, "BLOCK_KEYS": 64 if dim <= 64 else 32, "num_warps": 4, "num_stages": 2}


def _outputs_for(q: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = q.shape
    statistics = 2 if mask is not None and mask.is_floating_point() else 1
    out = arguments.empty_in_order_of(q, (*batch, tokens, heads, v.shape[-1]))
    return out, q.new_empty((*batch, heads, tokens, statistics), dtype=torch.float32)


def _outputs(projections: list[Tensor], mask: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    q, _k, v = arguments.split_projections(projections)
    return _outputs_for(q, v, mask)


@launcher(_outputs)
def attention_forward(
    projections: list[Tensor], mask: Tensor | None, offsets: list[Tensor], key_counts: Tensor | None,
    seed: Tensor | None, longest: int, scale: float, dropout_p: float, causal: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and each query's softmax statistics."""
    q, k, v = arguments.split_projections(projections)
    out, stats = _outputs_for(q, v, mask)
    shared = arguments.shared_arguments(q, v, mask, offsets, key_counts, seed, scale, dropout_p, causal)
    settings = attention_forward_settings(gpu_of(q.device), **arguments.problem(q, v, mask, longest, dropout_p))
    _attention_forward_kernel[arguments.grid(q, offsets, settings["BLOCK_QUERIES"])](
        *map(arguments.matrix, (q, k, v, out)), stats, **shared, **settings,
    )
    return out, stats
