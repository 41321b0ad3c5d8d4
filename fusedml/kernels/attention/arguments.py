"""What the three attention launchers work out on the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedml.kernels.launch import ceil_div, dot_precision, padded_for_dot

RUN_TIME_SIZES = ["sequences", "tokens", "key_tokens", "heads"]


def split_projections(projections: list[Tensor]) -> Sequence[Tensor]:
    return projections if len(projections) == 3 else (*projections[:-1], *projections[-1].unbind(-3))


def empty_in_order_of(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """An output whose axes lie in memory as the input's do, so that the caller's next reshape is free."""
    strides = tensor.stride()
    order = sorted(range(tensor.ndim - 1), key=lambda axis: -strides[axis])
    return torch.empty_permuted(shape, [*order, tensor.ndim - 1], dtype=tensor.dtype, device=tensor.device)


def matrix(tensor: Tensor) -> tuple:
    """(pointer, batch stride, token stride, head stride). Packed sequences are a batch of one."""
    strides = tensor.stride()
    return (tensor, 0, strides[0], strides[1]) if len(strides) == 3 else (tensor, *strides[:3])


def _is_by_key(mask: Tensor) -> bool:
    return mask.stride(2) == 0 or mask.shape[2] == 1


def _padded_dim(q: Tensor, v: Tensor) -> int:
    return padded_for_dot(max(q.shape[-1], v.shape[-1]))


def problem(q: Tensor, v: Tensor, mask: Tensor | None, longest: int, dropout_p: float) -> dict[str, int]:
    """What launch settings depend on. Lengths fall in two classes, which bounds the compilations."""
    return {
        "dim": _padded_dim(q, v), "itemsize": q.itemsize, "long": longest > 512, "dropout": dropout_p > 0,
        "masked": mask is not None,
    }


def grid(owned: Tensor, offsets: list[Tensor], tile_length: int) -> tuple[int]:
    """A program for each head and tile of `owned`'s tokens, in the order that `locate` expects."""
    tokens, heads, _ = owned.shape[-3:]
    if not offsets:
        return (owned.shape[0] * heads * ceil_div(tokens, tile_length),)
    return ((tokens // tile_length + offsets[0].shape[0]) * heads,)


def shared_arguments(
    q: Tensor, v: Tensor, mask: Tensor | None, offsets: list[Tensor], key_counts: Tensor | None,
    seed: Tensor | None, scale: float, dropout_p: float, causal: bool,
) -> dict[str, Any]:
    (tokens, heads, dim), (key_tokens, key_heads, value_dim) = q.shape[-3:], v.shape[-3:]
    return {
        "mask": None if mask is None else (mask, *mask.stride()),
        "offsets": tuple(offsets) or None, "key_counts_ptr": key_counts, "seed_ptr": seed,
        "sequences": offsets[0].shape[0] - 1 if offsets else q.shape[0],
        "tokens": tokens, "key_tokens": key_tokens, "heads": heads, "scale": scale, "dropout_p": dropout_p,
        "GROUP": heads // max(key_heads, 1), "DIM": dim, "VALUE_DIM": value_dim, "BLOCK_DIM": _padded_dim(q, v),
        "CAUSAL": causal, "BIASED": mask is not None and mask.is_floating_point(),
        "MASK_BY_KEY": mask is not None and _is_by_key(mask), "PRECISION": dot_precision(q.dtype),
    }
