"""Attention over sequences packed end to end."""

from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product
from fusedml.functional._checks import check_floating, check_indices, check_operand, check_probability, is_free_to_read
from fusedml.functional.attention import head_size_obstacle


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    key_counts: Tensor | None = None,
) -> Tensor:
    """Self-attention within each packed sequence. `q`, `k`, `v` and the result are [tokens, heads, dim].

    Sequence i is tokens cu_seqlens[i] to cu_seqlens[i + 1], and none is longer than `max_seqlen`. Repeating
    the last entry adds empty sequences. Tokens after it give zeros, and get zero gradients.

    With `key_counts`, only the first key_counts[i] tokens of sequence i are attended to. The rest still attend,
    as padding does in a padded batch.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_floating(name, tensor)
    if q.ndim != 3:
        raise ValueError(f"q must be [tokens, heads, dim], not {list(q.shape)}")
    q, k, v = for_product(q), for_product(k), for_product(v)
    check_operand("k", k, q.shape, q.device, q.dtype)
    check_operand("v", v, q.shape, q.device, q.dtype)
    return _attend([q, k, v], cu_seqlens, cu_seqlens, key_counts, max_seqlen, dropout_p, is_causal)


def varlen_qkv_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    key_counts: Tensor | None = None,
) -> Tensor:
    """`varlen_attention` on one projection, [tokens, 3, heads, dim], whose gradient is written in one piece."""
    check_floating("qkv", qkv)
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, dim], not {list(qkv.shape)}")
    return _attend([for_product(qkv)], cu_seqlens, cu_seqlens, key_counts, max_seqlen, dropout_p, is_causal)


def varlen_cross_attention(
    q: Tensor,
    kv: Tensor,
    cu_queries: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    *,
    key_counts: Tensor | None = None,
) -> Tensor:
    """`varlen_attention` from other queries, [queries, heads, dim], to one projection, [tokens, 2, heads, dim].

    Queries cu_queries[i] to cu_queries[i + 1] attend to sequence i. `max_seqlen` bounds the keys alone.
    """
    check_floating("q", q)
    check_floating("kv", kv)
    if q.ndim != 3:
        raise ValueError(f"q must be [queries, heads, dim], not {list(q.shape)}")
    q, kv = for_product(q), for_product(kv)
    check_operand("kv", kv, (kv.shape[0], 2, *q.shape[1:]), q.device, q.dtype)
    check_indices("cu_queries", cu_queries, cu_seqlens.shape, q.device)
    _check_offsets("cu_queries", cu_queries, q.shape[0], q)
    return _attend([q, kv], cu_queries, cu_seqlens, key_counts, max_seqlen, dropout_p, False)


def _attend(
    projections: list[Tensor],
    cu_queries: Tensor,
    cu_seqlens: Tensor,
    key_counts: Tensor | None,
    max_seqlen: int,
    dropout_p: float,
    is_causal: bool,
) -> Tensor:
    first = projections[0]
    _check_offsets("cu_seqlens", cu_seqlens, max_seqlen, projections[-1])
    if key_counts is not None:
        check_indices("key_counts", key_counts, (cu_seqlens.shape[0] - 1,), first.device)
    check_probability("dropout_p", dropout_p)
    return backend.choose("varlen_attention", first, head_size_obstacle(first.shape[-1])).varlen_attention(
        projections, cu_queries, cu_seqlens, key_counts, max_seqlen, float(dropout_p), bool(is_causal)
    )


def _check_offsets(name: str, cu_seqlens: Tensor, max_seqlen: int, packed: Tensor) -> None:
    check_indices(name, cu_seqlens, None, packed.device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], not {list(cu_seqlens.shape)}")
    if isinstance(max_seqlen, Tensor):
        raise TypeError("max_seqlen must be an int: reading it from a tensor would wait for the device")
    if is_free_to_read(cu_seqlens):
        lengths = cu_seqlens.diff().tolist()
        if cu_seqlens[0] != 0 or min(lengths, default=0) < 0 or sum(lengths) > packed.shape[0]:
            raise ValueError(f"{name} must start at 0, never fall, and end at or before the {packed.shape[0]} tokens")
        if max(lengths, default=0) > max_seqlen:
            raise ValueError(f"max_seqlen is {max_seqlen}, but a sequence has {max(lengths)} tokens")
