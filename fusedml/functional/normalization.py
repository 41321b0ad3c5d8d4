"""Layer norm, alone and fused with what comes before it in a transformer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import norm_dtype
from fusedml.functional._checks import ArgumentValueError, check_floating, check_operand, check_probability
from fusedml.functional._rows import as_rows, norm_obstacle, shaped_like


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    check_floating("input", input)
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ArgumentValueError(f"input must end in normalized_shape {list(shape)}, but is {list(input.shape)}")
    check_operand("weight", weight, shape, input.device)
    check_operand("bias", bias, shape, input.device)
    weight, bias = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
    rows = as_rows(input, len(shape))
    chosen = backend.choose("layer_norm", rows, norm_obstacle(rows.shape[1]))
    [y] = chosen.add_layer_norm(rows, None, None, weight, bias, float(eps), 0.0, norm_dtype(rows, rows.dtype), None)
    return shaped_like(y, input)


def add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    *,
    input_bias: Tensor | None = None,
) -> Tensor:
    """layer_norm(dropout(x + input_bias) + residual) over the last dimension.

    `input_bias` is for the bias of the linear layer that made `x`, whose gradient then costs no extra pass.
    The result has the dtype of `x + residual`, or float32 under autocast on a GPU.
    """
    return _add_layer_norm(x, residual, weight, bias, eps, dropout_p, input_bias, with_sum=False)[0]


def add_layer_norm_with_sum(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    *,
    input_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_layer_norm`, and also the sum that it normalized, which a pre-norm layer carries on as its residual."""
    y, total = _add_layer_norm(x, residual, weight, bias, eps, dropout_p, input_bias, with_sum=True)
    return y, total


def _add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_p: float,
    input_bias: Tensor | None,
    with_sum: bool,
) -> list[Tensor]:
    check_floating("x", x)
    shape, device = x.shape, x.device
    check_operand("residual", residual, shape, device)
    for name, vector in (("weight", weight), ("bias", bias), ("input_bias", input_bias)):
        check_operand(name, vector, (shape[-1],), device)
    check_probability("dropout_p", dropout_p)
    dtype = x.dtype
    if residual is not None and residual.dtype != dtype:
        dtype = torch.promote_types(dtype, residual.dtype)
    obstacle = str(dtype) if dtype == torch.float64 else norm_obstacle(shape[-1])
    outputs = backend.choose("add_layer_norm", x, obstacle).add_layer_norm(
        as_rows(x),
        input_bias,
        None if residual is None else as_rows(residual),
        weight,
        bias,
        float(eps),
        float(dropout_p),
        norm_dtype(x, dtype),
        dtype if with_sum else None,
    )
    return [shaped_like(output, x) for output in outputs]
