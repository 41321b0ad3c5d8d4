"""Batch norm, alone and with a residual and an activation."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedml import backend, functional
from fusedml.functional._checks import check_activation
from fusedml.modules.blocks import activation_kind
from fusedml.modules.hooks import is_plain, is_plain_tensor


class BatchNorm1d(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _fused(self, input) if _suits_kernels(self, input) else super().forward(input)


class BatchNorm2d(nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _fused(self, input) if _suits_kernels(self, input) else super().forward(input)


class BatchNorm3d(nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on the fused kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return _fused(self, input) if _suits_kernels(self, input) else super().forward(input)


class BatchNormAct2d(nn.BatchNorm2d):
    """activation(batch_norm(x) + residual), with `torch.nn.BatchNorm2d`'s arguments and keys."""

    def __init__(self, *args: Any, activation: str | None = "relu", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if activation is not None:
            check_activation(activation)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return _fused(self, input, residual, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"

    def __dir__(self) -> list[str]:
        return [
            name for name in super().__dir__() if name != "qconfig"
        ]  # tracing and `inspect` read all that is listed

    @property
    def qconfig(self) -> Any:
        """torch reads this as it converts a norm to SyncBatchNorm or quantizes it, which would drop the activation."""
        raise TypeError("BatchNormAct2d cannot be converted to another kind of norm: use BatchNorm2d and an activation")


def normalize_and_activate(norm: Any, x: Tensor, activation: Any = F.relu, residual: Tensor | None = None) -> Tensor:
    """activation(norm(x) + residual), fused if both are plain, and otherwise by calling them.

    `activation` is a function or a module.
    """
    fits = residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
    if fits and _suits_kernels(norm, x) and (kind := fused_activation(norm, activation)):
        return _fused(norm, x, residual, kind)
    x = norm(x)
    if residual is not None:
        x += residual
    return x.relu_() if activation is F.relu and is_plain(norm, BatchNorm2d) else activation(x)


def fused_activation(norm: Any, activation: Any) -> str | None:
    """The kernels' name for the activation, if it can be fused with this norm."""
    return activation_kind(activation) if is_plain(norm, BatchNorm2d) else None


def _suits_kernels(norm: Any, x: Tensor) -> bool:
    if backend.prefers_torch(x) or not is_plain_tensor(x):
        return False
    return (weight := getattr(norm, "weight", None)) is None or is_plain_tensor(weight)


def _fused(norm: Any, x: Tensor, residual: Tensor | None = None, activation: str | None = None) -> Tensor:
    norm._check_input_dim(x)
    tracking = norm.training and norm.track_running_stats
    mean, variance = (norm.running_mean, norm.running_var) if tracking or not norm.training else (None, None)
    return functional.batch_norm_act(
        x,
        mean,
        variance,
        norm.weight,
        norm.bias,
        norm.training or (norm.running_mean is None and norm.running_var is None),
        norm.momentum,
        norm.eps,
        residual=residual,
        activation=activation,
        num_batches_tracked=norm.num_batches_tracked if tracking else None,
    )
