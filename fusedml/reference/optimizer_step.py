"""torch's own fused or foreach optimizers, run on float32 master weights where the parameters are in half precision."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd


def gradient_norm(grads: list[Tensor]) -> Tensor:
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, dtype=dtype)))


def optimizer_step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor],
    steps: list[Tensor],
    moments: list[list[Tensor]],
    masters: list[Tensor],
    lr: Tensor | float,
    weight_decay: float,
    hyperparameters: list[float],
    grad_factor: Tensor | None,
    grad_norm: Tensor | None,
    max_grad_norm: float,
    skip: Tensor | None,
) -> None:
    is_adam = rule in ("adam", "adamw")
    if not is_adam and skip is not None and skip.item():
        return
    for master, param in zip(masters, params, strict=False):
        # A parameter that is not its master's rounding has been overwritten since, and the new value stands.
        torch.where(master.to(param.dtype) == param, master, param, out=master)
    exact = masters or params
    if grads[0].dtype != exact[0].dtype:
        grads = [grad.to(exact[0].dtype) for grad in grads]
    if grad_norm is not None:
        clip = (max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)
        grad_factor = clip if grad_factor is None else clip * grad_factor
    if grad_factor is not None:
        grads = [grad * grad_factor for grad in grads]

    shared: dict[str, Any] = {"lr": lr if is_adam else float(lr), "weight_decay": weight_decay, "maximize": False}
    if is_adam:
        shared |= dict(zip(("beta1", "beta2", "eps"), hyperparameters, strict=True))
        shared |= {"found_inf": None if skip is None else (skip != 0).float(), "amsgrad": len(moments) == 3}
        peaks = moments[2] if len(moments) == 3 else []
        adam(
            exact,
            grads,
            moments[0],
            moments[1],
            peaks,
            steps,
            fused=True,
            decoupled_weight_decay=rule == "adamw",
            **shared,
        )
    elif rule == "adagrad":
        shared |= dict(zip(("lr_decay", "eps"), hyperparameters, strict=True))
        adagrad(exact, grads, moments[0], steps, fused=exact[0].is_cpu, **shared)
    elif rule in ("sgd", "nesterov"):
        _sgd(exact, grads, moments, steps, hyperparameters, nesterov=rule == "nesterov", **shared)
    else:
        shared |= dict(zip(("alpha", "eps", "momentum"), hyperparameters, strict=True))
        centered = rule == "centered_rmsprop"
        means, velocities = moments[1] if centered else [], moments[-1] if shared["momentum"] > 0 else []
        rmsprop(exact, grads, moments[0], means, velocities, steps, centered=centered, **shared)
    if masters:
        torch._foreach_copy_(params, masters)
    torch.autograd.graph.increment_version(params)


def _sgd(
    params: list[Tensor],
    grads: list[Tensor],
    moments: list[list[Tensor]],
    steps: list[Tensor],
    hyperparameters: list[float],
    **options: Any,
) -> None:
    momentum, dampening = hyperparameters
    batches = [(dampening, [params, grads, *moments])]
    if dampening and not (begun := torch.stack(steps) > 0).all():
        # A velocity starts as the whole first gradient, which from zero is an undamped step.
        batches = [
            (rate, [list(compress(column, chosen.tolist())) for column in (params, grads, *moments)])
            for rate, chosen in ((dampening, begun), (0.0, ~begun))
            if chosen.any()
        ]
    for rate, (own_params, own_grads, *velocities) in batches:
        buffers: Any = velocities[0] if velocities else []
        sgd(own_params, own_grads, buffers, fused=True, momentum=momentum, dampening=rate, **options)
    torch._foreach_add_(steps, steps[0].new_ones(()), alpha=1)  # a plain 1 would be made into a tensor for each
