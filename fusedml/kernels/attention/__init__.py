"""Flash attention over packed sequences: softmax(q @ k.T / sqrt(dim)) @ v within each sequence and head.

`projections` is [q, k, v], each [tokens, heads, dim], or [qkv] of [tokens, 3, heads, dim]. Either is read in
place, and the gradients come back in the same form, so one projection needs no split and no concatenation.
"""

from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.attention.backward import attention_backward
from fusedml.kernels.attention.forward import attention_forward
from fusedml.kernels.launch import contiguous, refuse_double_backward
from fusedml.kernels.pieces.dropout import draw_seed


def _unit_last_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, cu_seqlens: Tensor, key_counts: Tensor | None, max_seqlen: int, dropout_p: float,
        causal: bool, *projections: Tensor,
    ) -> Tensor:
        seed = draw_seed(dropout_p, cu_seqlens.device)
        out, log2_sum = attention_forward(
            list(projections), cu_seqlens, key_counts, seed, max_seqlen, dropout_p, causal,
        )
        ctx.save_for_backward(cu_seqlens, key_counts, seed, out, log2_sum, *projections)
        ctx.max_seqlen, ctx.dropout_p, ctx.causal = max_seqlen, dropout_p, causal
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        cu_seqlens, key_counts, seed, out, log2_sum, *projections = ctx.saved_tensors
        grads = attention_backward(
            projections, cu_seqlens, key_counts, seed, out, log2_sum, grad_out.contiguous(),
            ctx.max_seqlen, ctx.dropout_p, ctx.causal,
        )
        return None, None, None, None, None, *grads


def varlen_attention(
    projections: list[Tensor], cu_seqlens: Tensor, key_counts: Tensor | None, max_seqlen: int,
    dropout_p: float, causal: bool,
) -> Tensor:
    return _Attention.apply(
        cu_seqlens.contiguous(), contiguous(key_counts), max_seqlen, dropout_p, causal,
        *(_unit_last_stride(projection) for projection in projections),
    )
