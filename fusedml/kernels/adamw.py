"""One AdamW step on any number of tensors in one launch, with the gradients' scaling and clipping folded in.

A half-precision parameter is a rounded copy of a float32 master weight, and the same pass writes both.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import launcher
from fusedml.kernels.multi_tensor import TRITON_DTYPES, address_table, find_block, operand
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit
def _one_minus_power(log_beta, step):
    """1 - beta**step. Near 1 the subtraction would cancel half of float32's digits, so a series takes over."""
    x = log_beta * step
    series = tl.cast(1.0, tl.float32)
    for term in tl.static_range(8, 1, -1):
        series = 1.0 + series * x * (1.0 / term)
    return tl.where(x > -0.5, -x * series, 1.0 - tl.exp(x))


@triton.jit
def _update(column_ptr, tensors, element, inside, grad_factor, lr, hyperparameters,
            DTYPE: tl.constexpr, GRAD_DTYPE: tl.constexpr, AMSGRAD: tl.constexpr, ALIGNED: tl.constexpr):
    rate_1, rate_2, log_beta_1, log_beta_2, eps, weight_decay = hyperparameters
    param_ptrs = operand(column_ptr, tensors, 0, DTYPE, ALIGNED) + element
    grad_ptrs = operand(column_ptr, tensors, 1, GRAD_DTYPE, ALIGNED) + element
    mean_ptrs = operand(column_ptr, tensors, 2, tl.float32, ALIGNED) + element
    square_ptrs = operand(column_ptr, tensors, 3, tl.float32, ALIGNED) + element
    step = tl.load(operand(column_ptr, tensors, 4, tl.float32, False))

    # Every load comes before the first store, which for all the compiler knows could alias them.
    param = tl.load(param_ptrs, mask=inside).to(tl.float32)
    grad = tl.load(grad_ptrs, mask=inside).to(tl.float32) * grad_factor
    mean = tl.load(mean_ptrs, mask=inside)
    square = tl.load(square_ptrs, mask=inside)
    if DTYPE.primitive_bitwidth == 16:
        master_ptrs = operand(column_ptr, tensors, 5 + AMSGRAD, tl.float32, ALIGNED) + element
        master = tl.load(master_ptrs, mask=inside)
        # A parameter that is not its master's rounding has been overwritten since, and the new value stands.
        param = tl.where(master.to(DTYPE).to(tl.float32) == param, master, param)

    mean += rate_1 * (grad - mean)
    square = (1.0 - rate_2) * square + rate_2 * grad * grad
    variance = square
    if AMSGRAD:
        peak_ptrs = operand(column_ptr, tensors, 5, tl.float32, ALIGNED) + element
        variance = tl.maximum(tl.load(peak_ptrs, mask=inside), square, propagate_nan=tl.PropagateNan.ALL)
        tl.store(peak_ptrs, variance, mask=inside)
    spread = tl.sqrt(variance) * tl.rsqrt(_one_minus_power(log_beta_2, step)) + eps
    param -= lr * weight_decay * param + lr / _one_minus_power(log_beta_1, step) * mean / spread

    tl.store(mean_ptrs, mean, mask=inside)
    tl.store(square_ptrs, square, mask=inside)
    tl.store(param_ptrs, param, mask=inside)
    if DTYPE.primitive_bitwidth == 16:
        tl.store(master_ptrs, param, mask=inside)


@triton.jit(do_not_specialize=["tensors"])
def _adamw_kernel(table_ptr, lr_ptr, grad_factor_ptr, grad_norm_ptr, max_grad_norm, skip_ptr, tensors, hyperparameters,
                  DTYPE: tl.constexpr, GRAD_DTYPE: tl.constexpr, AMSGRAD: tl.constexpr, ALIGNED: tl.constexpr,
                  BLOCK: tl.constexpr):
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
        _update(column_ptr, tensors, offset + element, None, grad_factor, lr, hyperparameters,
                DTYPE, GRAD_DTYPE, AMSGRAD, ALIGNED)
    else:
        _update(column_ptr, tensors, offset + element, element < left, grad_factor, lr, hyperparameters,
                DTYPE, GRAD_DTYPE, AMSGRAD, ALIGNED)


@Tunable
def adamw_settings(gpu: Gpu, itemsize: int) -> Settings:
    return {"BLOCK": 2048, "num_warps": 8}


def _no_outputs(*_: Any) -> None:
    return None


@launcher(_no_outputs, mutates=("params", "means", "squares", "steps", "peaks", "masters"))
def adamw_update(
    params: list[Tensor], grads: list[Tensor], means: list[Tensor], squares: list[Tensor],
    steps: list[Tensor], peaks: list[Tensor], masters: list[Tensor], lr: Tensor, grad_factor: Tensor | None,
    grad_norm: Tensor | None, max_grad_norm: float, skip: Tensor | None, beta_1: float, beta_2: float, eps: float,
    weight_decay: float,
) -> None:
    if skip is None:
        torch._foreach_add_(steps, 1)
    else:
        torch._foreach_add_(steps, [(skip == 0).to(torch.float32)] * len(steps))
    settings = adamw_settings(gpu_of(lr.device), itemsize=params[0].itemsize)
    operands = [tensors for tensors in (params, grads, means, squares, steps, peaks, masters) if tensors]
    table, tensors, blocks, aligned = address_table(operands, settings["BLOCK"])
    # Worked out here in double precision: 0.999 in float32 would leave 1 - beta with four good digits.
    log_betas = [math.log(max(beta, 1e-300)) for beta in (beta_1, beta_2)]
    _adamw_kernel[(blocks,)](
        table, lr, grad_factor, grad_norm, max_grad_norm, skip, tensors,
        (1 - beta_1, 1 - beta_2, *log_betas, eps, weight_decay),
        DTYPE=TRITON_DTYPES[params[0].dtype], GRAD_DTYPE=TRITON_DTYPES[grads[0].dtype], AMSGRAD=bool(peaks),
        ALIGNED=aligned, **settings,
    )
    # The kernel writes behind autograd's back. This lets it still catch a backward pass on stale weights.
    torch.autograd.graph.increment_version(params)


def adamw_step(
    params: list[Tensor], grads: list[Tensor], means: list[Tensor], squares: list[Tensor],
    steps: list[Tensor], peaks: list[Tensor], masters: list[Tensor], lr: Tensor | float,
    grad_factor: Tensor | None, grad_norm: Tensor | None, max_grad_norm: float, skip: Tensor | None,
    beta_1: float, beta_2: float, eps: float, weight_decay: float,
) -> None:
    """`peaks` is empty unless for AMSGrad, and `masters` unless the parameters are in half precision."""
    if isinstance(lr, Tensor) and lr.device == params[0].device:
        lr = lr.float()
    else:
        lr = steps[0].new_full((), float(lr))
    adamw_update(params, grads, means, squares, steps, peaks, masters, lr, grad_factor, grad_norm, max_grad_norm,
                 skip, beta_1, beta_2, eps, weight_decay)
