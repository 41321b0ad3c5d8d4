"""The harness has to catch the faults that it is there for."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support import ON_GPU
from tests.support.accuracy import assert_within_rule

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.skipif(ON_GPU, reason="tests the interpreter")]


@triton.jit
def _square_kernel(x_ptr, y_ptr, loads, stores):
    i = tl.arange(0, 8)
    x = tl.load(x_ptr + i, mask=i < loads)
    tl.store(y_ptr + i, x * x, mask=i < stores)


@pytest.mark.parametrize(
    ("x", "y", "kind"),
    [
        (torch.ones(5), torch.ones(8), "load"),
        (torch.ones(8), torch.ones(9)[:5], "store"),
        (torch.ones(4, 4)[:, :3], torch.ones(8), "load"),
    ],
    ids=["past the end", "past a view's end", "between rows"],
)
def test_out_of_bounds(x, y, kind):
    with pytest.raises(Exception, match=f"{kind} out of bounds"):
        _square_kernel[(1,)](x, y, 6, 6)


def test_unloaded_and_unwritten_elements_are_nan():
    y = torch.empty(8)
    _square_kernel[(1,)](torch.ones(8), y, 4, 6)
    assert y.isnan().tolist() == [False] * 4 + [True] * 4


def test_bfloat16_rounds_as_torch_does():
    x = torch.randn(8).bfloat16()
    y = torch.empty_like(x)
    _square_kernel[(1,)](x, y, 8, 8)
    assert torch.equal(y, x * x)


@pytest.mark.parametrize("wrong", [1.00001, torch.nan])
def test_the_accuracy_rule_fails_a_slightly_wrong_result(wrong):
    exact = torch.randn(100, dtype=torch.float64)
    with pytest.raises(AssertionError, match="allowed"):
        assert_within_rule("y", exact.float() * wrong, exact.float(), exact)
