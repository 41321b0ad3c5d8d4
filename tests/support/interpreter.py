"""Importing this turns on Triton's interpreter, and repairs the ways in which it differs from a GPU."""

import dataclasses
import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def repairs(owner, name):
    """Replaces owner.name with the decorated function, which gets the original as its first argument."""

    def install(repair):
        original = getattr(owner, name, None)
        setattr(owner, name, lambda *args, **kwargs: repair(original, *args, **kwargs))

    return install


# bfloat16 is stored as uint16, and the interpreter does integer arithmetic on it.


def _is_bfloat16(value):
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value):
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded_to_bfloat16(array):
    rounded = torch.from_numpy(np.array(array, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _computed_in_float32(original, builder, first, *rest):
    if not _is_bfloat16(first):
        return original(builder, first, *rest)
    result = original(builder, *map(_widened, (first, *rest)))
    return result if result.data.dtype == bool else _rounded_to_bfloat16(result.data)


for _name in ("unary_op", "binary_op", "create_fma"):
    repairs(InterpreterBuilder, _name)(_computed_in_float32)


@repairs(InterpreterBuilder, "cast_impl")
def _cast(original, builder, value, dtype):
    value = _widened(value)
    return _rounded_to_bfloat16(value.data) if dtype.scalar == tl.bfloat16 else original(builder, value, dtype)


@repairs(InterpreterBuilder, "create_dot")
def _dot(original, builder, a, b, *rest):
    return original(builder, _widened(a), _widened(b), *rest)


@repairs(InterpreterBuilder, "get_bf16")
def _bfloat16_constant(_, builder, value):
    return _rounded_to_bfloat16([value])


# A GPU's maximum and minimum drop NaN.
InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)


@repairs(InterpreterBuilder, "create_masked_load")
def _load(original, builder, pointers, mask, other, *rest):
    """A masked load without `other` gives anything on a GPU. NaN shows if that reaches a result."""
    dtype = pointers.get_element_ty()
    # Triton tests `other` for truth, so a lone zero arrives as None too.
    if other is None and dtype.is_floating() and pointers.data.size > 1:
        other = builder.cast_impl(TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), dtype)
    return original(builder, pointers, mask, other, *rest)


@repairs(interpreter, "_implicit_cvt")
def _argument(original, value):
    """A GPU gets a float argument as float32, not as a Python double."""
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return original(value)


@repairs(interpreter, "_patch_lang_tensor")
def _loop_bounds(original, tensor, scope):
    """Triton 3.6 calls int() on a one-element array, which numpy refuses from 2.4 on."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@repairs(InterpreterBuilder, "create_assert")
def _device_assert(_, builder, condition, message):
    assert condition.data.all(), message


# Device asserts on. Overflow checks off: they double the time, and Philox overflows on purpose.
interpreter.interpreter_builder.options = dataclasses.replace(
    interpreter.interpreter_builder.options, debug=True, sanitize_overflow=False
)

_patched_modules = set()


@repairs(interpreter.GridExecutor, "__call__")
def _launch(original, *args, **kwargs):
    _patched_modules.clear()
    with np.errstate(all="ignore"):  # as on a GPU, masked lanes may hold anything
        return original(*args, **kwargs)


@repairs(interpreter.InterpretedFunction, "__call__")
def _device_function(original, function, *args, **kwargs):
    """Triton patches its whole language again at every call of a helper, which is most of the time taken."""
    if function.fn.__module__ not in _patched_modules:
        _patched_modules.add(function.fn.__module__)
        return original(function, *args, **kwargs)
    try:
        return function.rewrite()(*args, **kwargs)
    except Exception as error:
        raise InterpreterError(repr(error)) from error
