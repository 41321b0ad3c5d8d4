"""Replaying a training step as one CUDA graph. Launched kernel by kernel, a small model waits on the host."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

# Enough for every kernel to be compiled and loaded, and for cuBLAS to make its workspace.
_WARM_UP_RUNS = 2


@contextmanager
def leaving_unchanged(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Puts back the tensors' values, in place, and the state of the random generators."""
    saved = [tensor.detach().clone() for tensor in tensors]
    with torch.random.fork_rng(devices={tensor.device for tensor in tensors if tensor.is_cuda}):
        try:
            yield
        finally:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.detach().copy_(value)


def record(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Runs the work a few times, then captures it."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUNS):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    # Collecting an old graph in the middle of a capture would spoil it.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream):
            work()
    finally:
        if collecting:
            gc.enable()
    return graph


class Captured:
    """Does what `work` does, given inputs on the host. They have one dtype, and the same shapes at every call.

    `state` returns every tensor that the work changes. The graph is recorded at the first call.
    """

    def __init__(self, work: Callable[..., None], state: Callable[[], Sequence[Tensor]]) -> None:
        self._work, self._state = work, state
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> None:
        # One vector, for one copy. Each input starts at a multiple of 16 bytes, which kernels load faster.
        sizes = [-(-len(each) // 4) * 4 for each in inputs]
        joined = torch.empty(sum(sizes), dtype=inputs[0].dtype if inputs else None, device="cpu", pin_memory=True)
        starts = list(accumulate(sizes, initial=0))
        for start, each in zip(starts, inputs, strict=False):
            joined[start : start + len(each)] = each
        if self._graph is None:
            state = self._state()
            self._joined = joined.to(state[0].device)
            views = [self._joined[start : start + len(each)] for start, each in zip(starts, inputs, strict=False)]
            with leaving_unchanged(state):
                self._graph = record(lambda: self._work(*views))
        self._joined.copy_(joined, non_blocking=True)
        self._graph.replay()
