"""Turning one of torch's modules into ours and back, in place. Its parameters, hooks and settings stay."""

from torch import nn

from fusedml.modules.hooks import keep_off_fast_path, remove_hook


def swap_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if isinstance(module, nn.MultiheadAttention):
        remove_hook(module, keep_off_fast_path)
        if kind is not nn.MultiheadAttention:
            module.register_forward_pre_hook(keep_off_fast_path)
