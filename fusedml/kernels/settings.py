"""Launch settings: from the checked-in table for this GPU where it has an entry, or else from a safe rule.

Nothing is tuned at run time. That would stall on each new shape, and rerun in-place kernels on live data.
"""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

TABLES = Path(__file__).with_name("tables")

# Tile sizes by the names of a kernel's constexpr arguments, and num_warps and num_stages.
Settings = dict[str, int]


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int

    @property
    def slug(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.name.lower()).strip("-")


# So few multiprocessors that small inputs already take a persistent kernel round its loop.
WITHOUT_CUDA = Gpu("interpreter", 80, 1)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return WITHOUT_CUDA
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count)


@functools.cache
def table_for(gpu: Gpu) -> dict[str, Settings]:
    path = TABLES / f"{gpu.slug}.json"
    return json.loads(path.read_text()) if path.exists() else {}


class Tunable:
    """Decorates a rule, `rule(gpu, **problem) -> Settings`, so that a table can overrule it."""

    def __init__(self, rule: Callable[..., Settings]) -> None:
        self.rule = rule
        self._chosen: dict[tuple, Settings] = {}

    def entry(self, problem: dict[str, int]) -> str:
        """The table's key for a problem, such as `bias_activation_forward_settings itemsize=2 width=1024`."""
        return " ".join([self.rule.__name__, *(f"{name}={int(problem[name])}" for name in sorted(problem))])

    def __call__(self, gpu: Gpu, **problem: int) -> Settings:
        key = (gpu, *problem.items())
        if key not in self._chosen:
            self._chosen[key] = table_for(gpu).get(self.entry(problem)) or self.rule(gpu, **problem)
        return self._chosen[key]


def persistent_programs(gpu: Gpu, settings: Settings, tiles: int, registers: int = 128) -> int:
    """Programs for a kernel that loops over tiles: as many as run at once, if a thread takes this many registers."""
    return max(1, min(tiles, gpu.multiprocessors * max(1, 2048 // registers // settings["num_warps"])))
