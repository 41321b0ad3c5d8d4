"""GELU, x * Phi(x), and its derivative, with Phi exact or in the tanh approximation."""

import math

import triton
import triton.language as tl

_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(u)) / 2 = sigmoid(2u), which costs one exponential. Here 2u = x * (_LINEAR + _CUBIC * x**2).
_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)


@triton.jit
def _phi(x, TANH: tl.constexpr):
    if TANH:
        return tl.sigmoid(x * (_LINEAR + _CUBIC * x * x))
    else:
        return 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)


@triton.jit
def gelu(x, TANH: tl.constexpr):
    return x * _phi(x, TANH)


@triton.jit
def gelu_derivative(x, TANH: tl.constexpr):
    phi = _phi(x, TANH)
    if TANH:
        density = phi * (1.0 - phi) * (_LINEAR + 3.0 * _CUBIC * x * x)
    else:
        density = _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    return phi + x * density
