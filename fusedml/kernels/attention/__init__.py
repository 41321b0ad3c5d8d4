"""Flash attention: softmax(q @ k.T * scale + mask) @ v for each sequence and head, on one set of kernels.

A dense batch is [batch, tokens, heads, dim] in any memory order, and packed sequences are [tokens, heads, dim].
`projections` is [q, k, v], or [q, kv] or [qkv] with an axis of 2 or 3 before the heads. Each is read in place, and
the gradients come back in the same form, so one projection needs no split and no concatenation.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.attention.backward import attention_backward
from fusedml.kernels.attention.forward import attention_forward
from fusedml.kernels.launch import contiguous, differentiably, refuse_double_backward
from fusedml.kernels.pieces.dropout import draw_seed


def _unit_last_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mask: Tensor | None, offsets: list[Tensor], key_counts: Tensor | None, longest: int,
        scale: float, dropout_p: float, causal: bool, *projections: Tensor,
    ) -> Tensor:
        seed = draw_seed(dropout_p, projections[0].device)
        ctx.options = longest, scale, dropout_p, causal
        out, stats = attention_forward(list(projections), mask, offsets, key_counts, seed, *ctx.options)
        ctx.save_for_backward(mask, key_counts, seed, out, stats, *offsets, *projections)
        ctx.offsets = len(offsets)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        mask, key_counts, seed, out, stats, *rest = ctx.saved_tensors
        offsets, projections = rest[: ctx.offsets], rest[ctx.offsets :]
        learns_mask = mask is not None and ctx.needs_input_grad[0]
        grad_mask, *grads = attention_backward(
            projections, mask, learns_mask, offsets, key_counts, seed, out, stats, _unit_last_stride(grad_out),
            *ctx.options,
        )
        return grad_mask if learns_mask else None, None, None, None, None, None, None, *grads


def varlen_attention(
    projections: list[Tensor], cu_queries: Tensor, cu_seqlens: Tensor, key_counts: Tensor | None, max_seqlen: int,
    dropout_p: float, causal: bool,
) -> Tensor:
    return differentiably(
        _Attention, None, [cu_queries.contiguous(), cu_seqlens.contiguous()], contiguous(key_counts), max_seqlen,
        projections[0].shape[-1] ** -0.5, dropout_p, causal, *map(_unit_last_stride, projections),
    )


def dense_attention(
    projections: list[Tensor], mask: Tensor | None, scale: float, dropout_p: float, causal: bool,
) -> Tensor:
    """`mask` has four dimensions, and broadcasts to [batch, heads, queries, keys]. `scale` is positive."""
    first, last = projections[0], projections[-1]
    if mask is not None:
        mask = mask.expand(first.shape[0], first.shape[-2], first.shape[1], last.shape[1])
    return differentiably(
        _Attention, mask, [], None, first.shape[1], scale, dropout_p, causal, *map(_unit_last_stride, projections),
    )
