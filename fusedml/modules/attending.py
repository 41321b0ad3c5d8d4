"""The attention of the one fused layer: from hidden states, through the projections, to every head's output."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml import backend, functional
from fusedml.modules.blocks import apply_linear
from fusedml.modules.hooks import is_plain_linear
from fusedml.modules.packing import Sequences


def self_attention(
    x: Tensor,
    projections: Sequence[Any],
    head_size: int,
    where: Sequences | Tensor | None,
    dropout_p: float,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """On [tokens, width] if `where` gives their sequences, and otherwise on [batch, length, width] with that mask.

    Returns the heads' outputs, and the rows of x that they belong to, for use as the residual.
    """
    if isinstance(where, Sequences) and where.picks is not None:
        kv, x = _project_jointly(x, projections[1:], where.picks.slots)
        q, x = _project_jointly(x, projections[:1])
        q, kv = q.unflatten(-1, (-1, head_size)), kv.unflatten(-1, (2, -1, head_size))
        offsets = where.picks.cu_queries, where.cu_seqlens, where.max_seqlen
        return functional.varlen_cross_attention(q, kv, *offsets, dropout_p, key_counts=where.key_counts).flatten(-2), x
    if _worth_joining(x, projections):
        qkv, x = _joint_linear(x, projections, None)
        return attend_to_itself(qkv, head_size, where, dropout_p, causal), x
    if not isinstance(where, Sequences):
        return cross_attention(x, x, projections, head_size, where, dropout_p, causal), x
    q, k, v = (apply_linear(linear, x).unflatten(-1, (-1, head_size)) for linear in projections)
    return functional.varlen_attention(
        q, k, v, where.cu_seqlens, where.max_seqlen, dropout_p, causal, key_counts=where.key_counts
    ).flatten(-2), x


def attend_to_itself(
    qkv: Tensor, head_size: int, where: Sequences | Tensor | None, dropout_p: float, causal: bool
) -> Tensor:
    if where is None and dropout_p == 0 and backend.prefers_torch(qkv):
        q, k, v = qkv.chunk(3, -1)
        return attend(q, k, v, head_size, None, 0.0, causal)
    qkv = qkv.unflatten(-1, (3, -1, head_size))
    if not isinstance(where, Sequences):
        return functional.qkv_attention(qkv, where, dropout_p, causal).flatten(-2)
    return functional.varlen_qkv_attention(
        qkv, where.cu_seqlens, where.max_seqlen, dropout_p, causal, key_counts=where.key_counts
    ).flatten(-2)


def cross_attention(
    x: Tensor,
    memory: Tensor,
    projections: Sequence[Any],
    head_size: int,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool = False,
) -> Tensor:
    q, k, v = (apply_linear(linear, source) for linear, source in zip(projections, (x, memory, memory), strict=True))
    return attend(q, k, v, head_size, mask, dropout_p, causal)


def attend(
    q: Tensor, k: Tensor, v: Tensor, head_size: int, mask: Tensor | None, dropout_p: float, causal: bool
) -> Tensor:
    """On and to [batch, length, width]."""
    qkv = [each.view(*each.shape[:2], each.shape[2] // head_size, head_size) for each in (q, k, v)]
    if mask is None and dropout_p == 0 and backend.prefers_torch(q):
        q, k, v = (each.transpose(1, 2) for each in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)
    return functional.qkv_attention(qkv, mask, dropout_p, causal).flatten(2)


def _project_jointly(x: Tensor, projections: Sequence[Any], picks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if _worth_joining(x, projections):
        return _joint_linear(x, projections, picks)
    joint = torch.cat([apply_linear(linear, x) for linear in projections], dim=-1)
    return joint, x if picks is None else x.index_select(0, picks)


def _joint_linear(x: Tensor, projections: Sequence[Any], picks: Tensor | None) -> tuple[Tensor, Tensor]:
    biases = None if projections[0].bias is None else [linear.bias for linear in projections]
    return functional.joint_linear(x, [linear.weight for linear in projections], biases, picks)


def _worth_joining(x: Tensor, projections: Sequence[Any]) -> bool:
    """Whether one product with the weights joined is possible, and saves more than joining them costs."""
    # Joining must not copy more than it saves reading, unless it also saves launches in backward.
    if backend.prefers_torch(x) and x.numel() < 3 * x.shape[-1] ** 2:
        return False
    if not all(map(is_plain_linear, projections)) or len({linear.bias is None for linear in projections}) > 1:
        return False
    # Joined to a weight that learns, a frozen one would have its gradient computed too.
    return not torch.is_grad_enabled() or len({linear.weight.requires_grad for linear in projections}) == 1
