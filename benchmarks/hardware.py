"""The machine that the benchmarks run on, and its measured limits."""

import importlib.metadata
import platform
from typing import NamedTuple

import torch

from benchmarks.measure import median_seconds, replay_seconds
from fusedml import functional

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


class Ceilings(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor_seconds(self, flops: float, size: float) -> float:
        return max(flops / self.flops_per_second, size / self.bytes_per_second)


def name() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{processor} CPU, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "transformers", "liger-kernel"):
        for distribution in importlib.metadata.distributions(name=package):
            found[package] = distribution.version
    return found


def measure_ceilings() -> Ceilings:
    """A large matrix product, and a large copy counted as bytes read plus bytes written."""
    timer = replay_seconds if DEVICE.type == "cuda" else median_seconds
    side = 8192 if DEVICE.type == "cuda" else 2048
    a, b = torch.randn(2, side, side, device=DEVICE, dtype=DTYPE)
    source, destination = torch.randn(2, 2**26, device=DEVICE)
    return Ceilings(
        2 * side**3 / timer(lambda: functional.linear(a, b), DEVICE, rounds=5),
        2 * source.nbytes / timer(lambda: destination.copy_(source), DEVICE, rounds=5),
    )
