"""Checks each load and store of an interpreted kernel against the tensors that it was given."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from fusedml.kernels import multi_tensor


class Extent:
    """The addresses of a tensor's elements. The gaps between a view's rows are not among them."""

    def __init__(self, tensor):
        self.start, self.itemsize = tensor.data_ptr(), tensor.itemsize
        axes = [(1, tensor.numel())] if tensor.is_contiguous() else zip(tensor.stride(), tensor.shape, strict=True)
        self.axes = sorted(((step * self.itemsize, size) for step, size in axes if step and size > 1), reverse=True)
        self.end = self.start + sum(step * (size - 1) for step, size in self.axes) + self.itemsize

    def holds(self, addresses):
        if not self.start <= addresses[0] < self.end:
            return False
        offsets = addresses - self.start
        for step, size in self.axes:
            offsets = offsets - np.clip(offsets // step, 0, size - 1) * step
        return not offsets.any()


def _extents(value):
    if isinstance(value, torch.Tensor):
        return [Extent(value)] if value.numel() else []
    return [extent for item in value for extent in _extents(item)] if isinstance(value, (tuple, list)) else []


@contextmanager
def bounds_checked():
    given, by_address = [], []

    def check(kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        # All in one tensor, so that running on into the next allocation is caught too.
        if addresses.size and not any(extent.holds(addresses) for extent in given):
            raise IndexError(f"{kind} out of bounds")

    def launch(executor, *args, **kwargs):
        given[:] = _extents([*args, *kwargs.values()]) + by_address
        by_address.clear()
        return originals["__call__"](executor, *args, **kwargs)

    def load(builder, pointers, mask, *rest):
        check("load", pointers, mask)
        return originals["create_masked_load"](builder, pointers, mask, *rest)

    def store(builder, pointers, value, mask, *rest):
        check("store", pointers, mask)
        return originals["create_masked_store"](builder, pointers, value, mask, *rest)

    def atomic(builder, operation, pointers, value, mask, *rest):
        assert value.dtype.scalar.is_int(), "float atomics would make results depend on the order in which programs run"
        check("atomic", pointers, mask)
        return originals["create_atomic_rmw"](builder, operation, pointers, value, mask, *rest)

    def addresses_of(operands):
        by_address[:] = _extents(operands)
        return originals["_addresses_of"](operands)

    hooks = [
        (GridExecutor, "__call__", launch),
        (InterpreterBuilder, "create_masked_load", load),
        (InterpreterBuilder, "create_masked_store", store),
        (InterpreterBuilder, "create_atomic_rmw", atomic),
        (multi_tensor, "_addresses_of", addresses_of),
    ]
    originals = {name: getattr(owner, name) for owner, name, _ in hooks}
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(mock.patch.object(*hook))
        yield
