"""Runs the benchmarks, each case in a process of its own so that a crash costs only that case."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import hardware, results
from benchmarks.cases import CASES


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--provider", action="append", default=[], help="only this provider; may be repeated")
    parser.add_argument("--size", action="append", default=[], help="only sizes with this part, such as length=128")
    parser.add_argument("--results", type=Path, help="the folder to merge into, in place of benchmarks/results")
    parser.add_argument("--toy", action="store_true", help="check that everything runs, once at a tiny size")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    if hardware.DEVICE.type != "cuda":
        print("No GPU found: timing the CPU path beside its peers, at smaller sizes and in float32.", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.results or (Path(scratch) if options.toy else results.FOLDER)).resolve()
        command = [sys.executable, "-m", "pytest", "benchmarks", "-q", "-rsf", "--tb=short", f"--results={folder}"]
        command += ["--benchmark-columns=median,iqr,rounds", "--benchmark-time-unit=ms", "--benchmark-sort=mean"]
        command += [f"--provider={name}" for name in options.provider] + [f"--size={part}" for part in options.size]
        environment = os.environ | {"FUSEDML_BENCH_TOY": "1" if options.toy else ""}
        names = options.cases or list(CASES)
        # Starting a process takes longer than a toy case, and only a GPU's crash would take the others with it.
        groups = [names] if options.toy and hardware.DEVICE.type != "cuda" else [[name] for name in names]
        root = results.FOLDER.parents[1]
        failed: list[str] = []
        for group in groups:
            if subprocess.call([*command, *(f"--case={name}" for name in group)], cwd=root, env=environment):
                failed += group
        if not any(folder.glob("*.json")):
            print("Nothing was measured: no provider and size matched.")
            return 1
    if not options.toy:
        print(f"Results are in {folder}. `python -m benchmarks.report` writes them up.")
    if failed:
        print(f"Failures among: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
