"""One training step as a table of kernels, each with its time, its share, and its floor from bytes and FLOPs.

With no GPU it counts the GPU step's launches and bytes without running it, and gives floors for an H100.
"""

import argparse
import statistics
from collections import defaultdict
from contextlib import nullcontext

import torch
from rich.console import Console
from rich.table import Table

import fusedml
from benchmarks import hardware
from benchmarks.case import Problem, size_label
from benchmarks.cases.bert_step import host_batches, our_trainer
from benchmarks.costs import Launch, recorded_costs, timed
from benchmarks.measure import median_seconds
from fusedml.models.config import PRESETS

_H100 = hardware.Ceilings(flops_per_second=798e12, bytes_per_second=3.0e12)


def profile_step(problem: Problem) -> tuple[list[Launch], float | None]:
    """Each launch of one step run eagerly, and the whole step's time as the trainer runs it."""
    device = problem.device
    trainer, _, step = our_trainer(problem)
    batch = host_batches(problem)[0]
    whole = None if device.type == "meta" else median_seconds(lambda: step(batch), device, rounds=5)
    on_device = batch.to(device)
    with recorded_costs(device, problem["length"]) as launches:
        trainer.run_eagerly(on_device)
    return launches, whole


def tabulate(launches: list[Launch], ceilings: hardware.Ceilings, device: torch.device) -> Table:
    overheads = [timed(lambda: None, device)[1] for _ in range(9)]
    if device.type == "cuda":
        torch.cuda.synchronize()
    overhead = statistics.median(seconds() for seconds in overheads)

    # For each kernel: launches, seconds, the floor's seconds, bytes and FLOPs.
    totals: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(5, dtype=torch.float64))
    for launch in launches:
        floor = ceilings.floor_seconds(launch.flops, launch.bytes)
        seconds = floor if device.type == "meta" else max(launch.seconds() - overhead, 0)
        for name in (launch.name, "total"):
            totals[name] += torch.tensor([1, seconds, floor, launch.bytes, launch.flops], dtype=torch.float64)

    table = Table("kernel", box=None)
    for heading in ("launches", "time µs", "share", "floor µs", "time/floor", "MB", "GFLOP"):
        table.add_column(heading, justify="right")
    for name, row in sorted(totals.items(), key=lambda item: -item[1][1].item()):
        count, seconds, floor, size, flops = row.tolist()
        time, gap = ("-", "-") if device.type == "meta" else (f"{seconds * 1e6:,.0f}", f"{seconds / floor:,.1f}")
        share = f"{seconds / totals['total'][1]:.1%}"
        table.add_row(
            name, f"{count:.0f}", time, share, f"{floor * 1e6:,.0f}", gap, f"{size / 1e6:,.1f}", f"{flops / 1e9:,.1f}"
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profile", description=__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="mini")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--tokens", type=int, help="by default 32,768, or 4,096 with --cpu")
    parser.add_argument("--cpu", action="store_true", help="time the CPU path instead")
    options = parser.parse_args()
    tokens = options.tokens or (4096 if options.cpu else 32768)
    if not 0 < options.length <= min(tokens, 512) or tokens % options.length:
        parser.error("--length must be from 1 to 512, and divide --tokens")
    if options.cpu and hardware.DEVICE.type == "cuda":
        parser.error('--cpu needs the GPU hidden, with CUDA_VISIBLE_DEVICES=""')

    counting = hardware.DEVICE.type != "cuda" and not options.cpu
    sizes = {"preset": options.preset, "vocab": 30522, "tokens": tokens, "length": options.length, "dropout": 0.1}
    device, dtype = (torch.device("meta"), torch.bfloat16) if counting else (hardware.DEVICE, hardware.DTYPE)
    ceilings = _H100 if counting else hardware.measure_ceilings()
    with fusedml.use_backend("triton") if counting else nullcontext():
        launches, whole = profile_step(Problem(sizes, device, dtype))

    console = Console(width=120, highlight=False)
    where = "No GPU found: counts only, with shares of the floor on an H100" if counting else hardware.name()
    console.print(
        f"{where} ({ceilings.flops_per_second / 1e12:.3g} TFLOP/s, {ceilings.bytes_per_second / 1e12:.2g} TB/s)"
    )
    console.print(size_label(sizes))
    console.print(tabulate(launches, ceilings, device))
    if whole is not None:
        console.print(f"The whole step, as the trainer runs it: {whole * 1e3:,.2f} ms")


if __name__ == "__main__":
    main()
