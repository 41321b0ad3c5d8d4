"""One layer of an LSTM, a GRU or a plain recurrent network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedml import backend
from fusedml.functional._autocast import for_product
from fusedml.functional._checks import ArgumentValueError, check_floating, check_operand, check_probability
from fusedml.functional.feed_forward import linear

_GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
# Offsets within a direction's weight are 32-bit.
_MOST_UNITS = 16384


class RecurrentWeights(NamedTuple):
    """Of one direction, as torch's layers have them."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None  # an LSTM's projection


def recurrent_layer(
    cell: str,
    x: Tensor,
    directions: Sequence[RecurrentWeights],
    h_0: Tensor | None = None,
    c_0: Tensor | None = None,
    *,
    batch_sizes: Tensor | None = None,
    batch_first: bool = False,
    recurrent_dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the outputs, the last h and, for an LSTM, the last c. `cell` is "lstm", "gru", "tanh" or "relu".

    `x` is [length, batch, features], or a PackedSequence's data given its `batch_sizes`. A second direction runs from
    each sequence's end. States are [directions, batch, width]. Each sequence and direction draws one dropout mask, for
    h on its way into the recurrent weights; with a projection it is for the units before that.
    """
    check_floating("x", x)
    if cell not in _GATES:
        raise ValueError(f"cell must be one of {', '.join(_GATES)}, not {cell!r}")
    check_probability("recurrent_dropout_p", recurrent_dropout_p)
    x, batch_first = for_product(x), batch_first and batch_sizes is None
    steps, batch = _steps_and_batch(x, batch_sizes, batch_first)
    weight_ih, weight, bias_ih, bias_hh, projection = _stacked(cell, directions, x)
    count, gates, units = weight.shape[0], weight.shape[1], weight.shape[1] // _GATES[cell]
    check_operand("h_0", h_0, (count, batch, weight.shape[2]), x.device)
    check_operand("c_0", c_0, (count, batch, units), x.device)
    if c_0 is not None and cell != "lstm":
        raise ArgumentValueError("c_0 is for an LSTM")

    bias = inner_bias = None
    if bias_ih is not None:
        # A GRU's reset gate scales its last recurrent bias. Every other is simply added, so the projection takes it.
        inner_bias = bias_hh[:, -units:] if cell == "gru" else None
        bias = (bias_ih + (F.pad(bias_hh[:, :-units], (0, units)) if cell == "gru" else bias_hh)).flatten()
    projected = linear(x.flatten(0, -2), weight_ih.flatten(0, 1), bias).unflatten(1, (count, gates))
    if projection is not None:
        # The loop then runs on the units before the projection, with one product a step and not two.
        if h_0 is not None:
            rows = _first_rows(batch_sizes, steps, batch, batch_first, x.device)[:count]
            places = rows, torch.arange(count, device=x.device)[:, None]
            projected, h_0 = projected.index_put(places, h_0.to(x.dtype) @ weight.mT, accumulate=True), None
        weight = weight @ projection
    mask = None
    if recurrent_dropout_p:
        mask = F.dropout(x.new_ones((count, batch, units), dtype=torch.float32), recurrent_dropout_p)

    chosen = backend.choose("recurrent_layer", x, f"over {_MOST_UNITS} units" if units > _MOST_UNITS else None)
    y, h_n, c_n = chosen.recurrence(
        cell, projected, weight, inner_bias, h_0, c_0, mask, batch_sizes, steps, batch, batch_first
    )
    if projection is not None:
        y, h_n = (y.transpose(0, 1) @ projection.mT).transpose(0, 1), h_n @ projection.mT
    return y.reshape(*x.shape[:-1], count * y.shape[2]), h_n, c_n


def _steps_and_batch(x: Tensor, batch_sizes: Tensor | None, batch_first: bool) -> tuple[int, int]:
    if batch_sizes is None:
        if x.ndim != 3 or not x.shape[int(batch_first)]:
            raise ArgumentValueError(f"x must have three dimensions and at least one step, not {list(x.shape)}")
        return x.shape[int(batch_first)], x.shape[1 - batch_first]
    sizes = batch_sizes.tolist() if batch_sizes.is_cpu and batch_sizes.ndim == 1 else None
    if x.ndim != 2 or not sizes or sizes != sorted(sizes, reverse=True) or sizes[-1] < 1 or sum(sizes) != len(x):
        raise ArgumentValueError(
            f"batch_sizes must be on the CPU, never rise, and add up to the rows of {list(x.shape)}"
        )
    return len(sizes), sizes[0]


def _stacked(cell: str, directions: Sequence[RecurrentWeights], x: Tensor) -> list[Any]:
    """Each field over the directions, checked and cast."""
    if len(directions) not in (1, 2):
        raise ArgumentValueError(f"directions must hold the weights of one or two, not {len(directions)}")
    first = directions[0]
    check_floating("weight_hh", first.weight_hh, least_dims=2)
    units, width = len(first.weight_hh) // _GATES[cell], first.weight_hh.shape[1]
    if (
        not units
        or (first.bias_ih is None) != (first.bias_hh is None)
        or (first.weight_hr is not None and cell != "lstm")
    ):
        raise ArgumentValueError(
            "a layer needs a hidden unit, both biases or neither, and a projection only if an LSTM"
        )
    gates, width = _GATES[cell] * units, units if first.weight_hr is None else width
    shapes = (gates, x.shape[-1]), (gates, width), (gates,), (gates,), (width, units)
    stacked: list[Tensor | None] = []
    for name, shape, tensors in zip(RecurrentWeights._fields, shapes, zip(*directions, strict=True), strict=True):
        if all(tensor is None for tensor in tensors):
            stacked.append(None)
            continue
        for tensor in tensors:
            check_floating(name, tensor)
            check_operand(name, tensor, shape, x.device)
        stacked.append(for_product(tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)))
        check_operand(name, stacked[-1], (len(tensors), *shape), x.device, x.dtype)
    return stacked


def _first_rows(batch_sizes: Tensor | None, steps: int, batch: int, batch_first: bool, device: torch.device) -> Tensor:
    """[2, batch]: the row at which each direction begins each sequence."""
    sequence = torch.arange(batch, device=device)
    if batch_sizes is not None:
        batch_sizes = batch_sizes.to(device, non_blocking=True)
        last_steps = torch.searchsorted(-batch_sizes, -sequence) - 1
        return torch.stack([sequence, (batch_sizes.cumsum(0) - batch_sizes)[last_steps] + sequence])
    first = sequence * steps if batch_first else sequence
    return torch.stack([first, first + (steps - 1) * (1 if batch_first else batch)])
