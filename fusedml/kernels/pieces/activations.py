"""Activations and their derivatives: "relu", "silu", "gelu", which is x * Phi(x), and its approximation "gelu_tanh"."""

import math

import triton
import triton.language as tl

from fusedml.kernels.pieces.softmax import LOG2_E

# log2(Phi(-a)) for a >= 0, highest power first: a minimax fit that keeps Phi within 7e-8. It takes half the
# instructions of erf, which would otherwise cost a fused feed-forward block as much time as its products.
_LOG2_TAIL = tl.constexpr((-2.33507145e-06, 3.37391465e-05, -1.61299512e-04, -1.91691407e-04, 7.12685142e-03,
                           -5.25336052e-02, -4.59198284e-01, -1.15110604, -1.0))
_LOG2_PEAK = tl.constexpr(-0.5 * math.log2(2 * math.pi))  # of the normal density
# (1 + tanh(u)) / 2 = sigmoid(2u), which costs one exponential. Here 2u = x * (_LINEAR + _CUBIC * x**2).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _phi(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        return tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        return tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        log2_tail = _LOG2_TAIL[0] * tl.abs(x) + _LOG2_TAIL[1]
        for i in tl.static_range(2, 9):
            log2_tail = log2_tail * tl.abs(x) + _LOG2_TAIL[i]
        tail = tl.exp2(log2_tail)
        return tl.where(x < 0.0, tail, 1.0 - tail)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        return tl.where(x <= 0.0, 0.0, x)  # tl.maximum would turn NaN into zero
    else:
        return x * _phi(x, ACTIVATION)


@triton.jit
def activation_derivative(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        return tl.where(x <= 0.0, 0.0, 1.0)
    elif ACTIVATION == "silu":
        phi = _phi(x, ACTIVATION)
        return phi + x * phi * (1.0 - phi)
    elif ACTIVATION == "gelu_tanh":
        phi = _phi(x, ACTIVATION)
        return phi + x * phi * (1.0 - phi) * (_LINEAR + 3.0 * _CUBIC * x * x)
    else:
        return _phi(x, ACTIVATION) + x * tl.exp2(x * x * (-0.5 * LOG2_E) + _LOG2_PEAK)


@triton.jit
def tanh(x):
    """Near zero the exponential's form would cancel most of its digits, so a series takes over."""
    square = x * x
    series = x + x * square * (square * (square * (square * (62 / 2835) - 17 / 315) + 2 / 15) - 1 / 3)
    return tl.where(square < 0.0625, series, 2.0 * tl.sigmoid(2.0 * x) - 1.0)
