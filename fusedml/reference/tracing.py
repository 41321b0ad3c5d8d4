"""When the reference has to keep to torch's ordinary operations."""

import torch


def is_traced() -> bool:
    """Under torch.compile or torch.func, where values cannot be read and in-place tricks do not work."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
