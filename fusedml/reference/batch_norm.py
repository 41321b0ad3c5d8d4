"""torch's batch norm, with the residual and the activation after it."""

import torch.nn.functional as F
from torch import Tensor

from fusedml.reference.row_wise import activate


def batch_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
) -> Tensor:
    if training and batches is not None:
        batches.add_(1)
        momentum = 1 / float(batches) if momentum is None else momentum
    y = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum or 0.0, eps)
    # In place, since batch norm's backward does not need its result.
    if residual is not None:
        y = y.add_(residual) if residual.dtype == y.dtype else y + residual
    return y if activation is None else y.relu_() if activation == "relu" else activate(y, activation)
