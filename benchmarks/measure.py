"""Time and memory."""

import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import Trial
from fusedml.training.graph import record

Work = Callable[[], Any]


def finished(work: Work, device: torch.device) -> Work:
    """The work, and the wait for the device that a user would have."""

    def run() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()

    return run


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Work, device: torch.device, rounds: int) -> float:
    run = finished(work, device)
    run()
    return statistics.median(seconds(run) for _ in range(rounds))


def replay_seconds(work: Work, device: torch.device, calls: int = 16, rounds: int = 9) -> float:
    """One call's time within a CUDA graph, which leaves out the host. On a CPU there is nothing to leave out."""
    if device.type != "cuda":
        return seconds(work)

    def repeated() -> None:
        for _ in range(calls):
            work()

    graph = record(repeated)
    return median_seconds(graph.replay, device, rounds) / calls


def peak_bytes(trial: Trial, device: torch.device) -> int:
    """The trial's state, and the most that one run allocates on top. Inputs are left out."""
    state = {tensor.data_ptr(): tensor.nbytes for tensor in trial.state()}
    return sum(state.values()) + (_gpu_peak if device.type == "cuda" else _cpu_peak)(trial.run)


def _gpu_peak(work: Work) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    # A graph's replay allocates nothing: its working memory is the pool that it holds.
    pooled = sum(
        segment["total_size"] for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)
    )
    return torch.cuda.max_memory_allocated() - before + pooled


def _cpu_peak(work: Work) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))
