"""Turns the chosen cases into one pytest item for each size and provider."""

import os
from pathlib import Path

import pytest
import torch

from benchmarks import results

if not torch.cuda.is_available() and os.environ.get("FUSEDML_BENCH_TOY"):
    import tests.support.interpreter  # noqa: F401

from benchmarks import hardware
from benchmarks.case import OURS, OURS_ON_KERNELS, Problem, size_label
from benchmarks.cases import CASES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--case", action="append", choices=list(CASES), help="run only this case")
    parser.addoption("--provider", action="append", help="run only this provider")
    parser.addoption("--size", action="append", default=[], help="run only sizes with this part, such as length=128")
    parser.addoption("--results", type=Path, default=results.FOLDER, help="the folder of results files")


def is_toy() -> bool:
    return bool(os.environ.get("FUSEDML_BENCH_TOY"))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    option, on_gpu, items = metafunc.config.getoption, hardware.DEVICE.type == "cuda", []
    for case in map(CASES.__getitem__, option("case") or CASES):
        providers = [name for name, provider in case.providers.items() if on_gpu or not provider.gpu_only]
        if on_gpu or is_toy():  # the interpreter's time would mean nothing, but a toy run can check its results
            providers.insert(providers.index(OURS) + 1, OURS_ON_KERNELS)
        for sizes in [case.toy_size] if is_toy() else case.gpu_sizes if on_gpu else case.cpu_sizes:
            problem, label = Problem(sizes, hardware.DEVICE, hardware.DTYPE), size_label(sizes)
            if set(option("size")) <= set(label.split()):
                items += [
                    pytest.param(case, problem, name, id=f"{case.name} {label} {name}")
                    for name in providers
                    if name in (option("provider") or providers)
                ]
    metafunc.parametrize(("case", "problem", "provider_name"), items)


@pytest.fixture(scope="session")
def results_file(request: pytest.FixtureRequest) -> results.ResultsFile:
    on_gpu = hardware.DEVICE.type == "cuda"
    file = results.ResultsFile(request.config.getoption("results"), hardware.name(), on_gpu, hardware.versions())
    if "ceilings" not in file.load():
        file.update(ceilings=hardware.measure_ceilings()._asdict())
    return file
