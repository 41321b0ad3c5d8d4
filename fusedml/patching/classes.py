"""Fused subclasses of transformers' layers and encoders and of ResNet blocks, under the same names.

They are made on first use, since their libraries may not be installed, and they are attributes of this module, so a
patched model can be pickled. Changing a module's class, and nothing else, keeps its parameters, hooks and keys.
"""

import importlib
from typing import Any

from torch import Tensor, nn

from fusedml import backend
from fusedml.patching import layer, padding, resnets
from fusedml.patching.families import FAMILIES
from fusedml.patching.family import Family
from fusedml.patching.layer import LAYOUT_KEYWORD, Layout


def _layer_class(family: Family, stock: Any) -> type[nn.Module]:
    class FusedLayer(stock):
        def forward(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
            layout = kwargs.pop(LAYOUT_KEYWORD, None) or Layout()
            parts = layer.parts_of(self, family)
            memory = args[0] if args else kwargs.get("encoder_hidden_states")
            memory = memory if getattr(self, "is_decoder", False) else None
            # Further positional arguments differ between versions, and stock code names a missing cross-attention.
            unusual = len(args) > 1 or (memory is not None and not self.add_cross_attention)
            if unusual or layer.stock_path_reason(parts, family, attention_mask, kwargs):
                return layer.zero_padding(super().forward(hidden_states, attention_mask, *args, **kwargs), layout)
            return layer.forward(parts, family, hidden_states, attention_mask, layout, memory, kwargs)

    return FusedLayer


def _encoder_class(family: Family, stock: Any) -> type[nn.Module]:
    class FusedEncoder(stock):
        # For calls that bring none of their own.
        standing_demand: padding.Demand | None = None

        def forward(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
            demand = kwargs.pop(padding.DEMAND_KEYWORD, self.standing_demand)
            attention_mask, layout, packing, unpacking = padding.plan(
                self.layer, family, hidden_states, attention_mask, demand, kwargs
            )
            hidden_states = (
                layer.zero_padding(hidden_states, layout) if packing is None else packing.pack(hidden_states)
            )
            output = super().forward(hidden_states, attention_mask, *args, **kwargs, **{LAYOUT_KEYWORD: layout})

            last = output.last_hidden_state
            last = layer.zero_padding(last, layout) if unpacking is None else unpacking.unpack(last)
            if demand is not None and demand.rows is not None:
                last = last.flatten(0, 1).index_select(0, demand.rows.flatten()).unflatten(0, demand.rows.shape)
            output.last_hidden_state = last
            return output

    return FusedEncoder


def fused_class(family: Family, name: str) -> type[nn.Module]:
    if name not in globals():
        stock = getattr(importlib.import_module(family.module), name)
        fused: Any = (_layer_class if name == family.layer else _encoder_class)(family, stock)
        fused.__name__ = fused.__qualname__ = name
        fused.family = family
        globals()[name] = fused
    return globals()[name]


def fused_block(module: str, name: str) -> type[nn.Module]:
    if (qualified := _qualified(module, name)) not in globals():
        stock: Any = getattr(importlib.import_module(module), name)

        class FusedBlock(stock):
            layout_of = resnets.BLOCKS[module, name]

            def forward(self, *args: Any, **kwargs: Any) -> Tensor:
                if len(args) != 1 or kwargs or backend.prefers_torch(args[0]) or not (layout := self.layout_of()):
                    return super().forward(*args, **kwargs)
                return resnets.forward(layout, args[0])

        FusedBlock.__name__, FusedBlock.__qualname__ = name, qualified
        globals()[qualified] = FusedBlock
    return globals()[qualified]


def _qualified(module: str, name: str) -> str:
    """Two libraries have a BasicBlock."""
    return f"{module.partition('.')[0]}_{name}"


def __getattr__(name: str) -> type[nn.Module]:
    for key in resnets.BLOCKS:
        if name == _qualified(*key):
            return fused_block(*key)
    for family in FAMILIES.values():
        if name in (family.layer, family.encoder):
            return fused_class(family, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
