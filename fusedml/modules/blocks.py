"""The one fused transformer layer, in pieces that take ordinary modules.

Each piece reads the weights of a plain module, and calls any other. So LoRA, quantization and hooks keep working.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedml import backend, functional
from fusedml.functional.feed_forward import bias_activation, linear_with_bias_apart
from fusedml.modules.hooks import is_observed, is_plain, is_plain_linear, is_plain_tensor
from fusedml.modules.normalization import LayerNorm

# transformers' classes go by name, so that it need not be imported.
_TRANSFORMERS_GELUS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
}


class TransposedLinear(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as GPT-2's checkpoints have it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(0.02 * torch.randn(inputs, outputs)), nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.T, self.bias)


class Branch(NamedTuple):
    """A sublayer's output short of its last linear layer, which can then be fused with what follows."""

    x: Tensor
    weight: Tensor | None  # None if x is the output already
    bias: Tensor | None
    residual: Tensor | None = None  # the sublayer's input, if its first kernel handed that back

    def whole(self) -> Tensor:
        return self.x if self.weight is None else functional.linear(self.x, self.weight, self.bias)


@dataclass(slots=True)
class FeedForward:
    up: Any
    activation: Any  # a function or a module
    down: Any
    dropout: Any = None  # of the activations

    def __call__(self, x: Tensor) -> Branch:
        return project(self.down, activated(x, self.up, self.activation, self.dropout))


class Sublayer(NamedTuple):
    """Attention or a feed-forward block, and what joins it to the residual stream."""

    body: Callable[[Tensor], Branch]
    dropout: Any
    norm: Any


def run_sublayers(x: Tensor, sublayers: Sequence[Sublayer], norm_first: bool) -> Tensor:
    if not norm_first:
        for sublayer in sublayers:
            x = post_norm(x, *sublayer)
        return x
    # Each sum is fused with the norm of the sublayer that follows it.
    normalized = sublayers[0].norm(x)
    for (body, dropout, _), following in zip(sublayers, sublayers[1:], strict=False):  # noqa: RUF007
        normalized, x = _normalized_and_sum(body(normalized), dropout, x, following.norm)
    return x + _dropped(sublayers[-1].body(normalized).whole(), sublayers[-1].dropout)


def post_norm(x: Tensor, body: Callable[[Tensor], Branch], dropout: Any, norm: Any) -> Tensor:
    """norm(x + dropout(body(x)))."""
    if isinstance(body, FeedForward) and (activation := _whole_block_activation(x, body, dropout, norm)):
        layers = body.up.weight, body.up.bias, body.down.weight, body.down.bias
        return functional.feed_forward_layer_norm(
            x, *layers, norm.weight, norm.bias, norm.eps, rate_of(dropout), activation, rate_of(body.dropout)
        )
    branch = body(x)
    return add_and_normalize(branch, dropout, x if branch.residual is None else branch.residual, norm)


def add_and_normalize(branch: Branch, dropout: Any, residual: Tensor, norm: Any) -> Tensor:
    if not _fuses_norm(residual, dropout, norm):
        return norm(_dropped(branch.whole(), dropout) + residual)
    rest = residual, norm.weight, norm.bias, norm.eps, rate_of(dropout)
    if branch.weight is None:
        return functional.add_layer_norm(branch.x, *rest)
    return functional.linear_add_layer_norm(branch.x, branch.weight, branch.bias, *rest)


def _normalized_and_sum(branch: Branch, dropout: Any, residual: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    if not _fuses_norm(residual, dropout, norm):
        total = _dropped(branch.whole(), dropout) + residual
        return norm(total), total
    product, bias = _with_bias_apart(branch)
    rest = residual, norm.weight, norm.bias, norm.eps, rate_of(dropout)
    return functional.add_layer_norm_with_sum(product, *rest, input_bias=bias)


def rate_of(dropout: Any) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0


def project(linear: Any, x: Tensor, residual: Tensor | None = None) -> Branch:
    if is_plain_linear(linear):
        return Branch(x, linear.weight, linear.bias, residual)
    if is_plain(linear, TransposedLinear):
        return project_with(linear.weight.T, linear.bias, x, residual)
    return Branch(linear(x), None, None, residual)


def project_with(weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None) -> Branch:
    if is_plain_tensor(weight):
        return Branch(x, weight, bias, residual)
    return Branch(functional.linear(x, weight, bias), None, None, residual)


def apply_linear(linear: Any, x: Tensor) -> Tensor:
    return functional.linear(x, linear.weight, linear.bias) if is_plain_linear(linear) else linear(x)


def output_loss(linear: Any, hidden: Tensor, labels: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """cross_entropy(linear(hidden), labels), in at least float32, for a vector of labels."""
    dtype, options = torch.promote_types(hidden.dtype, torch.float32), options | {"reduction": reduction}
    if not is_plain_linear(linear):
        return functional.cross_entropy(linear(hidden).to(dtype), labels.long(), **options)
    return functional.linear_cross_entropy(hidden, linear.weight, linear.bias, labels, dtype=dtype, **options)


def activated(x: Tensor, linear: Any, activation: Any, dropout: Any = None) -> Tensor:
    """dropout(activation(linear(x))). `activation` is a function or a module."""
    if not _worth_fusing(x, dropout) or (kind := activation_kind(activation)) is None:
        return _dropped(activation(apply_linear(linear, x)), dropout)
    return bias_activation(*_with_bias_apart(project(linear, x)), kind, rate_of(dropout))


def activation_kind(activation: Any) -> str | None:
    """The kernels' name for it, or None if there is no kernel to stand in for it."""
    if not isinstance(activation, nn.Module):
        return next((name for name in ("relu", "gelu", "silu") if activation is getattr(F, name)), None)
    kind = type(activation)
    if is_observed(activation):
        return None
    if kind.__module__ == "transformers.activations":
        return _TRANSFORMERS_GELUS.get(kind.__name__)
    if kind is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(str(activation.approximate))
    return "relu" if kind is nn.ReLU else "silu" if kind is nn.SiLU else None


def _whole_block_activation(x: Tensor, block: FeedForward, dropout: Any, norm: Any) -> str | None:
    """None unless the whole sublayer is to be fused."""
    plain = is_plain_linear(block.up) and is_plain_linear(block.down) and _is_plain_norm(norm)
    return activation_kind(block.activation) if plain and _worth_fusing(x, dropout, block.dropout) else None


def _with_bias_apart(branch: Branch) -> tuple[Tensor, Tensor | None]:
    return (branch.x, None) if branch.weight is None else linear_with_bias_apart(branch.x, branch.weight, branch.bias)


def _fuses_norm(x: Tensor, dropout: Any, norm: Any) -> bool:
    return _worth_fusing(x, dropout) and _is_plain_norm(norm)


def _is_plain_norm(norm: Any) -> bool:
    return is_plain(norm, nn.LayerNorm, LayerNorm) and len(norm.normalized_shape) == 1


def _worth_fusing(x: Tensor, *dropouts: Any) -> bool:
    """Without kernels, the functional form gains only by its faster dropout, and its checks take host time.

    With any dropout the answer does not depend on the grad mode, so checkpointing redraws the same masks.
    """
    if not all(dropout is None or is_plain(dropout, nn.Dropout) for dropout in dropouts):
        return False
    return not backend.prefers_torch(x) or any(map(rate_of, dropouts))


def _dropped(x: Tensor, dropout: Any) -> Tensor:
    return x if dropout is None or (is_plain(dropout, nn.Dropout) and rate_of(dropout) == 0) else dropout(x)
