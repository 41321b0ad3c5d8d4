"""The frame around the cases. `.ci/run` runs the cases themselves, at a toy size."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import gpu_check, measure, report, results
from benchmarks.candidates import SEARCHES
from benchmarks.case import OURS, Problem, Trial
from benchmarks.cases import CASES
from benchmarks.check import Checker, WrongResultError, first_results
from tests.support.processes import ROOT, run_python

CPU = torch.device("cpu")


def row(provider, median_ms, size="width=1", **more):
    figures = {"peak_mib": 2.0, "warm_up_s": 1, "flops": 0, "bytes": 1e6, "commit": "abc", "target": 1.1}
    return {"case": "norm", "size": size, "provider": provider, "median_ms": median_ms, **figures, **more}


def absent(provider, reason):
    return {"case": "norm", "size": "width=1", "provider": provider, "reason": reason}


@pytest.fixture
def results_file(tmp_path):
    file = results.ResultsFile(tmp_path / "results", "Some GPU 80GB", True, {"torch": "2"})
    file.update(ceilings={"flops_per_second": 1e12, "bytes_per_second": 1e9})
    file.describe("norm", "A norm.")
    return file


def test_the_check_catches_wrong_work_and_a_wrong_dropout_rate():
    case = CASES["add_layer_norm"]
    problem = Problem(case.toy_size, CPU, torch.float32)
    checker, build = Checker(case, problem), case.providers[OURS].build
    checker.check_without_dropout(build)
    checker.check_timed(first_results(build(problem)))

    for rate in (0.0, 0.05, 0.2):
        with pytest.raises(WrongResultError, match="dropout moves"):
            checker.check_timed(first_results(build(replace(problem, sizes=problem.sizes | {"dropout": rate}))))
    for factor in (1.01, torch.nan):

        def spoil(values, factor=factor):
            return values | {"bias": values["bias"] * factor}

        with pytest.raises(WrongResultError, match="differ from the reference"):
            checker.check_without_dropout(lambda problem, spoil=spoil: Trial(build(problem).run, spoil))


def test_peak_memory_is_the_state_and_the_most_held_at_once():
    def run():
        for _ in range(3):
            torch.empty(1000), torch.empty(500)

    state = torch.empty(100)
    assert measure.peak_bytes(Trial(run, state=lambda: [state, state]), CPU) == 4 * 1600


def test_short_runs_add_up(results_file):
    for each in (row(OURS, 9), row("a", 2), row("b", 3), absent("c", "missing")):
        results_file.add(each)
    for each in (row(OURS, 1), absent("a", "missing"), absent("b", "failed"), row("c", 4)):
        results_file.add(each)
    saved = json.loads(results_file.path.read_text())
    assert (results_file.path.name, saved["gpu"]) == ("some-gpu-80gb.json", "Some GPU 80GB")
    assert [(each["provider"], each["median_ms"]) for each in saved["rows"]] == [(OURS, 1), ("a", 2), ("c", 4)]
    assert saved["absent"] == [absent("b", "failed")]


def test_the_report_shows_losses_and_missing_peers(results_file, tmp_path):
    rows = [row(OURS, 4, replay_ms=2), row("a", 1), row("b", 8), row(OURS, 2, "width=2"), row("b", 2, "width=2")]
    for each in (*rows, absent("liger", "missing")):
        results_file.add(each)
    (tmp_path / "README.md").write_text("before\n<!-- headline -->\nstale\n<!-- /headline -->\nafter\n")
    report.write_report(results_file.path.parent, tmp_path)

    readme, page = (tmp_path / "README.md").read_text(), (tmp_path / "docs/benchmarks.md").read_text()
    assert "| `norm` | a, b | **0.50x, slower** | **0.25x, slower** | 1.00x | 1.1x, **missed** |" in readme
    assert (readme[:6], readme[-6:], "stale" in readme, "not been measured" in readme) == ("before", "after\n", 0, 0)
    assert "| width=1 | fusedml | 4 | 2 |  | 2.0 | 50% | 1.0 |" in page
    assert "| width=1 | liger | missing |" in page
    assert len(list(tmp_path.glob("docs/plots/*.png"))) == 3


def test_the_committed_report_is_that_of_the_committed_results(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    report.write_report(results.FOLDER, tmp_path)
    for name in ("README.md", "docs/benchmarks.md"):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text(), "run `make report`"


def test_every_tunable_kernel_has_a_search():
    import fusedml.kernels.fusions  # noqa: F401
    from fusedml.kernels.settings import Tunable

    modules = [module for name, module in sys.modules.items() if name.startswith("fusedml.kernels.")]
    rules = {each.rule.__name__ for module in modules for each in vars(module).values() if isinstance(each, Tunable)}
    assert rules == {f"{name}_settings" for name in SEARCHES}


def test_a_tuned_table_overrules_the_rule_for_its_gpu_and_problem(tmp_path, monkeypatch):
    from benchmarks import tune
    from fusedml.kernels import settings
    from fusedml.kernels.bias_activation import bias_activation_forward_settings as tunable

    gpu, tuned = settings.Gpu("Tuned GPU", 90, 100), {"BLOCK_ROWS": 2, "BLOCK_COLS": 512, "num_warps": 8}
    monkeypatch.setattr(settings, "TABLES", tmp_path)
    for width, choice in ((512, tuned), (1024, tuned), (1024, None)):
        tune.save(tmp_path / "tuned-gpu.json", tunable.entry({"width": width, "itemsize": 2}), choice)
    assert tunable(gpu, width=512, itemsize=2) == tuned
    assert tunable(gpu, width=1024, itemsize=2) == tunable.rule(gpu, 1024, 2)
    assert tunable(gpu._replace(name="Another"), width=512, itemsize=2) == tunable.rule(gpu, 512, 2)


def test_the_profile_counts_a_step_without_a_gpu():
    output = run_python("-m", "benchmarks.profile", CUDA_VISIBLE_DEVICES="")
    [forward] = [line.split() for line in output.splitlines() if "attention_forward" in line]
    # Two products over 128 keys and 256 features, for every token in three layers and for the targets in the last.
    assert (forward[1], forward[-1]) == ("4", f"{2 * 2 * (3 * 32768 + 4915) * 128 * 256 / 1e9:.1f}")
    [total] = [line.replace(",", "").split() for line in output.splitlines() if " total " in line]
    assert int(total[1]) < 120
    assert float(total[-2]) < 4500


def test_a_crashed_kernel_does_not_hide_the_other_results(tmp_path):
    (tmp_path / "conftest.py").write_text("from tests.conftest import pytest_runtest_teardown")
    (tmp_path / "test_crash.py").write_text("""
import torch

def faulted():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_crashes():
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, faulted
    faulted()

def test_needs_a_working_gpu():
    assert torch.cuda.synchronize is not faulted
""")
    command = [sys.executable, "-m", "pytest", "-n1", "--dist=load", "-rp", f"--rootdir={tmp_path}", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "illegal memory access" in output
    assert "1 passed" in output


def test_gpu_check_reports_each_sanitizer_tool(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\n[ "$1" = --tool=memcheck ]\n')
    sanitizer.chmod(0o755)
    monkeypatch.setattr(gpu_check, "_PYTEST", ["true"])
    assert gpu_check.check(2, str(sanitizer), []) == {"tests": "passed", "memcheck": "passed", "racecheck": "FAILED"}
