"""When the reference has to keep to torch's ordinary operations."""

import torch


def is_traced() -> bool:
    """Under torch.compile, torch.func or forward mode, where values cannot be read and in-place tricks do not work."""
    if torch.compiler.is_compiling():
        return True
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
