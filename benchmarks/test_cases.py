"""Checks, times and records one provider on one size of one case."""

import datetime
import gc
import importlib
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fusedml
from benchmarks import measure, results
from benchmarks.case import OURS, OURS_ON_KERNELS, Case, Problem, Provider, UnsupportedError, size_label
from benchmarks.check import Checker, first_results
from benchmarks.conftest import is_toy

_SECONDS_OF_TIMING = {"cuda": 0.5, "cpu": 3.0}
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200

# The providers of one size run one after another, and share its reference.
_checkers: dict[str, Checker] = {}


@pytest.fixture(autouse=True)
def _clean_slate() -> Iterator[None]:
    torch.manual_seed(0)
    yield
    torch.compiler.reset()  # or dynamo would reach its limit of recompilations and quietly run eagerly
    gc.collect()
    torch.cuda.empty_cache()


def test_case(
    benchmark: BenchmarkFixture, results_file: results.ResultsFile, case: Case, problem: Problem, provider_name: str
) -> None:
    row = {"case": case.name, "size": size_label(problem.sizes), "provider": provider_name}
    benchmark.group, benchmark.name = f"{case.name} {row['size']}", provider_name
    results_file.describe(case.name, case.description)
    provider = case.providers[OURS if provider_name == OURS_ON_KERNELS else provider_name]
    if not provider.installed:
        results_file.add(row | {"reason": "missing"})
        pytest.skip(f"missing: {provider.needs} is not installed")

    with ExitStack() as stack:
        if provider_name == OURS_ON_KERNELS:
            if _launches_kernels(provider, problem):
                pytest.skip("the default path already runs the kernels")
            stack.enter_context(fusedml.use_backend("triton"))
        try:
            for figures in _measure(benchmark, case, problem, provider):
                row |= figures
                results_file.add(row)
        except Exception as error:
            expected = isinstance(error, (UnsupportedError, torch.OutOfMemoryError))
            reason = "out of memory" if isinstance(error, torch.OutOfMemoryError) else _reason(error)
            if "median_ms" not in row:
                results_file.add(row | {"reason": reason})
            if expected:
                pytest.skip(reason)
            raise


def _reason(error: Exception) -> str:
    return "unsupported" if isinstance(error, UnsupportedError) else f"failed: {type(error).__name__}"


def _launches_kernels(provider: Provider, problem: Problem) -> bool:
    # Imported here because it needs Triton, which timing the CPU path does not.
    with importlib.import_module("tests.support.launches").recorded_launches() as launched:
        provider.build(problem).run()
    return bool(launched)


def _checker_for(case: Case, problem: Problem) -> Checker:
    key = f"{case.name} {size_label(problem.sizes)}"
    if key not in _checkers:
        _checkers.clear()
        _checkers[key] = Checker(case, problem)
    return _checkers[key]


def _measure(benchmark: BenchmarkFixture, case: Case, problem: Problem, provider: Provider) -> Iterator[dict[str, Any]]:
    """Yields figures in the order of their risk, so that a later failure does not lose the earlier ones."""
    device, checker = problem.device, _checker_for(case, problem)
    start = time.perf_counter()
    trial = provider.build(problem)
    checker.check_timed(first_results(trial))
    for _ in range(2 if device.type == "cuda" else 0):  # torch.compile records its graphs after the first call
        measure.finished(trial.run, device)()
    warm_up = time.perf_counter() - start
    peak = measure.peak_bytes(trial, device) if case.measures_memory else None
    checker.check_without_dropout(provider.build)

    run = measure.finished(trial.run, device)
    rounds = int(_SECONDS_OF_TIMING[device.type] / measure.seconds(run))
    rounds = 1 if is_toy() else min(max(rounds, _FEWEST_ROUNDS), _MOST_ROUNDS)
    benchmark.pedantic(run, rounds=rounds, warmup_rounds=rounds // 10)
    stats, (flops, size) = benchmark.stats.stats, case.work(problem)
    yield {
        "median_ms": _milliseconds(stats.median),
        "spread_ms": _milliseconds(stats.iqr),
        "peak_mib": peak and round(peak / 2**20, 2),
        "warm_up_s": round(warm_up, 2),
        "target": case.target,
        "tokens": case.tokens(problem),
        "flops": round(flops),
        "bytes": round(size),
        "commit": results.commit(),
        "torch": torch.__version__,
        "date": datetime.date.today().isoformat(),
    }
    if case.single_operation and provider.capturable and device.type == "cuda":
        yield {"replay_ms": _milliseconds(measure.replay_seconds(trial.run, device))}


def _milliseconds(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")
