"""Keeping each parameter's state on its device and in its order in memory, since the kernel goes by addresses.

A step checks this a whole list at a time, which on a GPU can otherwise take the host longer than the update takes.
"""

from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

_KIND, _SHAPE = attrgetter("dtype", "device"), attrgetter("shape")
_HALF = (torch.float16, torch.bfloat16)
_SHAPED_LIKE_PARAMETER = {
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "sum",
    "square_avg",
    "grad_avg",
    "master",
}


class Rule(NamedTuple):
    name: str
    moments: list[str]  # their keys in a parameter's state
    hyperparameters: list[Any]
    first_moment_value: float = 0.0


class Operands(NamedTuple):
    """Lists with an entry for each parameter. All of one parameter's tensors are dense, and laid out alike."""

    params: list[Tensor]  # the parameters themselves, or copies of those that are laid out otherwise
    grads: list[Tensor]
    steps: list[Tensor]
    moments: list[list[Tensor]]
    masters: list[Tensor]


def operands_of(params: list[Tensor], states: list[dict[str, Tensor]], rule: Rule) -> Operands:
    """For parameters of one device and dtype, which have gradients."""
    names = [*rule.moments, *["master"] * (params[0].dtype in _HALF)]
    layouts = list(map(_dense_like, params))
    strides = list(map(Tensor.stride, layouts))
    if not _is_ready(params, strides, states, names):
        for param, state in zip(params, states, strict=True):
            prepare(state, param, rule)
    steps, *held = (list(map(itemgetter(name), states)) for name in ("step", *names))

    def laid_out(tensors: list[Any]) -> list[Tensor]:
        alike = list(map(Tensor.stride, tensors)) == strides
        return tensors if alike else list(map(_laid_out_like, tensors, layouts))

    grads, masters = [param.grad for param in params], held[-1] if "master" in names else []
    return Operands(laid_out(params), laid_out(grads), steps, held[: len(rule.moments)], masters)


def _is_ready(params: list[Tensor], strides: list[tuple], states: list[dict[str, Any]], names: list[str]) -> bool:
    """True only if `prepare` would change nothing."""
    keys, count, device = {"step", *names}, len(params), params[0].device
    if [state.keys() for state in states] != [keys] * count:
        return False
    steps, *held = (list(map(itemgetter(name), states)) for name in ("step", *names))
    if set(map(type, chain(steps, *held))) != {Tensor} or list(map(_KIND, steps)) != [(torch.float32, device)] * count:
        return False
    kinds, shapes = [(state_dtype(params[0]), device)] * count, list(map(_SHAPE, params))
    return all(
        list(map(_KIND, column)) == kinds
        and list(map(_SHAPE, column)) == shapes
        and list(map(Tensor.stride, column)) == strides
        for column in held
    )


def prepare(state: dict[str, Any], param: Tensor, rule: Rule) -> None:
    """Adds what the state lacks, and has the rest follow a parameter that was moved or cast."""
    dtype, device = state_dtype(param), param.device
    for name in [name for name, value in state.items() if value is None]:
        del state[name]
    if param.dtype not in _HALF:
        state.pop("master", None)
    state.setdefault("step", len(state) > 0)  # torch's SGD keeps none, and all that matters is whether it has begun
    form = param.shape, _dense_like(param).stride(), dtype, device
    for name, value in state.items():
        if _form(value) != (((), (), torch.float32, device) if name == "step" else form):
            state[name] = _adopt(name, value, param)
    for name in rule.moments:
        if name not in state:
            state[name] = torch.full_like(param, rule.first_moment_value, dtype=dtype)
    if param.dtype in _HALF and "master" not in state:
        state["master"] = param.to(dtype)


def _form(value: Any) -> tuple | None:
    return (value.shape, value.stride(), value.dtype, value.device) if isinstance(value, Tensor) else None


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def adopted(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A copy of a parameter's state, on its device and in its layout."""
    return {name: _adopt(name, value, param) for name, value in state.items() if value is not None}


def _adopt(name: str, value: Any, param: Tensor) -> Any:
    if name == "step":
        if not isinstance(value, Tensor):  # a fill, unlike a copy from the host, can be captured in a graph
            return param.new_full((), value, dtype=torch.float32)
        return value.to(param.device, torch.float32, copy=True).reshape(())
    if name not in _SHAPED_LIKE_PARAMETER:
        return value
    if value.shape != param.shape:
        raise ValueError(f"the state's {name} is {list(value.shape)}, but its parameter is {list(param.shape)}")
    return torch.empty_like(param, dtype=state_dtype(param)).copy_(value)


def _dense_like(param: Tensor) -> Tensor:
    dense = param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last)
    return param if dense else torch.empty_like(param)


def _laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor, or a copy of it, with its elements in the same order in memory as the dense `model`."""
    if (tensor.is_contiguous() and model.is_contiguous()) or tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
