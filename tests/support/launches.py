"""Running code on the kernels, and seeing that they ran."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction

import fusedml
import fusedml.kernels.interpreter  # its probe launches a kernel, which no test should see
from tests.support import ON_GPU
from tests.support.bounds import bounds_checked


@contextmanager
def recorded_launches(skip=False):
    """Lists the kernels launched, as `layer_norm_forward` and so on. With `skip` they do not run."""
    kind = triton.JITFunction if ON_GPU else InterpretedFunction
    names, run = [], kind.run

    def record(kernel, *args, **kwargs):
        names.append(kernel.__name__.removeprefix("_").removesuffix("_kernel"))
        return None if skip else run(kernel, *args, **kwargs)

    with mock.patch.object(kind, "run", record):
        yield names


@contextmanager
def poisoned_allocations(enabled=True):
    """In deterministic mode torch fills `empty` tensors with NaN, so an element left unwritten shows."""
    previous = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(previous)


@contextmanager
def checked_kernels():
    bounds = nullcontext() if ON_GPU else bounds_checked()
    with fusedml.use_backend("triton"), poisoned_allocations(), bounds, recorded_launches() as names:
        yield names
