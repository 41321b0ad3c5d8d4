"""One optimizer step on any number of tensors in one launch, with the gradients' scaling and clipping folded in.

A half-precision parameter is a rounded copy of a float32 master weight, and the same pass writes both.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.multi_tensor import TRITON_DTYPES, address_table, find_block, operand
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of
from fusedml.kernels.update_rules import apply_rule, constants_for


@triton.jit
def _update(column_ptr, tensors, element, inside, grad_factor, lr, weight_decay, constants, RULE: tl.constexpr,
            MOMENTS: tl.constexpr, DTYPE: tl.constexpr, GRAD_DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    # Every load comes before the first store, which for all the compiler knows could alias them.
    param_ptrs = operand(column_ptr, tensors, 0, DTYPE, ALIGNED) + element
    param = tl.load(param_ptrs, mask=inside).to(tl.float32)
    grad = tl.load(operand(column_ptr, tensors, 1, GRAD_DTYPE, ALIGNED) + element, mask=inside).to(tl.float32)
    step = tl.load(operand(column_ptr, tensors, 2, tl.float32, False))
    moment_ptrs, moments = (), ()
    for i in tl.static_range(MOMENTS):
        moment_ptrs += (operand(column_ptr, tensors, 3 + i, tl.float32, ALIGNED) + element,)
        moments += (tl.load(moment_ptrs[i], mask=inside),)
    if DTYPE.primitive_bitwidth == 16:
        master_ptrs = operand(column_ptr, tensors, 3 + MOMENTS, tl.float32, ALIGNED) + element
        master = tl.load(master_ptrs, mask=inside)
        # A parameter that is not its master's rounding has been overwritten since, and the new value stands.
        param = tl.where(master.to(DTYPE).to(tl.float32) == param, master, param)

    param, moments = apply_rule(param, grad * grad_factor, moments, step, lr, weight_decay, constants, RULE)
    for i in tl.static_range(MOMENTS):
        tl.store(moment_ptrs[i], moments[i], mask=inside)
    tl.store(param_ptrs, param, mask=inside)
    if DTYPE.primitive_bitwidth == 16:
        tl.store(master_ptrs, param, mask=inside)


@triton.jit(do_not_specialize=["tensors"])
def _optimizer_step_kernel(table_ptr, lr_ptr, grad_factor_ptr, grad_norm_ptr, max_grad_norm, skip_ptr, tensors,
                           weight_decay, constants, RULE: tl.constexpr, MOMENTS: tl.constexpr, DTYPE: tl.constexpr,
                           GRAD_DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    if skip_ptr is not None:
        if tl.load(skip_ptr) != 0:
            return
    grad_factor = 1.0 if grad_factor_ptr is None else tl.load(grad_factor_ptr)
    if grad_norm_ptr is not None:
        clip = tl.div_rn(max_grad_norm, tl.load(grad_norm_ptr) + 1e-6)
        grad_factor *= tl.minimum(clip, 1.0, propagate_nan=tl.PropagateNan.ALL)
    lr = tl.load(lr_ptr)
    column_ptr, offset, left = find_block(table_ptr, tensors, BLOCK)
    element = tl.arange(0, BLOCK)
    # A mask that may end anywhere forces one load for each element, so whole blocks go without.
    if left >= BLOCK:
        _update(column_ptr, tensors, offset + element, None, grad_factor, lr, weight_decay, constants,
                RULE, MOMENTS, DTYPE, GRAD_DTYPE, ALIGNED)
    else:
        _update(column_ptr, tensors, offset + element, element < left, grad_factor, lr, weight_decay, constants,
                RULE, MOMENTS, DTYPE, GRAD_DTYPE, ALIGNED)


@Tunable
def optimizer_step_settings(gpu: Gpu, itemsize: int) -> Settings:
    return {"BLOCK": 2048, "num_warps": 8}


def _no_outputs(*_: Any) -> None:
    return None


@launcher(_no_outputs, mutates=("params", "steps", "state"))
def update_parameters(
    params: list[Tensor], grads: list[Tensor], steps: list[Tensor], state: list[Tensor], rule: str, moments: int,
    lr: Tensor, weight_decay: float, hyperparameters: list[float], grad_factor: Tensor | None,
    grad_norm: Tensor | None, max_grad_norm: float, skip: Tensor | None,
) -> None:
    """`state` is every parameter's first moment, and then its second and so on, and last any master weights."""
    if skip is None:
        torch._foreach_add_(steps, 1)
    else:
        torch._foreach_add_(steps, [(skip == 0).to(torch.float32)] * len(steps))
    settings = optimizer_step_settings(gpu_of(lr.device), itemsize=params[0].itemsize)
    kinds = [state[first : first + len(params)] for first in range(0, len(state), len(params))]
    table, tensors, blocks, aligned = address_table([params, grads, steps, *kinds], settings["BLOCK"])
    _optimizer_step_kernel[(blocks,)](
        table, lr, grad_factor, grad_norm, max_grad_norm, skip, tensors, weight_decay,
        constants_for(rule, hyperparameters), RULE=rule, MOMENTS=moments, DTYPE=TRITON_DTYPES[params[0].dtype],
        GRAD_DTYPE=TRITON_DTYPES[grads[0].dtype], ALIGNED=aligned, **settings,
    )
    # The kernel writes behind autograd's back. This lets it still catch a backward pass on stale weights.
    torch.autograd.graph.increment_version(params)


def optimizer_step(
    rule: str, params: list[Tensor], grads: list[Tensor], steps: list[Tensor], moments: list[list[Tensor]],
    masters: list[Tensor], lr: Tensor | float, weight_decay: float, hyperparameters: list[float],
    grad_factor: Tensor | None, grad_norm: Tensor | None, max_grad_norm: float, skip: Tensor | None,
) -> None:
    """`masters` is empty unless the parameters are in half precision."""
    if isinstance(lr, Tensor) and lr.device == params[0].device:
        lr = lr.float()
    else:
        lr = steps[0].new_full((), float(lr))
    state = [tensor for kind in (*moments, masters) for tensor in kind]
    update_parameters(params, grads, steps, state, rule, len(moments), lr, weight_decay, hyperparameters, grad_factor,
                      grad_norm, max_grad_norm, skip)
