"""torch's own fused AdamW, run on float32 master weights where the parameters are in half precision."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw


def gradient_norm(grads: list[Tensor]) -> Tensor:
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, dtype=dtype)))


def adamw_step(
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    peaks: list[Tensor],
    masters: list[Tensor],
    lr: Tensor | float,
    grad_factor: Tensor | None,
    grad_norm: Tensor | None,
    max_grad_norm: float,
    skip: Tensor | None,
    beta_1: float,
    beta_2: float,
    eps: float,
    weight_decay: float,
) -> None:
    for master, param in zip(masters, params, strict=False):
        # A parameter that is not its master's rounding has been overwritten since, and the new value stands.
        torch.where(master.to(param.dtype) == param, master, param, out=master)
    grads = [grad.to(means[0].dtype) for grad in grads]
    if grad_norm is not None:
        clip = (max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)
        grad_factor = clip if grad_factor is None else clip * grad_factor
    if grad_factor is not None:
        grads = [grad * grad_factor for grad in grads]
    adamw(
        masters or params,
        grads,
        means,
        squares,
        peaks,
        steps,
        fused=True,
        found_inf=None if skip is None else (skip != 0).float(),
        amsgrad=bool(peaks),
        beta1=beta_1,
        beta2=beta_2,
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )
    if masters:
        torch._foreach_copy_(params, masters)
    torch.autograd.graph.increment_version(params)
