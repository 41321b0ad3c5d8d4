"""The one fused transformer layer, in pieces that take ordinary modules.

Each piece reads the weights of a plain module, and calls any other. So LoRA, quantization and hooks keep working.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml import backend, functional
from fusedml.modules.hooks import is_observed, is_plain, is_plain_linear
from fusedml.modules.normalization import LayerNorm
from fusedml.modules.packing import Sequences

# transformers' classes go by name, so that it need not be imported.
_TRANSFORMERS_GELUS = {
    "GELUActivation": "none",
    "GELUTanh": "tanh",
    "NewGELUActivation": "tanh",
    "AccurateGELUActivation": "tanh",
    "FastGELUActivation": "tanh",
}


class Unbiased(NamedTuple):
    """A linear layer's output, with its bias left for the next kernel to add and to find the gradient of."""

    product: Tensor
    bias: Tensor | None

    def whole(self) -> Tensor:
        return self.product if self.bias is None else self.product + self.bias.to(self.product.dtype)


class Sublayer(NamedTuple):
    """Attention or a feed-forward block, and what joins it to the residual stream."""

    body: Callable[[Tensor], Unbiased]
    dropout: Any
    norm: Any


def run_sublayers(x: Tensor, sublayers: Sequence[Sublayer], norm_first: bool) -> Tensor:
    if not norm_first:
        for body, dropout, norm in sublayers:
            x = add_and_normalize(body(x), dropout, x, norm)[0]
        return x
    # Each sum is fused with the norm of the sublayer that follows it.
    normalized = sublayers[0].norm(x)
    for (body, dropout, _), following in zip(sublayers, sublayers[1:], strict=False):  # noqa: RUF007
        normalized, x = add_and_normalize(body(normalized), dropout, x, following.norm, with_sum=True)
    return x + _dropped(sublayers[-1].body(normalized).whole(), sublayers[-1].dropout)


def rate_of(dropout: Any) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0


def project(linear: Any, x: Tensor) -> Unbiased:
    if not is_plain_linear(linear):
        return Unbiased(linear(x), None)
    return project_with(linear.weight, linear.bias, x)


def project_with(weight: Tensor, bias: Tensor | None, x: Tensor) -> Unbiased:
    # The product adds a bias for nothing. Only a kernel, which also takes its gradient, gains by waiting.
    if backend.prefers_torch(x) or not torch.is_grad_enabled():
        return Unbiased(functional.linear(x, weight, bias), None)
    return Unbiased(functional.linear(x, weight), bias)


def apply_linear(linear: Any, x: Tensor) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias) if is_plain_linear(linear) else linear(x)


def self_attention(
    x: Tensor,
    projections: Sequence[Any],
    head_size: int,
    where: Sequences | Tensor | None,
    dropout_p: float,
    causal: bool = False,
) -> Tensor:
    """On [tokens, width] if `where` gives their sequences, and otherwise on [batch, length, width] with that mask."""
    if _worth_joining(x, projections):
        weight = torch.cat([linear.weight for linear in projections])
        bias = None if projections[0].bias is None else torch.cat([linear.bias for linear in projections])
        return attend_to_itself(functional.linear(x, weight, bias), head_size, where, dropout_p, causal)
    if not isinstance(where, Sequences):
        return cross_attention(x, x, projections, head_size, where, dropout_p, causal)
    q, k, v = (apply_linear(linear, x).unflatten(-1, (-1, head_size)) for linear in projections)
    return functional.varlen_attention(
        q, k, v, where.cu_seqlens, where.max_seqlen, dropout_p, causal, key_counts=where.key_counts
    ).flatten(-2)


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


def activated(x: Tensor, linear: Any, activation: Any, dropout: Any = None) -> Tensor:
    """dropout(activation(linear(x))). `activation` is a function or a module."""
    projected = project(linear, x)
    if not _worth_fusing(x, dropout) or (kind := activation_kind(activation)) is None:
        return _dropped(activation(projected.whole()), dropout)
    if kind == "relu":
        return functional.bias_relu(*projected, rate_of(dropout))
    return functional.bias_gelu(*projected, kind, rate_of(dropout))


def activation_kind(activation: Any) -> str | None:
    """Either "relu", or GELU's approximation, or None if there is no kernel to stand in for it."""
    if not isinstance(activation, nn.Module):
        return "relu" if activation is F.relu else "none" if activation is F.gelu else None
    kind = type(activation)
    if is_observed(activation):
        return None
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_GELUS.get(kind.__name__)
    return "relu" if kind is nn.ReLU else str(activation.approximate) if kind is nn.GELU else None


def _worth_joining(x: Tensor, projections: Sequence[Any]) -> bool:
    """Whether one product with the three weights joined is possible, and saves more than joining them costs."""
    # Joining must not copy more than it saves reading, unless it also saves launches in backward.
    if backend.prefers_torch(x) and x.numel() < 3 * x.shape[-1] ** 2:
        return False
    if not all(map(is_plain_linear, projections)) or len({linear.bias is None for linear in projections}) > 1:
        return False
    # Joined to a weight that learns, a frozen one would have its gradient computed too.
    return not torch.is_grad_enabled() or len({linear.weight.requires_grad for linear in projections}) == 1


def add_and_normalize(
    x: Unbiased, dropout: Any, residual: Tensor, norm: Any, with_sum: bool = False
) -> Sequence[Tensor]:
    """norm(dropout(x) + residual) and, if asked for, that sum."""
    if not (
        _worth_fusing(residual, dropout) and is_plain(norm, nn.LayerNorm, LayerNorm) and len(norm.normalized_shape) == 1
    ):
        total = _dropped(x.whole(), dropout) + residual
        return norm(total), total
    arguments = x.product, residual, norm.weight, norm.bias, norm.eps, rate_of(dropout)
    if with_sum:
        return functional.add_layer_norm_with_sum(*arguments, input_bias=x.bias)
    return (functional.add_layer_norm(*arguments, input_bias=x.bias),)


def _worth_fusing(x: Tensor, dropout: Any) -> bool:
    """Without kernels, the functional form gains only by its faster dropout, and its checks take host time."""
    if dropout is not None and not is_plain(dropout, nn.Dropout):
        return False
    return not backend.prefers_torch(x) or rate_of(dropout) > 0


def _dropped(x: Tensor, dropout: Any) -> Tensor:
    return x if dropout is None or (is_plain(dropout, nn.Dropout) and rate_of(dropout) == 0) else dropout(x)
