"""Stretches of a transformer layer that span matrix products.

In half precision and up to a width of 256, each is one kernel forward and one backward, beside the products for the
weights' gradients. Otherwise it is composed from the single operations.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product, norm_dtype, product_dtype
from fusedml.functional._checks import (
    ArgumentTypeError,
    ArgumentValueError,
    check_activation,
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    check_probability,
)
from fusedml.functional._rows import as_rows, shaped_like
from fusedml.functional.feed_forward import bias_activation, linear, linear_with_bias_apart
from fusedml.functional.normalization import add_layer_norm


def joint_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] | None = None, picks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs of linear layers of one shape, side by side, and `x` itself or its rows `picks`.

    Use the second result as the residual: its gradient is then added in the same pass as the layers'.
    """
    check_floating("x", x)
    if isinstance(weights, Tensor) or not weights or (biases is not None and len(biases) != len(weights)):
        raise ArgumentValueError("weights must be a list of matrices, and biases a list of the same length or None")
    if picks is not None:
        if x.ndim != 2:
            raise ArgumentValueError(f"picks needs an x of [rows, width], not {list(x.shape)}")
        check_indices("picks", picks, (picks.numel(),), x.device)
        check_index_range("picks", picks, x.shape[0])
    biases, outputs = list(biases or ()), len(weights[0])
    for weight in weights:
        _check_weight("weights", weight, (outputs, x.shape[-1]), x)
    for bias in biases:
        check_operand("biases", bias, (outputs,), x.device, biases[0].dtype)

    if (fusions := backend.fusions_for(weights[0], product_dtype(x), x.shape[-1])) is None:
        y = linear(x, _joined(weights), _joined(biases) if biases else None)
        return y, x if picks is None else x.index_select(0, picks)
    y, residual = fusions.joint_linear(as_rows(x), [for_product(weight) for weight in weights], biases, picks)
    return (y, residual) if x.ndim == 2 else (y.view(*x.shape[:-1], y.shape[1]), residual.view(x.shape))


def linear_add_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
) -> Tensor:
    """layer_norm(dropout(linear(x, weight, bias)) + residual) over the last dimension."""
    check_floating("x", x)
    check_floating("residual", residual)
    width = residual.shape[-1]
    _check_weight("weight", weight, (width, x.shape[-1]), x)
    fusions = backend.fusions_for(weight, product_dtype(x), width)
    if fusions is None or residual.dtype == torch.float64:
        product, bias = linear_with_bias_apart(x, weight, bias)
        return add_layer_norm(product, residual, norm_weight, norm_bias, eps, dropout_p, input_bias=bias)

    check_operand("residual", residual, (*x.shape[:-1], width), x.device)
    _check_vectors(x, width, bias=bias, norm_weight=norm_weight, norm_bias=norm_bias)
    check_probability("dropout_p", dropout_p)
    x, weight = for_product(x), for_product(weight)
    options = float(eps), float(dropout_p), norm_dtype(x, torch.promote_types(x.dtype, residual.dtype))
    y = fusions.linear_add_layer_norm(as_rows(x), weight, bias, as_rows(residual), norm_weight, norm_bias, *options)
    return shaped_like(y, residual)


def feed_forward_layer_norm(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    activation: str = "gelu",
    activation_dropout_p: float = 0.0,
) -> Tensor:
    """layer_norm(x + dropout(down(dropout(activation(up(x)))))). The activation is named as in `batch_norm_act`."""
    check_floating("x", x)
    check_floating("up_weight", up_weight, least_dims=2)
    units, width = up_weight.shape[0], x.shape[-1]
    _check_weight("up_weight", up_weight, (units, width), x)
    _check_weight("down_weight", down_weight, (width, units), x)
    check_activation(activation)
    check_probability("activation_dropout_p", activation_dropout_p)
    if (fusions := backend.fusions_for(up_weight, product_dtype(x), width)) is None:
        hidden = bias_activation(*linear_with_bias_apart(x, up_weight, up_bias), activation, activation_dropout_p)
        return linear_add_layer_norm(hidden, down_weight, down_bias, x, norm_weight, norm_bias, eps, dropout_p)

    _check_vectors(x, units, up_bias=up_bias)
    _check_vectors(x, width, down_bias=down_bias, norm_weight=norm_weight, norm_bias=norm_bias)
    check_probability("dropout_p", dropout_p)
    up, down = for_product(up_weight), for_product(down_weight)
    parameters = up, up_bias, down, down_bias, norm_weight, norm_bias
    options = float(eps), activation, float(dropout_p), float(activation_dropout_p)
    out_dtype = norm_dtype(x, torch.promote_types(x.dtype, up.dtype))
    return shaped_like(fusions.feed_forward_layer_norm(as_rows(x), *parameters, *options, out_dtype), x)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


def _check_weight(name: str, weight: Tensor, shape: tuple[int, int], x: Tensor) -> None:
    check_floating(name, weight)
    check_operand(name, weight, shape, x.device)
    if weight.dtype != x.dtype and product_dtype(weight) != product_dtype(x):
        raise ArgumentTypeError(f"{name} must be {x.dtype} like x, not {weight.dtype}")


def _check_vectors(x: Tensor, size: int, **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        check_operand(name, vector, (size,), x.device)
