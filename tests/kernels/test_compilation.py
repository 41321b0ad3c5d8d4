"""The interpreter accepts much that the compiler rejects, so these compile real GPU code."""

from itertools import combinations, product

import pytest
import torch

from tests.support.compilation import GPUS, SHARED_LIMIT, compile_workload, compiler_processes, count_compilations
from tests.support.workloads import WORKLOADS, cover_of, pairwise_cover


@pytest.fixture(scope="module")
def compiler():
    with compiler_processes(1) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


CASES = [
    pytest.param(name, switches, id="-".join([name, *(f"{key}={value}" for key, value in switches.items())]))
    for name in WORKLOADS
    for switches in cover_of(name, GPUS)
]


@pytest.mark.parametrize(("name", "switches"), CASES)
def test_compiles_fits_and_uses_the_tensor_cores(compiler, name, switches):
    kernels = compiler(compile_workload, name, **switches)
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_LIMIT[kernel.arch], kernel
        if kernel.multiplies_matrices:
            assert kernel.matrix_instructions, kernel


@pytest.mark.parametrize("name", WORKLOADS)
def test_mini_does_not_spill_on_hopper(compiler, name):
    kernels = compiler(compile_workload, name, "sm_90", dtype=torch.bfloat16)
    assert {kernel.spilled_bytes for kernel in kernels} == {0}


@pytest.mark.parametrize("name", WORKLOADS)
def test_new_token_counts_and_lengths_compile_nothing_new(compiler, name):
    sizes = [{"tokens": tokens} for tokens in (512, 1, 17, 4096, 70_001, 2**24)]
    known = sizes[:1]
    if name == "attention":
        known += [{"length": 64}, {"length": 129}]  # backward has a kernel for each size of tile that holds the keys
        sizes += known
        sizes += [{"length": length} for length in range(1, 513, 7)]
    if name == "dense_attention":
        # Triton specialises on whether a stride is 1, a multiple of 16, or neither. The mask's is the length.
        known += [{"length": length} for length in (1, 3, 64, 67, 131, 144)]
        sizes += known + [{"length": length} for length in range(1, 513, 7)]
    first = compiler(count_compilations, name, known)
    assert compiler(count_compilations, name, sizes) == first > 0


def test_the_cover_meets_every_pair():
    switches = {"a": (1, 2, 3), "b": (4, 5), "c": (6, 7), "d": (8, 9)}
    cover = pairwise_cover(switches)
    assert len(cover) < 12
    for one, other in combinations(switches, 2):
        assert {(row[one], row[other]) for row in cover} == set(product(switches[one], switches[other]))
