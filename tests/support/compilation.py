"""Compiles, with no GPU or driver, the very kernels that the launchers would run on a given GPU.

This needs a process without the interpreter. Meta tensors stand in for data, so real sizes cost nothing.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import fusedml
from fusedml.kernels import settings
from tests.support.workloads import WORKLOADS

GPUS = {
    "sm_80": settings.Gpu("NVIDIA A100-SXM4-80GB", 80, 108),
    "sm_89": settings.Gpu("NVIDIA GeForce RTX 4090", 89, 128),
    "sm_90": settings.Gpu("NVIDIA H100 80GB HBM3", 90, 132),
}
# The most that one block can be given, from the CUDA programming guide.
SHARED_LIMIT = {"sm_80": 163 * 1024, "sm_89": 99 * 1024, "sm_90": 227 * 1024}


@dataclass
class Compiled:
    kernel: str
    arch: str
    warps: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    multiplies_matrices: bool
    matrix_instructions: list[str]
    wide_loads: int
    instructions: int


class _StandInDriver:
    def __init__(self, gpu):
        self.gpu = gpu

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu.capability, 32)

    def get_current_device(self):
        return self.gpu  # Triton keeps a cache for each device, so architectures never mix

    def get_current_stream(self, device=None):
        return 0


def _inspect(kernel, gpu):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = re.search(r"REG:(\d+) STACK:(\d+)", dump)
    return Compiled(
        kernel=kernel.name.removeprefix("_").removesuffix("_kernel"),
        arch=f"sm_{gpu.capability}",
        warps=kernel.metadata.num_warps,
        registers=int(usage[1]),
        spilled_bytes=int(usage[2]),
        shared_bytes=kernel.metadata.shared,
        multiplies_matrices="tt.dot" in kernel.asm["ttir"],
        matrix_instructions=sorted(set(re.findall(r"\b[HI]G?MMA\b", dump))),
        wide_loads=len(re.findall(r"\bLDG(?:STS)?\.\S*128", dump)),
        instructions=len(re.findall(r"^\s+/\*[0-9a-f]{4,}\*/", dump, re.MULTILINE)),
    )


@contextmanager
def compiling_for(gpu):
    """Yields a dict that gains a `Compiled` for each distinct kernel that the block would have launched."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        assert all(size <= 65535 for size in grid[1:]), f"{function.__name__}: CUDA refuses the grid {grid}"
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = _inspect(kernel, gpu)

    settings.gpu_of.cache_clear()
    with (
        mock.patch.object(driver, "_active", _StandInDriver(gpu)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(settings, "WITHOUT_CUDA", gpu),
        fusedml.use_backend("triton"),
        torch.device("meta"),
    ):
        yield compiled


def compile_workload(name, arch, **switches):
    with compiling_for(GPUS[arch]) as compiled:
        WORKLOADS[name].build(**switches)()
    return list(compiled.values())


def count_compilations(name, sizes):
    with compiling_for(GPUS["sm_90"]) as compiled:
        for size in sizes:
            WORKLOADS[name].build(torch.bfloat16, **size)()
    return len(compiled)


@contextmanager
def compiler_processes(count=None):
    """A pool of processes without the interpreter, even if this one has it."""
    count = count or min(len(os.sched_getaffinity(0)), 32)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        # Workers start as jobs arrive, and read the environment then.
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            wait([pool.submit(time.sleep, 0.1) for _ in range(count)])
        yield pool
