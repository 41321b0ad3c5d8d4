"""Rewrites this GPU's table of launch settings.

Candidates compile in parallel. Those that spill, do not fit or give other values than the safe rule's are
dropped, and the rest are timed in CUDA graphs. The table is saved after each problem.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

if __name__ == "__main__" and "--toy" in sys.argv and not torch.cuda.is_available():
    import tests.support.interpreter  # noqa: F401

import triton

import fusedml
from benchmarks.candidates import SEARCHES
from benchmarks.check import relative_error
from benchmarks.hardware import DEVICE
from benchmarks.measure import replay_seconds
from fusedml.kernels.settings import TABLES, Gpu, Settings, Tunable, gpu_of
from fusedml.models.folder import replacing
from tests.support.compilation import GPUS, SHARED_LIMIT, compiler_processes, compiling_for
from tests.support.workloads import WORKLOADS

# Another tile changes the order of sums, and so moves some results by one rounding.
_TOLERANCE = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5}
# A smaller gain over the safe rule is noise.
_LEAST_GAIN = 1.02


class Job(NamedTuple):
    name: str
    size: dict[str, Any]
    dtype: torch.dtype

    def build(self) -> Any:
        return WORKLOADS[SEARCHES[self.name].workload].build(self.dtype, **self.size)


@contextmanager
def forcing(name: str, candidate: Settings | None) -> Iterator[list[str]]:
    """Gives one kernel the candidate, and the others their rules. Yields the table entries that it asks for."""
    entries = []

    def choose(tunable: Tunable, gpu: Gpu, **problem: int) -> Settings:
        if tunable.rule.__name__ == f"{name}_settings":
            entries.append(tunable.entry(problem))
            if candidate is not None:
                return candidate
        return tunable.rule(gpu, **problem)

    with mock.patch.object(Tunable, "__call__", choose):
        yield entries


def compiles_well(job: Job, candidate: Settings | None, gpu: Gpu, shared_limit: int) -> bool:
    """Runs in a worker, and leaves the kernel in Triton's cache on disk for the process that times it."""
    try:
        with compiling_for(gpu) as compiled, forcing(job.name, candidate):
            job.build()()
    except RuntimeError:  # the compiler gave up on this tile
        return False
    ours = [kernel for kernel in compiled.values() if kernel.kernel == SEARCHES[job.name].kernel]
    assert ours, f"{job.name} compiled no kernel called {SEARCHES[job.name].kernel}"
    return all(not kernel.spilled_bytes and kernel.shared_bytes <= shared_limit for kernel in ours)


def fastest(job: Job, candidates: list[Settings]) -> tuple[str, Settings | None, str]:
    """Returns the table's entry, the candidate that beat the rule if any did, and a line about it."""

    def attempt(candidate: Settings | None) -> tuple[str, dict[str, torch.Tensor], float]:
        torch.manual_seed(0)
        with fusedml.use_backend("triton"), forcing(job.name, candidate) as entries:
            with DEVICE:
                run = job.build()
            values = {str(index): tensor.float().clone() for index, tensor in enumerate(run())}
            return entries[0], values, replay_seconds(run, DEVICE, calls=4, rounds=7)

    entry, expected, rule_time = attempt(None)
    best, best_time, wrong = None, rule_time / _LEAST_GAIN, 0
    for candidate in candidates:
        _, values, time = attempt(candidate)
        if not relative_error(values, expected) <= _TOLERANCE[job.dtype]:
            wrong += 1
        elif time < best_time:
            best, best_time = candidate, time
    verdict = "the rule stands" if best is None else f"{best} takes {best_time * 1e6:.0f} µs"
    return entry, best, f"{len(candidates)} compiled well, {wrong} wrong; rule {rule_time * 1e6:.0f} µs; {verdict}"


def save(path: Path, entry: str, settings: Settings | None) -> None:
    table = (json.loads(path.read_text()) if path.exists() else {}) | {entry: settings}
    lines = [f' "{key}": {json.dumps(value)}' for key, value in sorted(table.items()) if value is not None]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def tune(jobs: list[Job], gpu: Gpu, shared_limit: int, path: Path, most_candidates: int | None = None) -> None:
    candidates = [list(SEARCHES[job.name].candidates(job.size))[:most_candidates] for job in jobs]
    print(f"Compiling {sum(map(len, candidates))} candidates for {len(jobs)} problems on {gpu.name}", flush=True)
    with compiler_processes() as pool:
        verdicts = [
            [pool.submit(compiles_well, job, candidate, gpu, shared_limit) for candidate in [None, *its]][1:]
            for job, its in zip(jobs, candidates, strict=True)
        ]
        # Timing goes on meanwhile: a graph's replay does not depend on how busy the host is.
        for job, its, its_verdicts in zip(jobs, candidates, verdicts, strict=True):
            good = [candidate for candidate, verdict in zip(its, its_verdicts, strict=True) if verdict.result()]
            entry, best, account = fastest(job, good)
            save(path, entry, best)
            print(f"{entry}: {account}", flush=True)
    print(f"Wrote {path}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"the start of any of: {', '.join(SEARCHES)}")
    parser.add_argument("--float32", action="store_true", help="tune float32; by default, both 16-bit types")
    parser.add_argument("--tables", type=Path, help="the folder to write, in place of the package's")
    parser.add_argument("--toy", action="store_true", help="check that tuning runs, at a tiny size and with no GPU")
    options = parser.parse_args()
    names = [name for name in SEARCHES if name.startswith(tuple(options.kernels or [""]))]
    if not names:
        parser.error(f"no such kernel; choose from {', '.join(SEARCHES)}")
    if DEVICE.type == "cuda":
        properties = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        gpu, shared_limit = gpu_of(DEVICE), properties["max_shared_mem"]
    elif options.toy:
        gpu, shared_limit = GPUS["sm_90"], SHARED_LIMIT["sm_90"]
    else:
        sys.exit("No GPU found, and tuning has to time kernels on one.")

    dtype = torch.float32 if options.float32 else torch.bfloat16
    sizes = {name: [SEARCHES[name].toy_size] if options.toy else SEARCHES[name].sizes for name in names}
    jobs = [Job(name, size, dtype) for name in names for size in sizes[name]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.tables or (Path(scratch) if options.toy else TABLES)
        tune(jobs, gpu, shared_limit, folder / f"{gpu.slug}.json", 2 if options.toy else None)


if __name__ == "__main__":
    main()
