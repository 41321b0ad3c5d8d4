"""One step of each kind of cell, and its backward, on float32 tiles. Gates are tuples, in torch's order.

A cell's `carry` is the state that it keeps in float32: an LSTM's c, or a GRU's h. A plain cell has none.
"""

import triton
import triton.language as tl

from fusedml.kernels.pieces.activations import activate, tanh

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
# Backward needs each gate's total, and a GRU's last recurrent term. In half precision a total keeps the slope of a
# nearly shut gate, where the gate itself would round that away.
SAVED = {"lstm": 4, "gru": 4, "tanh": 1, "relu": 1}


@triton.jit
def _lstm_gates(totals):
    return tl.sigmoid(totals[0]), tl.sigmoid(totals[1]), tanh(totals[2]), tl.sigmoid(totals[3])


@triton.jit
def step(projected, recurrent, carry, CELL: tl.constexpr):
    """Returns h, the next carry, and what to save."""
    first = projected[0] + recurrent[0]
    if CELL == "lstm":
        totals = first, projected[1] + recurrent[1], projected[2] + recurrent[2], projected[3] + recurrent[3]
        admit, keep, candidate, show = _lstm_gates(totals)
        carry = keep * carry + admit * candidate
        return show * tanh(carry), carry, totals
    elif CELL == "gru":
        second, third = projected[1] + recurrent[1], projected[2] + tl.sigmoid(first) * recurrent[2]
        candidate = tanh(third)
        h = candidate + tl.sigmoid(second) * (carry - candidate)
        return h, h, (first, second, third, recurrent[2])
    else:
        return tanh(first) if CELL == "tanh" else activate(first, "relu"), carry, (first,)


@triton.jit
def step_backward(grad_h, grad_carry, saved, carry, CELL: tl.constexpr):
    """`carry` is the one that the step was given. Returns the gradients of `projected`, `recurrent` and that carry."""
    if CELL == "lstm":
        admit, keep, candidate, show = _lstm_gates(saved)
        shown = tanh(keep * carry + admit * candidate)
        grad_carry += grad_h * show * (1.0 - shown * shown)
        grads = (grad_carry * candidate * admit * (1.0 - admit), grad_carry * carry * keep * (1.0 - keep),
                 grad_carry * admit * (1.0 - candidate * candidate), grad_h * shown * show * (1.0 - show))
        return grads, grads, grad_carry * keep
    elif CELL == "gru":
        reset, keep, candidate = tl.sigmoid(saved[0]), tl.sigmoid(saved[1]), tanh(saved[2])
        grad_h += grad_carry
        grad_candidate = grad_h * (1.0 - keep) * (1.0 - candidate * candidate)
        grad_reset = grad_candidate * saved[3] * reset * (1.0 - reset)
        grad_keep = grad_h * (carry - candidate) * keep * (1.0 - keep)
        return (grad_reset, grad_keep, grad_candidate), (grad_reset, grad_keep, grad_candidate * reset), grad_h * keep
    else:
        h = tanh(saved[0])
        grad = grad_h * (1.0 - h * h) if CELL == "tanh" else tl.where(saved[0] <= 0.0, 0.0, grad_h)
        return (grad,), (grad,), grad_carry
