"""The losses that boosting minimises, under XGBoost's names. Margins are [rows, outputs]."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SQUARED_ERROR, LOGISTIC, SOFTMAX = "reg:squarederror", "binary:logistic", "multi:softprob"
METRICS = {SQUARED_ERROR: "rmse", LOGISTIC: "logloss", SOFTMAX: "mlogloss"}

_LEAST_HESSIAN = 1e-16
_LEAST_SHARE = 1e-6


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Down the rows, in float64."""
    if weights is None:
        return values.mean(0, dtype=torch.float64)
    return (values * weights[:, None]).sum(0, dtype=torch.float64) / weights.sum(dtype=torch.float64)


def margins_of(objective: str, means: Tensor) -> Tensor:
    """Those whose predictions are these means of the targets."""
    if objective == SQUARED_ERROR:
        return means
    return means.logit(_LEAST_SHARE) if objective == LOGISTIC else means.clamp(min=_LEAST_SHARE).log()


def probabilities(objective: str, margins: Tensor) -> Tensor:
    """[rows, classes]."""
    return torch.cat([-margins, margins], dim=1).sigmoid() if objective == LOGISTIC else margins.softmax(1)


def derivatives(objective: str, margins: Tensor, targets: Tensor) -> Tensor:
    """[rows, outputs, 2]: gradients and hessians. For softmax, `targets` are one-hot."""
    if objective == SQUARED_ERROR:
        return torch.stack([margins - targets, torch.ones_like(margins)], dim=2)
    predicted = margins.sigmoid() if objective == LOGISTIC else margins.softmax(1)
    hessians = predicted * (1 - predicted) if objective == LOGISTIC else 2 * predicted * (1 - predicted)
    return torch.stack([predicted - targets.to(margins.dtype), hessians.clamp_(min=_LEAST_HESSIAN)], dim=2)


def custom_derivatives(objective: Callable[..., Any], margins: Tensor, y: Any) -> Tensor:
    """Calls it as XGBoost's estimators do, with NumPy arrays, or with tensors if `y` is one."""
    predicted = margins.squeeze(1).clone()
    results = objective(y, predicted if isinstance(y, Tensor) else predicted.cpu().numpy())
    parts = [torch.as_tensor(each).to(margins.device, margins.dtype) for each in results]
    if [part.numel() for part in parts] != [margins.numel()] * 2:
        raise ValueError(f"objective must return a gradient and a hessian, each of shape {list(predicted.shape)}")
    pairs = torch.stack([part.reshape(margins.shape) for part in parts], dim=2)
    if (pairs[..., 1] < 0).any():
        raise ValueError("objective returned a negative hessian, which a Newton step cannot use; clip it at zero")
    return pairs


def loss(objective: str, margins: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    margins, targets = margins.double(), targets.double()
    if objective == SQUARED_ERROR:
        return weighted_mean((margins - targets).square(), weights).sqrt()
    if objective == LOGISTIC:
        return weighted_mean(F.binary_cross_entropy_with_logits(margins, targets, reduction="none"), weights)
    return weighted_mean(F.cross_entropy(margins, targets, reduction="none")[:, None], weights)
