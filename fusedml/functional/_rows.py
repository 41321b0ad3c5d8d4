"""Row-wise operations take any rank, and their backends take matrices."""

import math

from torch import Tensor

# A row has to fit in one program's registers.
_WIDEST_NORM = 16384


def as_rows(tensor: Tensor, row_dims: int = 1) -> Tensor:
    if tensor.ndim == 2 and row_dims == 1:  # even a view costs host time, forward and backward
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-row_dims]), math.prod(tensor.shape[-row_dims:]))


def shaped_like(rows: Tensor, tensor: Tensor) -> Tensor:
    return rows if rows.shape == tensor.shape else rows.view(tensor.shape)


def norm_obstacle(width: int) -> str | None:
    return None if 0 < width <= _WIDEST_NORM else f"rows that are empty or wider than {_WIDEST_NORM}"
