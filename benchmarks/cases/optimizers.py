"""One step of each optimizer over a BERT's parameters, beside torch's fastest forms of it."""

import functools
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import OURS, Case, Problem, Provider, Trial, UnsupportedError
from fusedml import optim
from fusedml.models import BertConfig, BertModel

# Each one's options, and how many moments it then keeps.
_OPTIMIZERS: dict[str, tuple[dict[str, Any], int]] = {
    "SGD": ({"momentum": 0.9}, 1),
    "Adagrad": ({}, 1),
    "RMSprop": ({}, 1),
    "Adam": ({}, 2),
    "AdamW": ({}, 2),
}


def _shapes(problem: Problem) -> list[torch.Size]:
    with torch.device("meta"):
        return [
            param.shape
            for param in BertModel(BertConfig.preset(problem["preset"], vocab_size=problem["vocab"])).parameters()
        ]


def _torch_fuses(name: str, device: torch.device) -> bool:
    """It has no fused RMSprop, and some versions fuse Adagrad only on a CPU."""
    param = torch.zeros(1, device=device, requires_grad=True)
    param.grad = torch.zeros_like(param)
    try:
        getattr(torch.optim, name)([param], 1e-3, fused=True).step()
    except (TypeError, RuntimeError):
        return False
    return True


def _trial(package: Any, problem: Problem, **form: bool) -> Trial:
    name, generator = problem["optimizer"], torch.Generator(problem.device).manual_seed(0)
    if form.get("fused") and not _torch_fuses(name, problem.device):
        raise UnsupportedError
    params = [torch.zeros(shape, device=problem.device, requires_grad=True) for shape in _shapes(problem)]
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator, device=problem.device)
    optimizer = getattr(package, name)(params, 1e-3, **_OPTIMIZERS[name][0], **form)

    def state() -> list[Tensor]:
        return [*params, *(tensor for each in optimizer.state.values() for tensor in each.values())]

    return Trial(optimizer.step, lambda _: {"params": torch.cat([param.flatten() for param in params])}, state)


def _elements(problem: Problem) -> int:
    return sum(shape.numel() for shape in _shapes(problem))


CASES = [
    Case(
        "optimizer_step",
        "One update of float32 parameters.",
        {
            OURS: Provider(functools.partial(_trial, optim)),
            "fused": Provider(functools.partial(_trial, torch.optim, fused=True)),
            "foreach": Provider(functools.partial(_trial, torch.optim, foreach=True)),
        },
        reference=functools.partial(_trial, torch.optim, foreach=False),
        gpu_sizes=[
            {"optimizer": name, "preset": preset, "vocab": 30522} for name in _OPTIMIZERS for preset in ("mini", "base")
        ],
        cpu_sizes=[{"optimizer": name, "preset": "mini", "vocab": 30522} for name in _OPTIMIZERS],
        toy_size={"optimizer": "SGD", "preset": "tiny", "vocab": 9},
        work=lambda problem: (0, 4 * _elements(problem) * (3 + 2 * _OPTIMIZERS[problem["optimizer"]][1])),
        target=1.0,
        single_operation=False,
        tokens=_elements,
    )
]
