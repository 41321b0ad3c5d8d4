"""The step that all the optimizers share, with clipping, loss scaling and master weights in the same pass."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fusedml import backend
from fusedml.optim.state import Operands, Rule, adopted, operands_of, prepare, state_dtype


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
                    prepare(self.state[param], param, self._rule_of(group))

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
                    states[param] = adopted(rest.pop(index), param)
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
            (group, rule, params, operands_of(params, [self.state[param] for param in params], rule))
            for group, rule in zip(self.param_groups, map(self._rule_of, self.param_groups), strict=True)
            for params in _batches_with_gradients(group["params"])
        ]
        scale, norm = getattr(self, "grad_scale", None), None
        factor = None if scale is None else scale.reciprocal()
        if self.max_grad_norm is not None and batches:
            norm = self.grad_norm = _norm_of([operands.grads for *_, operands in batches], factor)
        for group, rule, params, operands in batches:
            self._update(group, rule, operands, factor, norm)
            if operands.params is not params:
                for param, updated in zip(params, operands.params, strict=True):
                    if updated is not param:
                        param.copy_(updated)
        return loss

    def _update(
        self, group: dict[str, Any], rule: Rule, operands: Operands, factor: Tensor | None, norm: Tensor | None
    ) -> None:
        first, found_inf = operands.params[0], getattr(self, "found_inf", None)
        if group["maximize"]:
            factor = operands.steps[0].new_full((), -1) if factor is None else -factor
        obstacle = "float64 gradients" if operands.grads[0].dtype == torch.float64 else None
        backend.choose(type(self).__name__, first, obstacle).optimizer_step(
            rule.name,
            *operands,
            group["lr"],
            float(group["weight_decay"]),
            list(map(float, rule.hyperparameters)),
            None if factor is None else factor.to(first.device, state_dtype(first)),
            None if norm is None else norm.to(first.device, state_dtype(first)),
            float(self.max_grad_norm or 0),
            None if found_inf is None else found_inf.to(first.device).reshape(()),
        )


def _norm_of(grads: list[list[Tensor]], factor: Tensor | None) -> Tensor:
    alike: dict[tuple, list[Tensor]] = defaultdict(list)
    for batch in grads:
        alike[batch[0].device, batch[0].dtype] += batch
    norm, *others = (backend.choose("gradient clipping", batch[0]).gradient_norm(batch) for batch in alike.values())
    for other in others:
        norm = torch.hypot(norm, other.to(norm.device))
    return norm if factor is None else norm * factor.to(norm.device)


def _batches_with_gradients(params: Iterable[Tensor]) -> list[list[Tensor]]:
    """The parameters that have gradients, in batches that one launch can take."""
    batches = defaultdict(list)
    for param in params:
        if (grad := param.grad) is not None:
            batches[param.device, param.dtype, grad.dtype, grad.layout, type(grad)].append(param)
    for _, dtype, grad_dtype, layout, kind in batches:
        if layout != torch.strided or not dtype.is_floating_point:
            raise TypeError(f"a fused optimizer takes dense, real gradients, not {layout} {grad_dtype}")
        if kind is not Tensor:
            raise TypeError(f"a fused optimizer updates plain tensors, not {kind.__name__}: use torch's")
    return list(batches.values())
