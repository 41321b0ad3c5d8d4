"""What launchers and their autograd functions share on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Launcher = TypeVar("Launcher", bound=Callable[..., Any])


def launcher(allocate: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Launcher], Launcher]:
    """Runs a launcher on its first argument's device, and makes it one opaque op to torch.compile.

    `allocate` takes the launcher's arguments and returns its empty outputs, so it is also the op's fake.
    Eager calls bypass the op, whose dispatch costs more host time than a small kernel takes.
    """

    def register(launch: Launcher) -> Launcher:
        @functools.wraps(launch)
        def on_device(*args: Any) -> Any:
            first = args[0] if isinstance(args[0], Tensor) else args[0][0]
            # Triton launches on the current device, wherever the tensors are.
            if first.is_cuda and first.device.index != torch.cuda.current_device():
                with torch.cuda.device(first.device):
                    return launch(*args)
            return launch(*args)

        op = torch.library.custom_op(f"fusedml::{launch.__name__}", on_device, mutates_args=mutates)
        op.register_fake(allocate)

        @functools.wraps(launch)
        def call(*args: Any) -> Any:
            return op(*args) if torch.compiler.is_compiling() else on_device(*args)

        return cast(Launcher, call)

    return register


class _NothingToSave:
    def save_for_backward(self, *tensors: Tensor | None) -> None:
        pass


def differentiably(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply`, less its host time when no gradient is being recorded."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return function.apply(*args)
    return function.forward(_NothingToSave(), *args)


def refuse_double_backward() -> None:
    """Call first in a backward. `once_differentiable` stays silent if the incoming gradient is a constant."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fusedml's kernels have no double backward (create_graph=True); "
            'run the forward pass under fusedml.use_backend("reference"), and attention under sdpa_kernel(MATH)'
        )


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def empty_for(tensor: Tensor | None, anchor: Tensor) -> Tensor:
    """An output shaped like `tensor`. An op cannot return None, so an absent one gets no elements."""
    return anchor.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape)


def if_given(tensor: Tensor | None, output: Tensor) -> Tensor | None:
    """Undoes `empty_for`."""
    return None if tensor is None else output


def dot_precision(dtype: torch.dtype) -> str:
    """`tl.dot`'s input_precision, which follows torch's TF32 setting.

    With TF32 off, three TF32 products of the operands' high and low parts give float32 accuracy and still
    use the tensor cores. torch's own float32 attention does the same.
    """
    exact = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if exact else "tf32"


# triton.cdiv and triton.next_power_of_2 are constexpr functions, which cost microseconds on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def padded_for_dot(size: int) -> int:
    return power_of_two(max(size, 16))  # 16 is the smallest side that tl.dot takes
