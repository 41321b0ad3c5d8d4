"""The dtypes that torch's own operations would take and give under `torch.autocast`."""

import torch
from torch import Tensor


def _applies_to(tensor: Tensor) -> bool:
    # Tensor.device.type alone would take as long as all the rest.
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return device != "meta" and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64


def product_dtype(tensor: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type) if _applies_to(tensor) else tensor.dtype


def for_product(tensor: Tensor) -> Tensor:
    """An operand of a matrix product, in the active autocast dtype if there is one."""
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _applies_to(tensor) else tensor


def norm_dtype(tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Autocast runs layer norm in float32 on accelerators, and leaves it alone on the CPU."""
    return torch.promote_types(dtype, torch.float32) if _applies_to(tensor) and not tensor.is_cpu else dtype


def loss_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if _applies_to(tensor) else tensor.dtype
