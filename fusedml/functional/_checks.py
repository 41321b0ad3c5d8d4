"""Argument checks. A kernel would read past a tensor of the wrong shape, so these come before any launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedml import backend


# Code written for torch's own functions catches RuntimeError for the same mistakes.
class ArgumentValueError(ValueError, RuntimeError):
    pass


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def check_floating(name: str, tensor: Tensor, least_dims: int = 1) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ArgumentTypeError(f"{name} must be a floating-point tensor, not {found}")
    if tensor.ndim < least_dims:
        raise ArgumentValueError(f"{name} must have at least {least_dims} dimension(s), not {tensor.ndim}")


def check_operand(
    name: str, tensor: Tensor | None, shape: Sequence[int], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """An optional floating-point tensor of this shape and device, and of this dtype if one is given."""
    if tensor is None:
        return
    check_floating(name, tensor, least_dims=0)
    _check_place(name, tensor, shape, device)
    if dtype is not None and tensor.dtype != dtype:
        raise ArgumentTypeError(f"{name} must be {dtype} like the other inputs, not {tensor.dtype}")


def check_indices(name: str, tensor: Tensor, shape: Sequence[int] | None, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ArgumentTypeError(f"{name} must be an int32 or int64 tensor, not {found}")
    _check_place(name, tensor, tensor.shape if shape is None else shape, device)


def check_index_range(name: str, tensor: Tensor, size: int, ignore_index: int | None = None) -> None:
    """On a GPU, reading the values would stall it, so there the kernel asserts, as torch's do."""
    if is_free_to_read(tensor):
        outside = (tensor < 0) | (tensor >= size)
        if ignore_index is not None:
            outside &= tensor != ignore_index
        if outside.any():
            raise IndexError(f"{name} holds {tensor[outside][0].item()}, which is outside 0 to {size - 1}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentValueError(f"{name} must be between 0 and 1, not {value}")


def check_activation(activation: str) -> None:
    if activation not in ("relu", "gelu", "gelu_tanh", "silu"):
        raise ValueError(f"activation must be 'relu', 'gelu', 'gelu_tanh' or 'silu', not {activation!r}")


def is_free_to_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling() and not backend.is_transformed()


def _check_place(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if tensor.shape != tuple(shape):
        raise ArgumentValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.device != device:
        raise ArgumentValueError(f"{name} is on {tensor.device}, but the other inputs are on {device}")
