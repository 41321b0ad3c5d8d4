"""Several linear layers on one input, side by side in one output: attention's query, key and value projections.

The weights are read where they are, with no concatenation. The input is handed back as a second output, for use as
the residual, so that backward gets both of its gradients and adds them in the kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import (
    ceil_div,
    differentiably,
    dot_precision,
    launcher,
    padded_for_dot,
    refuse_double_backward,
)
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.product import linear_tile, load_operand, store_result
from fusedml.kernels.pieces.rows import store_partial_sum
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of


@triton.jit
def _pick(ptrs, index):
    ptr = ptrs[0]
    for i in tl.static_range(1, len(ptrs)):
        ptr = tl.where(index == i, ptrs[i], ptr)
    return ptr


@triton.jit(do_not_specialize=["rows"])
def _joint_linear_kernel(x_ptr, weight_ptrs, bias_ptrs, y_ptr, rows,
                         WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr,
                         BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_FEATURES: tl.constexpr):
    # Neighbouring programs share their rows of x, which then come from L2.
    LAYERS: tl.constexpr = len(weight_ptrs)
    TILES: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    program = tl.program_id(0)
    layer, column = program // TILES % LAYERS, program % TILES * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    row = (program // (TILES * LAYERS)).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    y = linear_tile(x_ptr, _pick(weight_ptrs, layer), None if bias_ptrs is None else _pick(bias_ptrs, layer),
                    row, column, rows, OUTPUTS, WIDTH, BLOCK_FEATURES, PRECISION)
    store_result(y_ptr, row * LAYERS + layer, column, tl.cast(rows, tl.int64) * LAYERS, y, OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def _joint_linear_backward_kernel(grad_y_ptr, grad_residual_ptr, weight_ptrs, grad_x_ptr, partial_ptr, rows,
                                  WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr,
                                  BLOCK_COLS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr):
    LAYERS: tl.constexpr = len(weight_ptrs)
    TILES: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    row, col = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_COLS)
    if grad_residual_ptr is None:
        grad_x = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    else:
        grad_x = load_operand(grad_residual_ptr, row, col, rows, WIDTH).to(tl.float32)
    for step in range(LAYERS * TILES):
        layer, column = step // TILES, step % TILES * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        grad_y = load_operand(grad_y_ptr, row * LAYERS + layer, column, tl.cast(rows, tl.int64) * LAYERS, OUTPUTS)
        weight = load_operand(_pick(weight_ptrs, layer), column, col, OUTPUTS, WIDTH)
        grad_x = tl.dot(grad_y, weight, grad_x, input_precision=PRECISION)
        if partial_ptr is not None:
            store_partial_sum(partial_ptr, layer, grad_y.to(tl.float32), column[None, :], OUTPUTS)
    store_result(grad_x_ptr, row, col, rows, grad_x, WIDTH)


@Tunable
def joint_linear_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return {"BLOCK_ROWS": 128, "BLOCK_OUTPUTS": 128, "BLOCK_FEATURES": 32, "num_warps": 8, "num_stages": 4}


@Tunable
def joint_linear_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return {"BLOCK_ROWS": 128 if gpu.capability == 90 else 64, "BLOCK_OUTPUTS": 32, "num_warps": 8, "num_stages": 4}


def _sizes(weight: Tensor) -> dict[str, Any]:
    return {"OUTPUTS": weight.shape[0], "WIDTH": weight.shape[1], "PRECISION": dot_precision(weight.dtype)}


def _forward_output(x: Tensor, weights: list[Tensor], *_: Any) -> Tensor:
    return weights[0].new_empty((x.shape[0], len(weights) * weights[0].shape[0]))


@launcher(_forward_output)
def joint_linear_forward(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor:
    y, (rows, width), first = _forward_output(x, weights), x.shape, weights[0]
    settings = joint_linear_settings(gpu_of(x.device), width=width, itemsize=first.itemsize)
    tiles = len(weights) * ceil_div(first.shape[0], settings["BLOCK_OUTPUTS"])
    _joint_linear_kernel[(ceil_div(rows, settings["BLOCK_ROWS"]) * tiles,)](
        x, tuple(weights), tuple(biases) or None, y, rows, **_sizes(first), **settings,
    )
    return y


def _backward_outputs(x: Tensor, biases: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *biases)]


@launcher(_backward_outputs)
def joint_linear_backward(
    x: Tensor, biases: list[Tensor], weights: list[Tensor], grad_y: Tensor, grad_residual: Tensor | None,
) -> list[Tensor]:
    grad_x, *grad_biases = grads = _backward_outputs(x, biases)
    (rows, width), first = x.shape, weights[0]
    settings = joint_linear_backward_settings(gpu_of(x.device), width=width, itemsize=first.itemsize)
    tiles = ceil_div(rows, settings["BLOCK_ROWS"])
    partial = x.new_empty((len(biases), tiles, first.shape[0]), dtype=torch.float32)
    _joint_linear_backward_kernel[(tiles,)](
        grad_y, grad_residual, tuple(weights), grad_x, partial if biases else None, rows,
        BLOCK_COLS=padded_for_dot(width), **_sizes(first), **settings,
    )
    sum_partials(partial, grad_biases)
    return grads


class _JointLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: Tensor | None, layers: int, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, picks, *parameters)
        ctx.layers = layers
        y = joint_linear_forward(x, list(parameters[:layers]), list(parameters[layers:]))
        return y, x.view_as(x) if picks is None else x.index_select(0, picks)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, picks, *parameters = ctx.saved_tensors
        weights, biases, grad_y = parameters[: ctx.layers], parameters[ctx.layers :], grad_y.contiguous()
        grad_x, *grad_biases = joint_linear_backward(
            x, biases, weights, grad_y, grad_residual.contiguous() if picks is None else None,
        )
        if picks is not None:
            grad_x.index_add_(0, picks, grad_residual)
        grad_weights = [None] * ctx.layers
        if any(ctx.needs_input_grad[3 : 3 + ctx.layers]):
            grad_weights = (grad_y.T @ x.to(grad_y.dtype)).chunk(ctx.layers)
        return grad_x, None, None, *grad_weights, *grad_biases


def joint_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor], picks: Tensor | None) -> tuple[Tensor, Tensor]:
    parameters = [tensor.contiguous() for tensor in (*weights, *biases)]
    return differentiably(_JointLinear, x.contiguous(), picks, len(weights), *parameters)
