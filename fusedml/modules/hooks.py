"""Whether a module may be bypassed. Hooks and wrappers come and go, so fused code asks at every call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module


def keep_off_fast_path(module: nn.Module, args: tuple) -> None:
    """Does nothing. torch's encoder layer skips its children in inference, unless one of them has a hook."""


def _is_passive(hook: Callable[..., Any]) -> bool:
    # transformers leaves its hook on for good, but it acts only in calls that ask for hidden states or attentions.
    return hook is keep_off_fast_path or getattr(hook, "__name__", None) == "output_capturing_hook"


def is_observed(module: nn.Module) -> bool:
    """Whether calling the module runs anything but its class's forward."""
    if module._backward_hooks or module._backward_pre_hooks or "forward" in module.__dict__:
        return True
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        if hooks and not all(map(_is_passive, hooks.values())):
            return True
    return bool(torch_module._has_any_global_hook())


def is_plain(module: Any, *kinds: type) -> bool:
    """Whether it is exactly one of these classes, and unobserved, so that fused code can do its work instead."""
    return type(module) in kinds and not is_observed(module)


def is_plain_tensor(weight: Any) -> bool:
    """Quantization and sharding keep a module's class, and swap its weight for a subclass of Tensor."""
    return type(weight) in (nn.Parameter, Tensor)


def is_plain_linear(module: Any) -> bool:
    return is_plain(module, nn.Linear) and is_plain_tensor(module.weight)


def remove_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """By function and not by handle, since a handle does not follow its module through a copy."""
    tables = module._forward_pre_hooks, module._forward_hooks
    for key in [key for table in tables for key, each in table.items() if each is hook]:
        for table in (*tables, module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs):
            table.pop(key, None)
