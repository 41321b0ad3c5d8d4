"""Batch norm with a residual and ReLU, and a whole ResNet-50 step."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedml
from benchmarks.case import OURS, Case, Problem, Provider, Trial, compiled, forward_backward
from fusedml import functional, models

_DEPTHS = {"resnet50": [3, 4, 6, 3], "toy": [1, 1, 1, 1]}
_FORMATS = {"channels-last": torch.channels_last, "nchw": torch.contiguous_format}
# ResNet-50's norms at either end and in the middle: channels, the image's side, and whether a residual is added.
_SHAPES = (64, 112, False), (256, 56, True), (128, 28, False), (1024, 14, True), (2048, 7, True)


def _plain(x: Tensor, statistics: Any, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    y = F.batch_norm(x, statistics[0], statistics[1], weight, bias, True)
    return (y if residual is None else y.add_(residual)).relu_()


def _fused(x: Tensor, statistics: Any, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
    return functional.batch_norm_act(x, statistics[0], statistics[1], weight, bias, True, residual=residual)


def _shape(problem: Problem) -> tuple[int, ...]:
    return problem["batch"], problem["channels"], problem["side"], problem["side"]


def _dtype(problem: Problem) -> torch.dtype:
    """torch keeps bfloat16 off cuDNN's batch norm, so float16 is timed too."""
    return torch.float16 if problem.sizes.get("float16") and problem.dtype == torch.bfloat16 else problem.dtype


def _norm(operation: Callable[..., Tensor], problem: Problem) -> Trial:
    images = dict.fromkeys(("x", "grad", "residual")[: 2 + problem["residual"]], _shape(problem))
    vector, layout = (problem["channels"],), _FORMATS[problem["layout"]]
    inputs = [
        {
            name: value.to(_dtype(problem), memory_format=layout) if name in images else value.float()
            for name, value in each.items()
        }
        for each in problem.random_inputs(**images, weight=vector, bias=vector)
    ]
    statistics = torch.zeros(vector, device=problem.device), torch.ones(vector, device=problem.device)
    return forward_backward(functools.partial(operation, statistics=statistics), inputs)


def _norm_work(problem: Problem) -> tuple[float, float]:
    # Each way takes a pass for the channels' sums, and a pass to apply them.
    return 0, (11 if problem["residual"] else 8) * math.prod(_shape(problem)) * problem.dtype.itemsize


def _stock(problem: Problem) -> Any:
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, _DEPTHS[problem["model"]])
    model.load_state_dict(_ours(problem).state_dict())
    return model


def _ours(problem: Problem) -> Any:
    torch.manual_seed(0)
    model = models.ResNet(_DEPTHS[problem["model"]], bottleneck=True)
    for name, param in model.named_parameters():
        if name.endswith("bn3.weight"):  # as after some training; at 1, rounding errors grow too much to check
            param.data.fill_(0.1)
    return model.bfloat16().float()  # exact in either dtype


def _step(build: Callable[[Problem], Any], problem: Problem, compile_it: bool = False) -> Trial:
    model = build(problem).to(problem.device, memory_format=torch.channels_last)
    forward = compiled(model, problem, with_graphs=True) if compile_it else model
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    sets = problem.random_inputs(x=(problem["batch"], 3, problem["side"], problem["side"]))
    batches = itertools.cycle([each["x"].float().contiguous(memory_format=torch.channels_last) for each in sets])
    labels = torch.arange(problem["batch"], device=problem.device) % 1000

    def run() -> None:
        optimizer.zero_grad()
        with torch.autocast(problem.device.type, _dtype(problem), enabled=problem.dtype != torch.float32):
            loss = F.cross_entropy(forward(next(batches)), labels)
        loss.backward()
        optimizer.step()

    def results(_: None) -> dict[str, Tensor]:
        variances = [buffer for name, buffer in model.named_buffers() if name.endswith("running_var")]
        return {"head": optimizer.state[model.fc.weight]["momentum_buffer"], "variances": torch.cat(variances)}

    def state() -> list[Tensor]:
        return [*model.parameters(), *(each["momentum_buffer"] for each in optimizer.state.values())]

    return Trial(run, results, state)


def _reference_step(problem: Problem) -> Trial:
    trial = _step(_ours, problem)
    return Trial(fusedml.use_backend("reference")(trial.run), trial.results)


def _step_work(problem: Problem) -> tuple[float, float]:
    # Forward takes 4.09 billion multiplications for an image of side 224, and backward twice that.
    return 6 * 4.09e9 * problem["batch"] * (problem["side"] / 224) ** 2, 0


def _norm_sizes(batch: int, shapes: Any, *variants: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {"batch": batch, "channels": channels, "side": side, "residual": residual, **variant}
        for variant in variants
        for channels, side, residual in shapes
    ]


_LAYOUTS = [{"layout": layout} for layout in _FORMATS]
_RESNET_50 = {"model": "resnet50", "side": 224}

CASES = [
    Case(
        "batch_norm_act",
        "Batch norm in training, a residual if there is one, and ReLU, forward and backward.",
        {
            OURS: Provider(functools.partial(_norm, _fused)),
            "eager": Provider(functools.partial(_norm, _plain)),
            "compiled": Provider(lambda problem: _norm(compiled(_plain, problem), problem)),
        },
        reference=functools.partial(_norm, _plain),
        gpu_sizes=_norm_sizes(256, _SHAPES, *_LAYOUTS, _LAYOUTS[0] | {"float16": True}),
        cpu_sizes=_norm_sizes(16, _SHAPES[1:3], *_LAYOUTS),
        toy_size=_norm_sizes(4, [(8, 5, True)], _LAYOUTS[0])[0],
        work=_norm_work,
        target=1.1,
        tokens=lambda problem: problem["batch"],
    ),
    Case(
        "resnet50_step",
        "One training step of ResNet-50 in channels-last: forward, backward and SGD with momentum.",
        {
            OURS: Provider(functools.partial(_step, _ours)),
            "fusedml-patched": Provider(
                functools.partial(_step, lambda problem: fusedml.patch(_stock(problem))), needs="torchvision"
            ),
            "eager": Provider(functools.partial(_step, _stock), needs="torchvision"),
            "compiled": Provider(functools.partial(_step, _stock, compile_it=True), needs="torchvision"),
        },
        reference=_reference_step,
        gpu_sizes=[_RESNET_50 | {"batch": 256}, _RESNET_50 | {"batch": 256, "float16": True}],
        cpu_sizes=[_RESNET_50 | {"batch": 8}],
        toy_size={"model": "toy", "side": 64, "batch": 4},
        work=_step_work,
        target=1.0,
        single_operation=False,
        tokens=lambda problem: problem["batch"],
    ),
]
