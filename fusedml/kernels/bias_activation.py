"""y = dropout(activation(x + bias)) over the rows of a [rows, width] matrix, in one pass over memory each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedml.kernels.launch import (
    ceil_div,
    contiguous,
    differentiably,
    empty_for,
    if_given,
    launcher,
    power_of_two,
    refuse_double_backward,
)
from fusedml.kernels.partial_sums import sum_partials
from fusedml.kernels.pieces.activations import activate, activation_derivative
from fusedml.kernels.pieces.dropout import draw_seed, drop_in_rows
from fusedml.kernels.pieces.rows import add_row, load_tile, row_indices, store_partial_sum
from fusedml.kernels.settings import Gpu, Settings, Tunable, gpu_of, persistent_programs


@triton.jit(do_not_specialize=["rows"])
def _bias_activation_forward_kernel(x_ptr, bias_ptr, seed_ptr, y_ptr, rows, dropout_p, WIDTH: tl.constexpr,
                                    ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr):
    row = row_indices(tl.program_id(0), BLOCK_ROWS)
    col = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    inside = (row < rows) & (col < WIDTH)
    x = add_row(load_tile(x_ptr, row, col, inside, WIDTH), bias_ptr, col, WIDTH)
    y = drop_in_rows(activate(x, ACTIVATION), seed_ptr, dropout_p, row, col)
    tl.store(y_ptr + row * WIDTH + col, y, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _bias_activation_backward_kernel(grad_y_ptr, x_ptr, bias_ptr, seed_ptr, grad_x_ptr, partial_ptr, rows, dropout_p,
                                     WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr,
                                     BLOCK_COLS: tl.constexpr):
    col = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    grad_bias = tl.zeros((BLOCK_ROWS, BLOCK_COLS), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, BLOCK_ROWS), tl.num_programs(0)):
        row = row_indices(tile, BLOCK_ROWS)
        inside = (row < rows) & (col < WIDTH)
        x = add_row(load_tile(x_ptr, row, col, inside, WIDTH), bias_ptr, col, WIDTH)
        grad_y = drop_in_rows(load_tile(grad_y_ptr, row, col, inside, WIDTH), seed_ptr, dropout_p, row, col)
        grad_x = grad_y * activation_derivative(x, ACTIVATION)
        tl.store(grad_x_ptr + row * WIDTH + col, grad_x, mask=inside)
        grad_bias += grad_x
    if bias_ptr is not None:
        store_partial_sum(partial_ptr, 0, grad_bias, col, WIDTH)


def _strip_tile(width: int) -> Settings:
    # A warp reads 256 halves in one instruction, and common widths are multiples of that.
    cols = min(power_of_two(width), 256)
    return {"BLOCK_ROWS": min(2048 // cols, 64), "BLOCK_COLS": cols, "num_warps": 4}


@Tunable
def bias_activation_forward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return _strip_tile(width)


@Tunable
def bias_activation_backward_settings(gpu: Gpu, width: int, itemsize: int) -> Settings:
    return _strip_tile(width)


def _forward_output(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@launcher(_forward_output)
def bias_activation_forward(
    x: Tensor, bias: Tensor | None, seed: Tensor | None, activation: str, dropout_p: float,
) -> Tensor:
    y = _forward_output(x)
    rows, width = x.shape
    settings = bias_activation_forward_settings(gpu_of(x.device), width=width, itemsize=x.itemsize)
    grid = (ceil_div(rows, settings["BLOCK_ROWS"]), ceil_div(width, settings["BLOCK_COLS"]))
    _bias_activation_forward_kernel[grid](
        x, bias, seed, y, rows, dropout_p, WIDTH=width, ACTIVATION=activation, **settings,
    )
    return y


def _backward_outputs(x: Tensor, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), empty_for(bias, x)


@launcher(_backward_outputs)
def bias_activation_backward(
    x: Tensor, bias: Tensor | None, seed: Tensor | None, grad_y: Tensor, activation: str, dropout_p: float,
) -> tuple[Tensor, Tensor]:
    grad_x, grad_bias = _backward_outputs(x, bias)
    rows, width = x.shape
    gpu = gpu_of(x.device)
    settings = bias_activation_backward_settings(gpu, width=width, itemsize=x.itemsize)
    strips = ceil_div(width, settings["BLOCK_COLS"])
    programs = persistent_programs(gpu, settings, strips * ceil_div(rows, settings["BLOCK_ROWS"]))
    programs_per_strip = max(1, programs // strips)
    partial = x.new_empty((1, programs_per_strip, width), dtype=torch.float32)
    _bias_activation_backward_kernel[(programs_per_strip, strips)](
        grad_y, x, bias, seed, grad_x, partial, rows, dropout_p, WIDTH=width, ACTIVATION=activation, **settings,
    )
    sum_partials(partial, [if_given(bias, grad_bias)])
    return grad_x, grad_bias


class _BiasActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: str, dropout_p: float) -> Tensor:
        seed = draw_seed(dropout_p, x.device)
        ctx.save_for_backward(x, bias, seed)
        ctx.options = activation, dropout_p
        return bias_activation_forward(x, bias, seed, activation, dropout_p)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, bias, seed = ctx.saved_tensors
        grad_x, grad_bias = bias_activation_backward(x, bias, seed, grad_y.contiguous(), *ctx.options)
        return grad_x, if_given(bias, grad_bias), None, None


def bias_activation(x: Tensor, bias: Tensor | None, activation: str, dropout_p: float) -> Tensor:
    return differentiably(_BiasActivation, x.contiguous(), contiguous(bias), activation, dropout_p)
