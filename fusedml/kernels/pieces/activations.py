"""Activations and their derivatives: "relu", "gelu", which is x * Phi(x), and its approximation "gelu_tanh"."""

import math

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(u)) / 2 = sigmoid(2u), which costs one exponential. Here 2u = x * (_LINEAR + _CUBIC * x**2).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _phi(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu_tanh":
        return tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        return 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)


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
    elif ACTIVATION == "gelu_tanh":
        phi = _phi(x, ACTIVATION)
        return phi + x * phi * (1.0 - phi) * (_LINEAR + 3.0 * _CUBIC * x * x)
    else:
        return _phi(x, ACTIVATION) + x * _NORMAL_PEAK * tl.exp(-0.5 * x * x)
