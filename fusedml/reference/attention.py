"""Attention over packed sequences, as a few dense batches of sequences of about the same length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml.reference.dropout import dropout


def varlen_attention(
    projections: list[Tensor],
    cu_seqlens: Tensor,
    key_counts: Tensor | None,
    max_seqlen: int,
    dropout_p: float,
    causal: bool,
) -> Tensor:
    tokens, heads, dim = projections[0].shape[0], *projections[0].shape[-2:]
    starts, lengths = cu_seqlens[:-1].long(), cu_seqlens.diff().long()
    groups = _group_by_length(lengths, max_seqlen)
    if key_counts is None and _is_one_dense_batch(groups, lengths, tokens):
        parts = projections[0].unbind(1) if len(projections) == 1 else projections
        q, k, v = (part.unflatten(0, (-1, groups[0][1])).transpose(1, 2) for part in parts)
        return dense_attention(q, k, v, None, dropout_p, causal).transpose(1, 2).flatten(0, 1)

    qkv = projections[0] if len(projections) == 1 else torch.stack(projections, dim=1)
    key_counts = lengths if key_counts is None else torch.minimum(key_counts, lengths)
    if tokens == 0 or not groups:
        return qkv[:, 0].masked_fill(qkv.new_ones((), dtype=torch.bool), 0)

    # All groups share one gather and one scatter, since each costs a pass over every token in backward.
    sources, destinations, masks = [], [], []
    for members, length in groups:
        position = torch.arange(length, device=qkv.device)
        slot, real = starts[members, None] + position, position < lengths[members, None]
        sources.append(torch.where(real, slot, slot[:, :1].clamp(max=tokens - 1)).flatten())
        destinations.append(torch.where(real, slot, tokens).flatten())
        visible = position < key_counts[members, None, None, None]
        masks.append(visible & (position <= position[:, None]) if causal else visible)

    batches = qkv.index_select(0, torch.cat(sources)).split([source.shape[0] for source in sources])
    outputs = []
    for batch, visible in zip(batches, masks, strict=True):
        q, k, v = (part.transpose(1, 2) for part in batch.unflatten(0, (-1, visible.shape[-1])).unbind(2))
        outputs.append(dense_attention(q, k, v, visible, dropout_p, False).transpose(1, 2).flatten(0, 1))
    # Padding goes to one spare row at the end.
    out = outputs[0].new_zeros((tokens + 1, heads, dim))
    return out.index_copy_(0, torch.cat(destinations), torch.cat(outputs))[:tokens]


def _group_by_length(lengths: Tensor, max_seqlen: int) -> list[tuple[Tensor, int]]:
    """Each group's sequences and its longest length. No member is a quarter shorter than that, or 8 tokens."""
    if torch.compiler.is_compiling():  # lengths cannot be read while tracing
        return [(torch.arange(lengths.shape[0], device=lengths.device), max(max_seqlen, 1))]
    groups: list[tuple[list[int], int]] = []
    for index, length in sorted(enumerate(lengths.tolist()), key=lambda pair: -pair[1]):
        if length <= 0:
            break
        if not groups or length < groups[-1][1] - max(groups[-1][1] // 4, 8):
            groups.append(([], length))
        groups[-1][0].append(index)
    return [(torch.tensor(members, device=lengths.device), length) for members, length in groups]


def _is_one_dense_batch(groups: list[tuple[Tensor, int]], lengths: Tensor, tokens: int) -> bool:
    if torch.compiler.is_compiling() or len(groups) != 1:
        return False
    members, length = groups[0]
    return len(members) * length == tokens == int(lengths.sum())


def dense_attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, dropout_p: float, causal: bool) -> Tensor:
    if dropout_p == 0 or not q.is_cpu or q.itemsize == 2:
        return F.scaled_dot_product_attention(q, k, v, visible, dropout_p, causal)
    # With dropout torch has no fused CPU kernel either, and spelling it out admits a faster mask.
    if causal:
        visible = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril()
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if visible is None:
        return dropout(scores.softmax(-1), dropout_p) @ v
    has_keys = visible.any(-1, keepdim=True)
    scores = scores.add_(q.new_zeros(visible.shape).masked_fill_(has_keys & ~visible, -torch.inf))
    return (dropout(scores.softmax(-1), dropout_p) @ v) * has_keys
