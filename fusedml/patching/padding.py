"""Deciding, for one call of a fused encoder, whether its padded rows can be skipped."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedml import backend
from fusedml.modules.hooks import is_observed
from fusedml.modules.packing import Packing
from fusedml.patching import layer
from fusedml.patching.family import Family
from fusedml.patching.layer import Layout

# A head's hook sends its Demand down under this name, so no state is kept between calls or shared by threads.
DEMAND_KEYWORD = "fusedml_demand"

# Under this many hidden values, picking the last layer's rows costs the host more time than it saves the device.
_FEWEST_TO_PICK = {"cuda": 2**19, "cpu": 2**15}

_REFUSAL = (
    "unpad=True would change this batch's result: {}. Pad on the right and label padding -100, or patch without unpad"
)


class Demand(NamedTuple):
    """Which of an encoder's outputs will be read, besides those of real tokens. With no Demand, all will."""

    first: bool
    labelled: Tensor | None = None  # [batch, length]
    zeros: bool = False  # unpad=True: padding is promised to be zero, so reading it is refused
    rows: Tensor | None = None  # loss_only=True: return only these of the flattened positions, in this shape
    only: bool = False  # not even real tokens are read, unless they are first or labelled


class Plan(NamedTuple):
    mask: Any
    layout: Layout = Layout()
    into_layers: Packing | None = None
    out_of_layers: Packing | None = None


def plan(
    layers: nn.ModuleList, family: Family, hidden: Tensor, mask: Any, demand: Demand | None, kwargs: dict[str, Any]
) -> Plan:
    """The layers' mask and layout, and the packing to apply around them all if there is one."""
    if mask is None and demand is not None and _worth_picking(layers, hidden, demand) and _can_be_read(hidden.detach()):
        first = layer.parts_of(layers[0], family)
        if obstacle(layers, family, None, kwargs) is None and not layer.is_causal(first, family, kwargs):
            return _packed(layers, hidden, None, demand, Packing.whole(len(hidden), hidden.shape[1], hidden.device))
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return Plan(mask)
    if not _can_be_read(mask):
        return Plan(mask, _without_reading(mask, hidden, demand))
    real = _real_tokens(mask, hidden)
    if real is None:
        if demand is not None and demand.zeros:
            raise ValueError("unpad=True needs an attention_mask that hides padding and does nothing else")
        return Plan(mask)

    # The same values, with strides that tell the kernel that it may skip tiles of padding.
    by_key = mask[:, :, :1].expand_as(mask)
    if demand is None:
        return Plan(by_key)
    wanted = _wanted(demand, real)
    if demand.zeros and bool((wanted & ~real).any()):
        first_is_padding = demand.first and not bool(real[:, 0].all())
        raise ValueError(_REFUSAL.format("its first token is padding" if first_is_padding else "padding has labels"))

    # An additive mask that hides every key of a sequence is a bias, which packing would not reproduce.
    exact = demand.zeros or not mask.is_floating_point() or bool(real.any(1).all())
    if exact and obstacle(layers, family, mask, kwargs) is None:
        return _packed(layers, hidden, by_key, demand, Packing.from_mask(real, wanted, hidden.device))
    if not demand.zeros:
        return Plan(by_key)
    in_each_layer = None if _interposed(layers, family) else Packing.from_mask(real, None, hidden.device)
    return Plan(by_key, Layout(None, ~real.to(hidden.device)[..., None], in_each_layer))


def _packed(layers: nn.ModuleList, hidden: Tensor, mask: Tensor | None, demand: Demand, packing: Packing) -> Plan:
    if not _worth_picking(layers, hidden, demand):
        return Plan(mask, Layout(packing.sequences), packing, packing)
    if demand.labelled is None:
        read = packing.narrowed(packing.firsts())
    else:
        read = packing.narrowed(packing.pack(_wanted(demand, hidden[..., 0])).nonzero()[:, 0])
    return Plan(mask, Layout(packing.sequences, last=(layers[-1], read.sequences)), packing, read)


def _worth_picking(layers: nn.ModuleList, hidden: Tensor, demand: Demand) -> bool:
    if not demand.only or hidden.numel() < _FEWEST_TO_PICK.get(hidden.device.type, 0):
        return False
    # A layer may be used twice, and layers that are compiled one by one share a graph that cannot tell them apart.
    return sum(each is layers[-1] for each in layers) == 1 and not any(each._compiled_call_impl for each in layers)


def obstacle(layers: nn.ModuleList, family: Family, mask: Tensor | None, kwargs: dict[str, Any]) -> str | None:
    """Why hidden states cannot stay packed from the first layer to the last, if they cannot."""
    if reason := _interposed(layers, family):
        return reason
    for index, each in enumerate(layers):
        parts = layer.parts_of(each, family)
        if reason := layer.stock_path_reason(parts, family, mask, kwargs) or layer.packing_obstacle(parts, family):
            return f"in layer {index}, {reason}"
        if index == 0 and layer.is_requested("output_hidden_states", parts[family.attention.core].config, kwargs):
            return "hidden states are requested"
    return None


def _interposed(layers: nn.ModuleList, family: Family) -> str | None:
    """What stands between the encoder and a layer, and so may read or change its input and mask."""
    for index, each in enumerate(layers):
        if getattr(type(each), "family", None) is not family:
            return f"layer {index} is a {type(each).__name__} that is not fused"
        if is_observed(each):
            return f"layer {index} has a hook, which should see whole batches"
    return None


def _can_be_read(mask: Tensor) -> bool:
    if torch.compiler.is_compiling() or mask.is_meta or mask.requires_grad or backend.is_transformed():
        return False
    return not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def visible_in(mask: Tensor) -> Tensor:
    return mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask


def _real_tokens(mask: Tensor, hidden: Tensor) -> Tensor | None:
    """[batch, length] on the host, or None if the mask does more than hide padding. One wait for the device."""
    batch, length, _ = hidden.shape
    if (mask.shape[0], mask.shape[1], mask.shape[3]) != (batch, 1, length) or mask.numel() == 0:
        return None
    real = visible_in(mask[:, :, :1])
    expected = mask[:, :, :1].masked_fill(real, 0) if mask.is_floating_point() else real
    flags = torch.cat([real.flatten(), (mask == expected).all()[None]]).cpu()
    return flags[:-1].view(batch, length) if flags[-1] and real.dtype == torch.bool else None


def _wanted(demand: Demand, real: Tensor) -> Tensor:
    wanted = (torch.arange(real.shape[1], device=real.device) == 0).expand_as(real) & demand.first
    return wanted if demand.labelled is None else wanted | demand.labelled.to(real.device).view(real.shape)


def _without_reading(mask: Tensor, hidden: Tensor, demand: Demand | None) -> Layout:
    """Shapes cannot depend on the mask while compiling or capturing, so padding is computed and then zeroed."""
    if demand is None or not demand.zeros:
        return Layout()
    real = visible_in(mask).any(2).any(1).expand(hidden.shape[:2])
    torch._assert_async((real | ~_wanted(demand, real)).all(), _REFUSAL.format("padding is pooled or has labels"))
    return Layout(None, ~real[..., None])
