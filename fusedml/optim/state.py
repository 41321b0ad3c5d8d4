"""Keeping each parameter's state on its device and in its order in memory, since the kernel goes by addresses.

A step checks this a whole list at a time, which on a GPU can otherwise take the host longer than the update takes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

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
    if not _is_ready(params, states, names):
        for param, state in zip(params, states, strict=True):
            prepare(state, param, rule)
    steps, *held = ([state[name] for state in states] for name in ("step", *names))
    layouts = held[0] if held else [_dense_like(param) for param in params]
    strides, grads = [layout.stride() for layout in layouts], [param.grad for param in params]

    def laid_out(tensors: list[Any]) -> list[Tensor]:
        alike = [tensor.stride() for tensor in tensors] == strides
        return tensors if alike else list(map(_laid_out_like, tensors, layouts))

    masters = held[-1] if "master" in names else []
    return Operands(laid_out(params), laid_out(grads), steps, held[: len(rule.moments)], masters)


def _is_ready(params: list[Tensor], states: list[dict[str, Tensor]], names: list[str]) -> bool:
    """Whether `prepare` would change nothing."""
    keys, device, dtype = {"step", *names}, params[0].device, state_dtype(params[0])
    if not all(state.keys() == keys for state in states):
        return False
    if not names:
        return all(state["step"].device == device for state in states)
    held = [state[names[0]] for state in states]
    same_kind = {(tensor.device, tensor.dtype) for tensor in held} == {(device, dtype)}
    return same_kind and [tensor.shape for tensor in held] == [param.shape for param in params]


def prepare(state: dict[str, Tensor], param: Tensor, rule: Rule) -> None:
    """Adds what the state lacks, and has it follow a parameter that was moved or cast."""
    dtype = state_dtype(param)
    if "step" not in state:  # torch's SGD keeps none, and all that matters there is whether it has begun
        state["step"] = param.new_full((), len(state) > 0, dtype=torch.float32)
    held = _first_held(state, rule)
    fits = held is None or (held.shape, held.dtype) == (param.shape, dtype)
    if not fits or (state["step"] if held is None else held).device != param.device:
        state.update(adopted(state, param))
    layout = _dense_like(param) if (held := _first_held(state, rule)) is None else held
    for name in rule.moments:
        if name not in state:
            state[name] = torch.full_like(layout, rule.first_moment_value, dtype=dtype)
    if param.dtype not in _HALF:
        state.pop("master", None)
    elif "master" not in state:
        state["master"] = torch.empty_like(layout, dtype=dtype).copy_(param)


def state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def adopted(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A copy of a parameter's state, on its device and in its layout."""
    return {name: _adopt(name, value, param) for name, value in state.items() if value is not None}


def _adopt(name: str, value: Any, param: Tensor) -> Any:
    if name == "step":
        return torch.as_tensor(value).to(param.device, torch.float32, copy=True).reshape(())
    if name not in _SHAPED_LIKE_PARAMETER:
        return value
    if value.shape != param.shape:
        raise ValueError(f"the state's {name} is {list(value.shape)}, but its parameter is {list(param.shape)}")
    return torch.empty_like(param, dtype=state_dtype(param)).copy_(value)


def _first_held(state: dict[str, Tensor], rule: Rule) -> Tensor | None:
    return next((state[name] for name in (*rule.moments, "master") if name in state), None)


def _dense_like(param: Tensor) -> Tensor:
    return param if param.is_contiguous() else torch.empty_like(param)


def _laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor, or a copy of it, with its elements in the same order in memory as the dense `model`."""
    if (tensor.is_contiguous() and model.is_contiguous()) or tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
