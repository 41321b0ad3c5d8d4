"""The step that all the optimizers share, with clipping, loss scaling and master weights in the same pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fusedml import backend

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


class FusedStep(Optimizer):
    """Goes before one of torch's optimizers, whose arguments and state dicts stay, and takes a few launches a step.

    `max_grad_norm` clips the norm of all gradients together, as `clip_grad_norm_` before each step would,
    but leaves `.grad` as it is. The norm before clipping is then in `grad_norm`, on the device.

    A half-precision parameter gets float32 moments and a float32 master weight, so small updates add up.

    A step reads nothing back, so a CUDA graph can capture it. Give `lr` as a tensor on the parameters'
    device if it is to change between replays. `foreach`, `fused` and `capturable` change nothing.
    """

    # GradScaler then leaves its scale and its verdict in `grad_scale` and `found_inf`, for the kernel to read.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, *args: Any, max_grad_norm: float | None = None, **options: Any) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        super().__init__(params, *args, **options)
        if self.defaults["differentiable"]:
            raise ValueError(f"differentiable=True needs torch.optim.{type(self).__name__}: this step has no backward")
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None

    @staticmethod
    def _rule_of(group: dict[str, Any]) -> Rule:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "max_grad_norm": self.max_grad_norm, "grad_norm": self.grad_norm}

    @torch.no_grad()
    def initialize_state(self) -> None:
        """Allocates every trainable parameter's state now, instead of at its first step."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.requires_grad:
                    self._state_of(param, self._rule_of(group))

    def master_weight(self, param: Tensor) -> Tensor:
        """The parameter at full precision, as of its last step."""
        master = self.state.get(param, {}).get("master")
        return param.detach() if master is None else master

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would round the moments to each parameter's dtype, and leave step counts where they were.

        So the state goes round that, between the last of the user's hooks before loading and the first after.
        """
        rates, states = [group["lr"] for group in self.param_groups], {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            params = [param for group in self.param_groups for param in group["params"]]
            indices = [index for group in saved["param_groups"] for index in group["params"]]
            rest = dict(saved["state"])
            for param, index in zip(params, indices, strict=False):
                if index in rest:
                    states[param] = _adopted(rest.pop(index), param)
            return {**saved, "state": rest}

        def install_state(_: Optimizer) -> None:
            self.state.update(states)
            for group, rate in zip(self.param_groups, rates, strict=True):
                if isinstance(rate, Tensor):  # it stays a device tensor, whichever form was saved
                    group["lr"] = rate.new_full((), float(group["lr"]))

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        batches = [
            (group, rule, params, [self._state_of(param, rule) for param in params])
            for group, rule in zip(self.param_groups, map(self._rule_of, self.param_groups), strict=True)
            for params in _batches_with_gradients(group["params"])
        ]
        # The parameters themselves, unless one is not laid out in memory as its state is.
        targets = [
            [_laid_out_like(param, _layout_of(param, state, rule)) for param, state in zip(params, states, strict=True)]
            for _, rule, params, states in batches
        ]
        grads = [
            [_laid_out_like(param.grad, target) for param, target in zip(batch[2], own, strict=True)]
            for batch, own in zip(batches, targets, strict=True)
        ]
        scale = getattr(self, "grad_scale", None)
        factor = None if scale is None else scale.reciprocal()
        clips = self.max_grad_norm is not None and bool(grads)
        if clips:
            self.grad_norm = _norm_of(grads, factor)
        for (group, rule, params, states), own_targets, own_grads in zip(batches, targets, grads, strict=True):
            self._update(group, rule, own_targets, own_grads, states, factor, self.grad_norm if clips else None)
            for param, target in zip(params, own_targets, strict=True):
                if target is not param:
                    param.copy_(target)
        return loss

    def _update(
        self,
        group: dict[str, Any],
        rule: Rule,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[dict[str, Tensor]],
        factor: Tensor | None,
        norm: Tensor | None,
    ) -> None:
        first = params[0]
        if group["maximize"]:
            factor = states[0]["step"].new_full((), -1) if factor is None else -factor
        found_inf = getattr(self, "found_inf", None)
        backend.choose(type(self).__name__, first, _gradient_obstacle(grads[0])).optimizer_step(
            rule.name,
            params,
            grads,
            [state["step"] for state in states],
            [[state[name] for state in states] for name in rule.moments],
            [state["master"] for state in states] if first.dtype in _HALF else [],
            group["lr"],
            float(group["weight_decay"]),
            list(map(float, rule.hyperparameters)),
            None if factor is None else factor.to(first.device, _state_dtype(first)),
            None if norm is None else norm.to(first.device, _state_dtype(first)),
            float(self.max_grad_norm or 0),
            None if found_inf is None else found_inf.to(first.device).reshape(()),
        )

    def _state_of(self, param: Tensor, rule: Rule) -> dict[str, Tensor]:
        state, dtype = self.state[param], _state_dtype(param)
        if "step" not in state:  # torch's SGD keeps none, and all that matters there is whether it has begun
            state["step"] = param.new_full((), len(state) > 0, dtype=torch.float32)
        held = state.get(rule.moments[0] if rule.moments else "master")
        fits = held is None or (held.shape, held.dtype) == (param.shape, dtype)
        if not fits or (state["step"] if held is None else held).device != param.device:
            # The model was moved or cast since. The kernel goes by addresses, so the state has to follow.
            state.update(_adopted(state, param))
        for name in rule.moments:
            if name not in state:
                state[name] = torch.full_like(_layout_of(param, state, rule), rule.first_moment_value, dtype=dtype)
        if param.dtype not in _HALF:
            state.pop("master", None)
        elif "master" not in state:
            state["master"] = torch.empty_like(_layout_of(param, state, rule), dtype=dtype).copy_(param)
        return state


def _layout_of(param: Tensor, state: dict[str, Tensor], rule: Rule) -> Tensor:
    """A dense tensor whose order in memory all of a parameter's operands share."""
    held = state.get(rule.moments[0] if rule.moments else "master", state.get("master"))
    return held if held is not None else param if param.is_contiguous() else torch.empty_like(param)


