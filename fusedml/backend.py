"""The one place that chooses between the Triton kernels and the plain PyTorch reference."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, get_args

import torch

from fusedml import reference
from fusedml.reference.tracing import is_traced

Backend = Literal["triton", "reference"]

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Fusing across products pays where they are bound by memory, which float32 products are not. A tile of 128 whole rows
# of 256 takes half of a multiprocessor's registers.
_FUSED_DTYPES = (torch.float16, torch.bfloat16)
_WIDEST_FUSION = 256
_HAS_TRITON = importlib.util.find_spec("triton") is not None
# Up to here, which covers BERT-large at batch 1, inference waits on the host and not on the GPU. A layer's kernels
# took the host 200 µs to launch, against 100 µs for torch's operations (an AMD EPYC, with the driver stubbed out).
_HOST_BOUND_ELEMENTS = 2**19

# A plain global, because a ContextVar breaks torch.compile(fullgraph=True) on torch 2.11.
_forced: Backend | None = None
_warned: set[str] = set()
_too_old: dict[int, bool] = {}


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Runs every operation in the block, in every thread, on the named backend.

    Under "triton" an input that has no kernel raises NotImplementedError, and CPU tensors go to Triton's
    interpreter, which is slow and meant for checking.
    """
    global _forced
    if name not in get_args(Backend):
        raise ValueError(f"backend must be 'triton' or 'reference', not {name!r}")
    if name == "triton" and "triton" not in sys.modules and not torch.cuda.is_available():
        # Triton reads this once, on import. With no GPU the interpreter is the only way to run a kernel.
        os.environ.setdefault("TRITON_INTERPRET", "1")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def prefers_torch(tensor: torch.Tensor) -> bool:
    """Whether a module does best to call torch's own operations on this input, with no kernel in mind."""
    if _has_no_kernels(tensor):
        return True
    if _forced is not None or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return tensor.numel() <= _HOST_BOUND_ELEMENTS and not torch.cuda.is_current_stream_capturing()


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation, for which the kernels have no rules."""
    return not torch.compiler.is_compiling() and is_traced()


def choose(operation: str, tensor: torch.Tensor, obstacle: str | None = None) -> ModuleType:
    """Returns `fusedml.kernels` or `fusedml.reference`, which export the same functions.

    `obstacle` is the caller's own reason, if it has one, why no kernel takes this input.
    """
    if _has_no_kernels(tensor):
        return reference
    obstacle = obstacle or _obstacle(tensor)
    if obstacle is None:
        from fusedml import kernels

        return kernels
    message = f"{operation} has no Triton kernel for {obstacle}"
    if _forced == "triton":
        raise NotImplementedError(message)
    if not torch.compiler.is_compiling() and message not in _warned:  # a warning would break the graph
        _warned.add(message)
        warnings.warn(f"fusedml: {message}, so plain PyTorch runs instead", stacklevel=3)
    return reference


def fusions_for(weight: torch.Tensor, dtype: torch.dtype, width: int) -> ModuleType | None:
    """`fusedml.kernels.fusions`, if it takes products with this weight, in this dtype, in a model of this width."""
    if dtype not in _FUSED_DTYPES or not 0 < width <= _WIDEST_FUSION or _has_no_kernels(weight):
        return None
    if not 0 < weight.numel() < 2**31 or _obstacle(weight, dtype) is not None:
        return None
    from fusedml.kernels import fusions

    return fusions


def uses_kernels(device: torch.device) -> bool:
    """Whether ordinary float32 work on this device goes to the kernels."""
    return choose("this run", torch.empty(0, device=device)) is not reference


def reason_for_reference(tensor: torch.Tensor) -> str | None:
    """Why work on such a tensor goes to the reference, if it does."""
    if _forced == "reference":
        return "chosen with use_backend"
    if _forced is None and not tensor.is_cuda:
        return "the kernels are for CUDA tensors"
    obstacle = _obstacle(tensor)
    return obstacle and f"there is no kernel for {obstacle}"


def _has_no_kernels(tensor: torch.Tensor) -> bool:
    return _forced == "reference" or (_forced is None and not (tensor.is_cuda and _HAS_TRITON))


def _obstacle(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> str | None:
    dtype = dtype or tensor.dtype
    if not _HAS_TRITON:
        return "a process in which Triton is not installed"
    if is_transformed():
        return "torch.func transforms and forward-mode differentiation"
    if dtype not in _KERNEL_DTYPES:
        return str(dtype)
    if tensor.is_cuda:
        if torch.version.hip is not None:
            return "AMD GPUs"
        if _is_too_old(tensor.get_device()):
            return "GPUs older than compute capability 8.0"
    elif tensor.is_cpu:
        from fusedml.kernels import interpreter

        if not interpreter.ACTIVE:
            return "CPU tensors, unless TRITON_INTERPRET=1 is set before Triton is imported"
        if dtype == torch.bfloat16 and not interpreter.COMPUTES_BFLOAT16:
            return "bfloat16 on the CPU, which Triton's interpreter computes wrongly"
    elif not tensor.is_meta:
        return f"{tensor.device.type} tensors"
    return None


def _is_too_old(gpu: int) -> bool:
    if torch.compiler.is_compiling():  # writing to the cache would be a side effect
        return torch.cuda.get_device_capability(gpu)[0] < 8
    if gpu not in _too_old:
        _too_old[gpu] = torch.cuda.get_device_capability(gpu)[0] < 8
    return _too_old[gpu]
