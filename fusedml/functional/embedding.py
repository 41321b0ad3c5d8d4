"""A transformer's input embeddings."""

from collections.abc import Sequence

from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import norm_dtype
from fusedml.functional._checks import (
    check_floating,
    check_index_range,
    check_indices,
    check_operand,
    check_probability,
)
from fusedml.functional._rows import norm_obstacle


def embedding_layer_norm(
    ids: Sequence[Tensor],
    tables: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    padding_idx: int | None = None,
) -> Tensor:
    """dropout(layer_norm(tables[0][ids[0]] + tables[1][ids[1]] + ...)).

    For BERT the tables are those of words, positions and token types. All `ids` have one shape. Row
    `padding_idx` of the first table gets no gradient, as in `torch.nn.Embedding`.
    """
    if isinstance(ids, Tensor) or isinstance(tables, Tensor) or not 0 < len(ids) == len(tables):
        raise ValueError("ids and tables must be lists of the same length, with a tensor for each lookup")
    first = tables[0]
    check_floating("tables[0]", first, least_dims=2)
    width = first.shape[-1]
    for i, (index, table) in enumerate(zip(ids, tables, strict=True)):
        check_operand(f"tables[{i}]", table, (table.shape[0], width), first.device, first.dtype)
        check_indices(f"ids[{i}]", index, ids[0].shape if i else None, first.device)
        check_index_range(f"ids[{i}]", index, table.shape[0])
    for name, vector in (("weight", weight), ("bias", bias)):
        check_floating(name, vector)
        check_operand(name, vector, (width,), first.device)
    check_probability("dropout_p", dropout_p)
    if padding_idx is not None:
        if not -first.shape[0] <= padding_idx < first.shape[0]:
            raise ValueError(f"padding_idx {padding_idx} is outside tables[0], which has {first.shape[0]} rows")
        padding_idx %= first.shape[0]

    y = backend.choose("embedding_layer_norm", first, norm_obstacle(width)).embedding_layer_norm(
        list(tables),
        [index.flatten() for index in ids],
        weight,
        bias,
        float(eps),
        float(dropout_p),
        padding_idx,
        norm_dtype(first, first.dtype),
    )
    return y if ids[0].ndim == 1 else y.view(*ids[0].shape, width)
