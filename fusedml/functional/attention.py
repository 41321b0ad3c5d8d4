"""Attention over a dense batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product
from fusedml.functional._checks import (
    ArgumentTypeError,
    ArgumentValueError,
    check_floating,
    check_operand,
    check_probability,
)

_LARGEST_HEAD = 256


def head_size_obstacle(*sizes: int) -> str | None:
    return None if min(sizes) > 0 and max(sizes) <= _LARGEST_HEAD else f"head sizes outside 1 to {_LARGEST_HEAD}"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`.

    A query whose keys are all False or -inf gives zeros. `attn_mask` and `is_causal` may be given together.
    Nested tensors are left to torch.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_floating(name, tensor, least_dims=2)
    if query.is_nested:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query, key, value = for_product(query), for_product(key), for_product(value)
    check_operand("key", key, (*key.shape[:-1], query.shape[-1]), query.device, query.dtype)
    check_operand("value", value, (*value.shape[:-2], key.shape[-2], value.shape[-1]), query.device, query.dtype)
    if enable_gqa:
        key, value = _matching_groups(query, key, value)

    leading = _leading_shape(query, key, value, enable_gqa)
    key_leading = (*leading[:-1], key.shape[-3]) if enable_gqa else leading
    mask = _checked_mask(attn_mask, (*leading, query.shape[-2], key.shape[-2]), query)
    if mask is not None and len(leading) != 2:
        mask = _as_four_dims(mask, (*leading[:-1], *mask.shape[-3:-2]))
    if scale is not None and not scale > 0:  # the kernel takes each row's maximum before it scales
        query, scale = query * scale, 1.0
    projections = [_as_four_dims(query, leading), _as_four_dims(key, key_leading), _as_four_dims(value, key_leading)]
    out = _attend([each.transpose(1, 2) for each in projections], mask, scale, dropout_p, is_causal).transpose(1, 2)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[-2:])


def qkv_attention(
    qkv: Tensor | Sequence[Tensor], attn_mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False
) -> Tensor:
    """Attention in the layout that projections come in. The result is [batch, length, heads, dim].

    `qkv` is one projection, [batch, length, 3, heads, dim], whose gradient is then written in one piece. Or it is
    (q, k, v), each [batch, length, heads, dim]. `attn_mask` broadcasts to [batch, heads, queries, keys].
    """
    projections = [qkv] if isinstance(qkv, Tensor) else qkv
    for projection in projections:
        check_floating("qkv", projection)
    projections = [for_product(projection) for projection in projections]
    first, shape = projections[0], projections[0].shape
    if (len(projections), len(shape)) not in ((1, 5), (3, 4)) or (len(shape) == 5 and shape[2] != 3):
        raise ArgumentValueError(f"qkv must be [batch, length, 3, heads, dim] or three of 4 dims, not {list(shape)}")
    keys = projections[-1].shape[1] if projections[-1].ndim > 1 else 0
    for name, projection in zip("kv", projections[1:], strict=False):
        check_operand(name, projection, (shape[0], keys, *shape[2:]), first.device, first.dtype)
    mask = _checked_mask(attn_mask, (shape[0], shape[-2], shape[1], keys), first)
    return _attend(projections, mask, None, dropout_p, is_causal)


def _attend(
    projections: list[Tensor], mask: Tensor | None, scale: float | None, dropout_p: float, is_causal: bool
) -> Tensor:
    check_probability("dropout_p", dropout_p)
    dim, value_dim = projections[0].shape[-1], projections[-1].shape[-1]
    chosen = backend.choose("attention", projections[0], head_size_obstacle(dim, value_dim))
    scale = 1 / math.sqrt(max(dim, 1)) if scale is None else float(scale)
    return chosen.dense_attention(projections, mask, scale, float(dropout_p), bool(is_causal))


def _matching_groups(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    for name, tensor in (("key", key), ("value", value)):
        if min(query.ndim, tensor.ndim) < 3 or tensor.shape[-3] == 0 or query.shape[-3] % tensor.shape[-3]:
            raise ArgumentValueError(
                f"enable_gqa: the heads of {name} {list(tensor.shape)} must divide those of query {list(query.shape)}"
            )
    if key.shape[-3] == value.shape[-3]:
        return key, value
    heads = math.lcm(key.shape[-3], value.shape[-3])
    return key.repeat_interleave(heads // key.shape[-3], -3), value.repeat_interleave(heads // value.shape[-3], -3)


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[int, ...]:
    """The batch dimensions and heads that the three broadcast to."""
    shapes = [query.shape[:-2], *((*each.shape[:-3], 1) if grouped else each.shape[:-2] for each in (key, value))]
    if shapes[0] == shapes[1] == shapes[2]:
        return tuple(shapes[0])
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError as error:
        raise ArgumentValueError(
            f"key {list(key.shape)} and value {list(value.shape)} do not broadcast with query {list(query.shape)}; "
            "for fewer key heads than query heads, pass enable_gqa=True"
        ) from error


def _as_four_dims(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """[batch, heads, rows, columns], with every dimension before the heads counted as batch."""
    if tensor.shape[:-2] != tuple(leading):
        tensor = tensor.expand(*leading, -1, -1)
    if len(leading) == 2:
        return tensor
    return tensor.reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), *tensor.shape[-2:])


def _checked_mask(mask: Any, scores_shape: tuple[int, ...], query: Tensor) -> Tensor | None:
    """The mask with as many dimensions as the scores."""
    if mask is None:
        return None
    if hasattr(mask, "_materialize"):  # a torch.nn.attention.bias.CausalBias, whose storage is a placeholder
        mask = mask._materialize(query.device)
    if mask.is_floating_point() and mask.dtype not in (query.dtype, torch.float32):
        mask = for_product(mask)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ArgumentTypeError(f"attn_mask must be bool, float32 or {query.dtype} like the query, not {mask.dtype}")
    if mask.device != query.device:
        raise ArgumentValueError(f"attn_mask is on {mask.device}, but the other inputs are on {query.device}")
    missing = len(scores_shape) - mask.ndim
    if missing < 0 or any(
        size != 1 and size != full for size, full in zip(mask.shape, scores_shape[missing:], strict=True)
    ):
        raise ArgumentValueError(f"attn_mask {list(mask.shape)} does not broadcast to the scores, {list(scores_shape)}")
    return mask[(None,) * missing] if missing else mask