def _norm_of(grads: list[list[Tensor]], factor: Tensor | None) -> Tensor:
    alike: dict[tuple, list[Tensor]] = defaultdict(list)
    for batch in grads:
        alike[batch[0].device, batch[0].dtype] += batch
    norm, *others = (backend.choose("gradient clipping", batch[0]).gradient_norm(batch) for batch in alike.values())
    for other in others:
        norm = torch.hypot(norm, other.to(norm.device))
    return norm if factor is None else norm * factor.to(norm.device)


def _state_dtype(param: Tensor) -> torch.dtype:
    return torch.float64 if param.dtype == torch.float64 else torch.float32


def _gradient_obstacle(grad: Tensor) -> str | None:
    return "float64 gradients" if grad.dtype == torch.float64 else None


def _adopted(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    return {name: _adopt(name, value, param) for name, value in state.items() if value is not None}


def _adopt(name: str, value: Any, param: Tensor) -> Any:
    """A copy of one entry of a parameter's state, on its device and in its layout."""
    if name == "step":
        return torch.as_tensor(value).to(param.device, torch.float32, copy=True).reshape(())
    if name not in _SHAPED_LIKE_PARAMETER:
        return value
    if value.shape != param.shape:
        raise ValueError(f"the state's {name} is {list(value.shape)}, but its parameter is {list(param.shape)}")
    return torch.empty_like(param, dtype=_state_dtype(param)).copy_(value)


def _batches_with_gradients(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """The parameters that have gradients, in batches that one launch can take."""
    batches = defaultdict(list)
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if grad.layout != torch.strided or not param.is_floating_point():
            raise TypeError(f"a fused optimizer takes dense, real gradients, not {grad.layout} {grad.dtype}")
        if type(grad) is not Tensor:
            raise TypeError(f"a fused optimizer updates plain tensors, not {type(grad).__name__}: use torch's")
        batches[param.device, param.dtype, grad.dtype].append(param)
    return list(batches.values())


def _laid_out_like(tensor: Any, model: Tensor) -> Tensor:
    """The tensor, or a copy of it, with its elements in the same order in memory as the dense `model`."""
    if (tensor.is_contiguous() and model.is_contiguous()) or tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
