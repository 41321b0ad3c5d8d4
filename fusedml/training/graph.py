"""Replaying a training step as one CUDA graph. Launched kernel by kernel, a small model waits on the host."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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


def capture(step: Callable[[Tensor], None], example: Tensor, state: Sequence[Tensor]) -> Callable[[Tensor], None]:
    """Returns a function that does what `step` does. `state` is every tensor that `step` changes."""
    static_input = example.clone()
    with leaving_unchanged(state):
        graph = record(lambda: step(static_input))

    def replay(batch: Tensor) -> None:
        static_input.copy_(batch, non_blocking=True)
        graph.replay()

    return replay
