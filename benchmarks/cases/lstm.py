"""LSTMs beside torch's, which is cuDNN on a GPU."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from benchmarks.case import OURS, Case, Problem, Provider, Trial
from benchmarks.lengths import sample_lengths
from fusedml import modules


def _lengths(problem: Problem) -> list[int]:
    if "text" not in problem.sizes:
        return [problem["length"]] * problem["batch"]
    return [min(length, problem["length"]) for length in sample_lengths(problem["text"], problem["batch"])]


def _trial(kind: type[nn.LSTM], problem: Problem, half: torch.dtype | None = None) -> Trial:
    hidden, directions, lengths = problem["hidden"], problem["directions"], torch.tensor(_lengths(problem))
    dtype = half if half is not None and problem.dtype != torch.float32 else problem.dtype
    torch.manual_seed(0)
    lstm = kind(hidden, hidden, problem["layers"], bidirectional=directions == 2).bfloat16().to(problem.device, dtype)
    rows = (int(lengths.sum()),) if "text" in problem.sizes else (problem["length"], problem["batch"])
    batch_sizes = (torch.arange(int(lengths.max()))[:, None] < lengths).sum(1)
    sets = problem.random_inputs(x=(*rows, hidden), grad=(*rows, directions * hidden))
    inputs = itertools.cycle([(each["x"].to(dtype).requires_grad_(), each["grad"].to(dtype)) for each in sets])

    def run() -> dict[str, Tensor]:
        x, grad = next(inputs)
        output: Any = lstm(PackedSequence(x, batch_sizes))[0].data if x.ndim == 2 else lstm(x)[0]
        names, leaves = zip(("x", x), *lstm.named_parameters(), strict=True)
        return {"output": output.detach(), **dict(zip(names, torch.autograd.grad(output, leaves, grad), strict=True))}

    return Trial(run, state=lambda: list(lstm.parameters()))


def _work(problem: Problem) -> tuple[float, float]:
    directions, layers = problem["directions"], problem["layers"]
    widths = 2 + (layers - 1) * (1 + directions)  # of every layer's input and state, in units of `hidden`
    return 6 * sum(_lengths(problem)) * directions * 4 * widths * problem["hidden"] ** 2, 0


def _case(name: str, description: str, gpu_sizes: list[dict], cpu_sizes: list[dict], toy: dict, target: float) -> Case:
    providers = {
        OURS: Provider(functools.partial(_trial, modules.LSTM), capturable=False),
        "eager": Provider(functools.partial(_trial, nn.LSTM), capturable=False),
        # cuDNN's best dtype: its persistent kernels take no other.
        "eager-float16": Provider(functools.partial(_trial, nn.LSTM, half=torch.float16), True, capturable=False),
    }
    reference, tokens = functools.partial(_trial, nn.LSTM), lambda problem: sum(_lengths(problem))
    return Case(name, description, providers, reference, gpu_sizes, cpu_sizes, toy, _work, target, False, tokens)


_PACKED = {"layers": 2, "directions": 2, "batch": 64, "length": 256}
_DENSE = {"layers": 1, "directions": 1, "length": 128}

CASES = [
    _case(
        "lstm_packed",
        "A stacked bidirectional LSTM on packed text, forward and backward.",
        [_PACKED | {"hidden": hidden, "text": text} for hidden in (256, 512) for text in ("banking77", "wiki_en")],
        [_PACKED | {"hidden": 256, "text": "banking77"}],
        _PACKED | {"hidden": 8, "batch": 3, "length": 9, "text": "banking77"},
        2.0,
    ),
    _case(
        "lstm_dense",
        "One LSTM layer on sequences of one length, forward and backward.",
        [_DENSE | {"hidden": hidden, "batch": batch} for hidden in (64, 256, 512, 1024) for batch in (1, 16, 64, 256)],
        [_DENSE | {"hidden": 256, "batch": 16}],
        _DENSE | {"hidden": 8, "batch": 3, "length": 5},
        0.97,
    ),
]
