"""What a benchmark case is made of."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

OURS, OURS_ON_KERNELS = "fusedml", "fusedml-triton"

# Inputs rotate through at least this much memory, which is over twice an H200's L2 cache.
_ROTATION_BYTES = 128 << 20


@dataclass(frozen=True)
class Problem:
    """One size of a case, on one device. Building from it always gives the same values, whatever the dtype."""

    sizes: dict[str, Any]
    device: torch.device
    dtype: torch.dtype

    def __getitem__(self, name: str) -> Any:
        return self.sizes[name]

    @property
    def dropout(self) -> float:
        return self.sizes.get("dropout", 0.0)

    def without_dropout(self) -> "Problem":
        return replace(self, sizes=self.sizes | {"dropout": 0.0})

    def random_inputs(self, **shapes: Sequence[int]) -> list[dict[str, Tensor]]:
        """Sets of normal values to rotate through. They are exact in bfloat16, so float32 can check them."""
        generator = torch.Generator(self.device).manual_seed(0)
        size = sum(map(math.prod, shapes.values())) * self.dtype.itemsize
        return [
            {
                name: torch.randn(shape, generator=generator, device=self.device).bfloat16().to(self.dtype)
                for name, shape in shapes.items()
            }
            for _ in range(min(math.ceil(_ROTATION_BYTES / size), 16))
        ]


@dataclass
class Trial:
    """A provider made ready for one problem."""

    run: Callable[[], Any]  # the timed work
    results: Callable[[Any], dict[str, Tensor]] = dict  # from what the first run returned, in a common form
    state: Callable[[], list[Tensor]] = list  # kept between runs and counted as its memory, such as weights and moments


@dataclass(frozen=True)
class Provider:
    build: Callable[[Problem], Trial]
    gpu_only: bool = False
    needs: str | None = None  # a package that may be missing
    capturable: bool = True  # by a CUDA graph, which a read on the host rules out

    @property
    def installed(self) -> bool:
        return self.needs is None or importlib.util.find_spec(self.needs) is not None


class UnsupportedError(Exception):
    """A peer declines a problem."""


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    providers: dict[str, Provider]
    reference: Callable[[Problem], Trial]  # plain PyTorch, to be built in float32
    gpu_sizes: list[dict[str, Any]]
    cpu_sizes: list[dict[str, Any]]
    toy_size: dict[str, Any]
    # The least FLOPs and bytes that the work needs, for its share of the hardware's limit.
    work: Callable[[Problem], tuple[float, float]]
    target: float  # our speed over the fastest peer's, on an H100 or H200
    single_operation: bool = True  # so its time in a CUDA graph is worth knowing too
    tokens: Callable[[Problem], int] = lambda problem: problem["tokens"]  # without padding
    tolerance: float | None = None  # in place of the dtype's, where equal work does not give equal results
    measures_memory: bool = True  # which is seen only if it comes from torch's allocator


def size_label(sizes: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in sizes.items())


def forward_backward(operation: Callable[..., Tensor], input_sets: list[dict[str, Tensor]]) -> Trial:
    """Times an operation and its gradients. Each set holds its arguments, and its output's gradient as `grad`."""
    calls = [
        ({name: value.detach().requires_grad_() for name, value in each.items() if name != "grad"}, each.get("grad"))
        for each in input_sets
    ]
    rotation = itertools.cycle(calls)

    def run() -> dict[str, Tensor]:
        inputs, grad = next(rotation)
        output = operation(**inputs)
        grads = torch.autograd.grad(output, list(inputs.values()), grad)
        return {"output": output.detach(), **dict(zip(inputs, grads, strict=True))}

    return Trial(run)


def compiled(function: Callable[..., Any], problem: Problem, with_graphs: bool = False) -> Callable[..., Any]:
    """torch.compile at its best for one fixed shape. Leave out its CUDA graphs where a wider one is captured."""
    mode = "max-autotune" if with_graphs else "max-autotune-no-cudagraphs"
    return torch.compile(function, mode=mode if problem.device.type == "cuda" else None, dynamic=False)
