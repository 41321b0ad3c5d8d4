"""A provider is timed only after its results have matched plain PyTorch in float32."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.case import Case, Problem, Trial

# On the norm of the error over the norm of the result. This is to catch wrong work; the tests hold accuracy.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
# With dropout, results stray from those without by an amount that shows its rate.
_NOISE_RANGE = 0.8, 1.25

Results = dict[str, Tensor]


class WrongResultError(AssertionError):
    pass


def first_results(trial: Trial) -> Results:
    return {name: tensor.detach().float().clone() for name, tensor in trial.results(trial.run()).items()}


def relative_error(results: Results, expected: Results) -> float:
    """The worst over the tensors. NaN if any is."""
    errors = [(results[name] - value).norm() / value.norm().clamp(min=1e-30) for name, value in expected.items()]
    return torch.stack(errors).max().item()


class Checker:
    def __init__(self, case: Case, problem: Problem) -> None:
        self.problem, self.tolerance = problem, case.tolerance or TOLERANCE[problem.dtype]
        exact = replace(problem, dtype=torch.float32)
        self.expected = first_results(case.reference(exact.without_dropout()))
        self.noise = self._distance(first_results(case.reference(exact))) if problem.dropout else 0.0

    def check_without_dropout(self, build: Callable[[Problem], Trial]) -> None:
        """Uncompiled, since a second compilation would take minutes. `check_timed` covers the compiled code."""
        if self.problem.dropout:
            with torch.compiler.set_stance("force_eager"):
                self._check_equal(first_results(build(self.problem.without_dropout())))

    def check_timed(self, results: Results) -> None:
        if not self.problem.dropout:
            self._check_equal(results)
        elif not _NOISE_RANGE[0] <= (ratio := self._distance(results) / self.noise) <= _NOISE_RANGE[1]:
            raise WrongResultError(f"dropout moves its results {ratio:.2f} times as far as the reference's")

    def _check_equal(self, results: Results) -> None:
        if not (error := relative_error(results, self.expected)) <= self.tolerance:
            raise WrongResultError(f"its results differ from the reference's by {error:.1e} of their norm")

    def _distance(self, results: Results) -> float:
        # Over the largest tensor, where chance plays the least part.
        name = max(self.expected, key=lambda name: self.expected[name].numel())
        return (results[name] - self.expected[name]).norm().item()
