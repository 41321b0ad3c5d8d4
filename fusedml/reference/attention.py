"""Attention. Packed sequences become a few dense batches, each of sequences of about the same length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml.reference.dropout import dropout
from fusedml.reference.tracing import is_traced


def varlen_attention(
    projections: list[Tensor],
    cu_queries: Tensor,
    cu_seqlens: Tensor,
    key_counts: Tensor | None,
    max_seqlen: int,
    dropout_p: float,
    causal: bool,
) -> Tensor:
    queries, heads, dim = projections[0].shape[0], *projections[0].shape[-2:]
    tokens, lengths, crosses = projections[-1].shape[0], cu_seqlens.diff().long(), len(projections) == 2
    groups = _group_by_length(lengths, max_seqlen)
    if key_counts is None and not crosses and _is_one_dense_batch(groups, lengths, tokens):
        batch = [projection.unflatten(0, (-1, groups[0][1])) for projection in projections]
        return dense_attention(batch, None, dim**-0.5, dropout_p, causal).flatten(0, 1)

    joint = torch.stack(projections, dim=1) if len(projections) == 3 else projections[-1]
    if tokens == 0 or queries == 0 or not groups:
        return (projections[0] + joint[:0].sum() if crosses else joint[:, 0]).masked_fill(lengths.new_ones(()) > 0, 0)
    batches, destinations = _padded(joint, cu_seqlens, groups)
    inputs = [[batch] for batch in batches]
    if crosses:
        counts = cu_queries.diff()
        most = [queries if torch.compiler.is_compiling() else int(counts[members].max()) for members, _ in groups]
        query_groups = [(members, max(count, 1)) for (members, _), count in zip(groups, most, strict=True)]
        query_batches, destinations = _padded(projections[0], cu_queries, query_groups)
        inputs = [[q, *kv.unbind(2)] for q, kv in zip(query_batches, batches, strict=True)]

    key_counts, outputs = lengths if key_counts is None else torch.minimum(key_counts, lengths), []
    for (members, length), batch in zip(groups, inputs, strict=True):
        position = torch.arange(length, device=joint.device)
        visible = position < key_counts[members, None, None, None]
        mask = visible & (position <= position[:, None]) if causal else visible
        outputs.append(dense_attention(batch, mask, dim**-0.5, dropout_p, False).flatten(0, 1))
    out = outputs[0].new_zeros((queries + 1, heads, dim))
    return out.index_copy_(0, destinations, torch.cat(outputs))[:queries]


def _padded(packed: Tensor, cu_seqlens: Tensor, groups: list[tuple[Tensor, int]]) -> tuple[list[Tensor], Tensor]:
    """Each group as a dense batch, and each of their rows' place in `packed`. Padding's is one past the end."""
    starts, lengths, tokens = cu_seqlens[:-1].long(), cu_seqlens.diff(), packed.shape[0]
    sources, places = [], []
    for members, length in groups:
        position = torch.arange(length, device=packed.device)
        slot, real = starts[members, None] + position, position < lengths[members, None]
        sources.append(torch.where(real, slot, slot[:, :1].clamp(max=tokens - 1)).flatten())
        places.append(torch.where(real, slot, tokens).flatten())
    # All groups share one gather and one scatter, since each costs a pass over every token in backward.
    gathered = packed.index_select(0, torch.cat(sources)).split([source.shape[0] for source in sources])
    batches = [rows.unflatten(0, (-1, length)) for rows, (_, length) in zip(gathered, groups, strict=True)]
    return batches, torch.cat(places)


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


def dense_attention(
    projections: list[Tensor], mask: Tensor | None, scale: float, dropout_p: float, causal: bool
) -> Tensor:
    q, k, v = (part.transpose(1, 2) for part in (projections[0].unbind(2) if len(projections) == 1 else projections))
    # With dropout torch has no fused CPU kernel either, and spelling it out admits a faster mask.
    spell_out = (q.is_cpu and dropout_p > 0 and q.itemsize > 2) or _trips_fused_kernels(mask, dropout_p, q, k, v)
    if causal and (spell_out or mask is not None):
        future = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).triu(1)
        hidden = -torch.inf if mask is not None and mask.is_floating_point() else False
        mask, causal = ~future if mask is None else torch.where(future, hidden, mask), False
    if spell_out:
        return _spelled_out(q, k, v, mask, scale, dropout_p).transpose(1, 2)
    grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)
    return out.transpose(1, 2)


def _trips_fused_kernels(mask: Tensor | None, dropout_p: float, *inputs: Tensor) -> bool:
    """Whether torch's own kernels might be wrong here.

    They give NaN when everything is dropped. For a query whose keys are all at, say, finfo.min, they give wrong
    gradients on a CPU, and a wrong output on a GPU.
    """
    if dropout_p == 1:
        return True
    if mask is None or not mask.is_floating_point() or mask.numel() == 0:
        return False
    if mask.is_cpu and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return False
    if not mask.is_cpu or is_traced():  # the mask cannot be read, or not for free
        return True
    highest = mask.detach().amax(-1)
    return bool(((highest < -100) & (highest > -torch.inf)).any())


def _spelled_out(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout_p: float) -> Tensor:
    out_dtype, dtype = q.dtype, torch.promote_types(q.dtype, torch.float32)
    if q.shape[1] != k.shape[1]:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = (q.to(dtype) * scale) @ k.to(dtype).mT
    if mask is None:
        return (dropout(scores.softmax(-1), dropout_p) @ v.to(dtype)).to(out_dtype)
    bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    has_keys = (bias != -torch.inf).any(-1, keepdim=True)
    weights = (scores + torch.where(has_keys, bias, 0)).softmax(-1)
    return ((dropout(weights, dropout_p) @ v.to(dtype)) * has_keys).to(out_dtype)
