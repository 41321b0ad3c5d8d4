"""The operations that treat each row of a matrix alone."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml.reference.dropout import dropout


def add_layer_norm(
    x: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dropout_p: float,
    out_dtype: torch.dtype,
    total_dtype: torch.dtype | None,
) -> tuple[Tensor, ...]:
    total = dropout(x if input_bias is None else x + input_bias, dropout_p)
    if residual is not None:
        total = total + residual
    dtypes = [tensor.dtype for tensor in (total, weight, bias) if tensor is not None]
    dtype = functools.reduce(torch.promote_types, dtypes, out_dtype)
    weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (weight, bias))
    y = F.layer_norm(total.to(dtype), total.shape[-1:], weight, bias, eps).to(out_dtype)
    return (y,) if total_dtype is None else (y, total.to(total_dtype))


def bias_activation(x: Tensor, bias: Tensor | None, activation: str, dropout_p: float) -> Tensor:
    total = x if bias is None else x + bias
    return dropout(activate(total, activation).to(x.dtype), dropout_p)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation in ("relu", "silu"):
        return F.relu(x) if activation == "relu" else F.silu(x)
    return F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def embedding_layer_norm(
    tables: list[Tensor],
    ids: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dropout_p: float,
    padding_idx: int | None,
    out_dtype: torch.dtype,
) -> Tensor:
    total = F.embedding(ids[0], tables[0], padding_idx)
    for table, index in zip(tables[1:], ids[1:], strict=True):
        total = total + F.embedding(index, table)
    return dropout(add_layer_norm(total, None, None, weight, bias, eps, 0.0, out_dtype, None)[0], dropout_p)
