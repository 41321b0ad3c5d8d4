"""Prints each kernel's registers, spills, shared memory and matrix instructions at real sizes, with no GPU.

Usage: python -m tests.support.kernel_report [OPERATION ...] [--arch sm_90] [--dtype bfloat16]
"""

import argparse

import torch
from rich.console import Console
from rich.table import Table

from tests.support.compilation import GPUS, SHARED_LIMIT, compile_workload, compiler_processes
from tests.support.workloads import WORKLOADS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", metavar="OPERATION", help=", ".join(WORKLOADS))
    parser.add_argument("--arch", choices=GPUS, action="append")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    options = parser.parse_args()
    if unknown := set(options.operations) - set(WORKLOADS):
        parser.error(f"no such operation: {', '.join(unknown)}")

    with compiler_processes() as pool:
        jobs = [
            (size, pool.submit(compile_workload, name, arch, dtype=getattr(torch, options.dtype), **size))
            for arch in options.arch or GPUS
            for name in options.operations or WORKLOADS
            for size in WORKLOADS[name].real_sizes
        ]
        table = Table("arch", "kernel", "size", box=None, title=f"{options.dtype}; by default, BERT-Mini's sizes")
        for heading in ("warps", "registers", "spilled B", "shared KiB", "128-bit loads", "instructions", "matrix"):
            table.add_column(heading, justify="right")
        for size, job in jobs:
            for row in job.result():
                table.add_row(
                    row.arch,
                    row.kernel,
                    " ".join(f"{name}={value}" for name, value in size.items()),
                    *map(str, (row.warps, row.registers, row.spilled_bytes)),
                    f"{row.shared_bytes / 1024:.0f}/{SHARED_LIMIT[row.arch] // 1024}",
                    *map(str, (row.wide_loads, row.instructions)),
                    " ".join(row.matrix_instructions),
                    style="red" if row.spilled_bytes else None,
                )
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
