"""Replaying a training step as one CUDA graph. Launched kernel by kernel, a small model waits on the host."""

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


def capture(step: Callable[[Tensor], None], example: Tensor, state: Sequence[Tensor]) -> Callable[[Tensor], None]:
    """Returns a function that does what `step` does. `state` is every tensor that `step` changes."""
    static_input, graph, stream = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with leaving_unchanged(state):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_RUNS):
                step(static_input)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            step(static_input)

    def replay(batch: Tensor) -> None:
        static_input.copy_(batch, non_blocking=True)
        graph.replay()

    return replay
