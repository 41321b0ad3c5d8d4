"""Layer norm, alone and fused with what comes before it in a transformer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import norm_dtype
from fusedml.functional._checks import check_floating, check_operand, check_probability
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
        raise ValueError(f"input must end in normalized_shape {list(shape)}, but is {list(input.shape)}")
    check_operand("weight", weight, shape, input.device)
    check_operand("bias", bias, shape, input.device)
    weight, bias = (None if tensor is None else tensor.flatten() for tensor in (weight, bias))
    rows = as_rows(input, len(shape))
    chosen = backend.choose("layer_norm", rows, norm_obstacle(rows.shape[1]))
    y = chosen.add_layer_norm(rows, None, None, weight, bias, float(eps), 0.0, norm_dtype(rows, rows.dtype))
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
    check_floating("x", x)
    check_operand("residual", residual, x.shape, x.device)
    for name, vector in (("weight", weight), ("bias", bias), ("input_bias", input_bias)):
        check_operand(name, vector, x.shape[-1:], x.device)
    check_probability("dropout_p", dropout_p)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    obstacle = str(dtype) if dtype == torch.float64 else norm_obstacle(x.shape[-1])
    y = backend.choose("add_layer_norm", x, obstacle).add_layer_norm(
        as_rows(x),
        input_bias,
        None if residual is None else as_rows(residual),
        weight,
        bias,
        float(eps),
        float(dropout_p),
        norm_dtype(x, dtype),
    )
    return shaped_like(y, x)
