"""What pretraining and fine-tuning are both told, and the checks on any flag's value."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fusedml.training.batches import Sharing
from fusedml.training.ranks import Ranks
from fusedml.training.trainer import uses_graphs

_PRECISIONS = ("float32", "bfloat16", "float16")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    out: Path
    lr: float | None = None
    text_field: str = "text"
    encoding: str = "utf-8"
    seed: int = 0
    precision: str | None = None
    grad_accum: int = 1
    save_every: int | None = None
    max_minutes: float | None = None
    resume: bool = False
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.check_limits(seed=(0, 2**63 - 1), grad_accum=(1, 2**16), save_every=(1, 10**9))
        self.check_choice("precision", _PRECISIONS)
        for name in ("lr", "max_minutes"):
            if (value := getattr(self, name)) is not None and not 0 < value <= torch.finfo(torch.float32).max:
                raise ValueError(f"{flag(name)} must be a positive number, not {value}")

    @property
    def deadline(self) -> float:
        return math.inf if self.max_minutes is None else self.started + 60 * self.max_minutes

    def precision_on(self, device: torch.device) -> str:
        return self.precision or ("bfloat16" if uses_graphs(device) else "float32")

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return getattr(torch, self.precision_on(device))

    def sharing(self, ranks: Ranks) -> Sharing:
        own = range(ranks.rank * self.grad_accum, (ranks.rank + 1) * self.grad_accum)
        return Sharing(ranks.size * self.grad_accum, own, uses_graphs(ranks.device))

    def settings(self, device: torch.device, *names: str, **values: Any) -> dict[str, Any]:
        """The named flags and these values, as a run's folder records them."""
        values |= {name: getattr(self, name) for name in ("seed", *names)} | {"precision": self.precision_on(device)}
        return {flag(name): value for name, value in values.items()}

    def check_limits(self, **limits: tuple[float, float]) -> None:
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ValueError(f"{flag(name)} must be from {least:,} to {most:,}, not {value:,}")

    def check_choice(self, name: str, choices: Collection[str]) -> None:
        if (value := getattr(self, name)) is not None and value not in choices:
            raise ValueError(f"{flag(name)} must be one of {', '.join(choices)}, not {value!r}")
