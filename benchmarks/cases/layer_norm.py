"""Dropout + residual + layer norm."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import OURS, Case, Problem, Provider, Trial, compiled, forward_backward
from fusedml import functional


def _plain(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, dropout_p: float) -> Tensor:
    return F.layer_norm(F.dropout(x, dropout_p) + residual, weight.shape, weight, bias)


def _trial(operation: Callable[..., Tensor], problem: Problem) -> Trial:
    matrix, vector = (problem["tokens"], problem["width"]), (problem["width"],)
    inputs = problem.random_inputs(x=matrix, residual=matrix, weight=vector, bias=vector, grad=matrix)
    dropout_p = problem.dropout
    return forward_backward(lambda **given: operation(**given, dropout_p=dropout_p), inputs)


def _work(problem: Problem) -> tuple[float, float]:
    # Forward reads two matrices and writes one. Backward reads three and writes two.
    return 0, 8 * problem["tokens"] * problem["width"] * problem.dtype.itemsize


CASES = [
    Case(
        "add_layer_norm",
        "Dropout, residual and layer norm, forward and backward.",
        {
            OURS: Provider(lambda problem: _trial(functional.add_layer_norm, problem)),
            "eager": Provider(lambda problem: _trial(_plain, problem)),
            "compiled": Provider(lambda problem: _trial(compiled(_plain, problem), problem)),
        },
        reference=lambda problem: _trial(_plain, problem),
        gpu_sizes=[{"tokens": 32768, "width": width, "dropout": 0.1} for width in (256, 768, 1024, 2048, 4096)],
        cpu_sizes=[{"tokens": 4096, "width": width, "dropout": 0.1} for width in (256, 768, 4096)],
        toy_size={"tokens": 64, "width": 64, "dropout": 0.1},
        work=_work,
        target=1.1,
    )
]
