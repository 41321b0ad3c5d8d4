"""The output layer with its loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import OURS, Case, Problem, Provider, Trial, UnsupportedError, compiled, forward_backward
from fusedml import functional
from fusedml.modules import CrossEntropyLoss


def _plain(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight, bias), target)


def _torch_chunked(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise UnsupportedError("this torch has no linear_cross_entropy")
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(hidden, weight, target, linear_bias=bias, options=options)


def _liger(hidden: Tensor, weight: Tensor, bias: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, target, bias)


def _trial(operation: Callable[..., Tensor], problem: Problem) -> Trial:
    rows, width, classes = problem["tokens"], problem["width"], problem["classes"]
    inputs = problem.random_inputs(hidden=(rows, width), weight=(classes, width), bias=(classes,))
    for each in inputs:
        each["weight"] /= 32  # logits of about unit size, and still exact in bfloat16
    target = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0)).to(problem.device)
    return forward_backward(lambda **given: operation(**given, target=target), inputs)


def _work(problem: Problem) -> tuple[float, float]:
    rows, width, classes = problem["tokens"], problem["width"], problem["classes"]
    return 6 * rows * width * classes, 3 * (rows + classes) * width * problem.dtype.itemsize


def _case(name: str, width: int) -> Case:
    sizes: dict[str, Any] = {"width": width, "classes": 30522}
    return Case(
        name,
        f"A linear layer of width {width} and its mean cross-entropy, forward and backward.",
        {
            OURS: Provider(lambda problem: _trial(functional.linear_cross_entropy, problem)),
            "eager": Provider(lambda problem: _trial(_plain, problem)),
            "compiled": Provider(lambda problem: _trial(compiled(_plain, problem), problem)),
            "torch-chunked": Provider(lambda problem: _trial(_torch_chunked, problem)),
            "liger": Provider(lambda problem: _trial(_liger, problem), True, "liger_kernel", capturable=False),
        },
        reference=lambda problem: _trial(_plain, problem),
        gpu_sizes=[{"tokens": 4915, **sizes}],
        cpu_sizes=[{"tokens": 615, **sizes}],
        toy_size={"tokens": 20, "width": 16, "classes": 50},
        work=_work,
        target=1.5,
    )


def _on_logits(operation: Callable[..., Tensor], problem: Problem) -> Trial:
    rows, classes = problem["tokens"], problem["classes"]
    target = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0)).to(problem.device)
    return forward_backward(lambda logits: operation(logits, target), problem.random_inputs(logits=(rows, classes)))


_GIVEN_LOGITS = Case(
    "cross_entropy",
    "The mean cross-entropy of given logits, forward and backward.",
    {
        OURS: Provider(lambda problem: _on_logits(CrossEntropyLoss(), problem)),
        "eager": Provider(lambda problem: _on_logits(F.cross_entropy, problem)),
        "compiled": Provider(lambda problem: _on_logits(compiled(F.cross_entropy, problem), problem)),
    },
    reference=lambda problem: _on_logits(F.cross_entropy, problem),
    gpu_sizes=[{"tokens": 256, "classes": 1000}, {"tokens": 4915, "classes": 30522}],
    cpu_sizes=[{"tokens": 256, "classes": 1000}, {"tokens": 615, "classes": 30522}],
    toy_size={"tokens": 20, "classes": 50},
    work=lambda problem: (0, 3 * problem["tokens"] * problem["classes"] * problem.dtype.itemsize),
    target=1.0,
)
CASES = [_case("linear_cross_entropy", 256), _case("linear_cross_entropy_768", 768), _GIVEN_LOGITS]
