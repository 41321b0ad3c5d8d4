import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml.functional import add_layer_norm, add_layer_norm_with_sum, layer_norm
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("layer_norm_forward", "layer_norm_backward")


def make_inputs(rows, width, dtype, vector_dtype=None):
    matrices = {name: randn(rows, width, dtype=dtype) for name in ("x", "residual")}
    return matrices | {name: randn(width, dtype=vector_dtype or dtype) for name in ("weight", "bias", "input_bias")}


def dropout_mask(rows, width, p, seed=1):
    """Reads the kernel's mask off its output: in a row of ones, what is kept ends above the mean."""
    torch.manual_seed(seed)
    return add_layer_norm(torch.ones(rows, width, device=DEVICE), None, None, None, dropout_p=p) > 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(300, 3), (37, 256), (9, 768), (3, 5000)])
def test_accuracy(dtype, rows, width):
    assert_accurate(add_layer_norm, make_inputs(rows, width, dtype), (*KERNELS, "sum_partials"))


@given(
    rows=st.integers(1, 40),
    width=st.integers(4, 300),
    absent=st.sets(st.sampled_from(["residual", "weight", "bias", "input_bias"])),
)
def test_any_input_may_be_absent(rows, width, absent):
    assert_accurate(add_layer_norm, make_inputs(rows, width, torch.float32) | dict.fromkeys(absent), KERNELS)


def test_half_precision_rows_with_float32_parameters_and_residual():
    inputs = make_inputs(20, 64, torch.bfloat16, torch.float32)
    assert assert_accurate(add_layer_norm, inputs, KERNELS)["output"].dtype == torch.bfloat16
    inputs["residual"] = randn(20, 64)
    assert assert_accurate(add_layer_norm, inputs, KERNELS)["output"].dtype == torch.float32


def test_several_normalized_dimensions():
    inputs = {"input": randn(2, 3, 5, 7), "weight": randn(5, 7), "bias": randn(5, 7)}
    assert_accurate(
        lambda **given: layer_norm(normalized_shape=(5, 7), **given),
        inputs,
        KERNELS,
        plain=lambda **given: F.layer_norm(normalized_shape=(5, 7), **given),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_uses_one_mask_forward_and_backward(dtype):
    keep = dropout_mask(40, 200, 0.25)

    def plain(x, residual, weight, bias, input_bias):
        return F.layer_norm((x + input_bias) * keep / 0.75 + residual, (200,), weight, bias)

    assert_accurate(
        lambda **given: add_layer_norm(**given, dropout_p=0.25), make_inputs(40, 200, dtype), KERNELS, plain
    )


def test_dropout_masks_are_independent_and_keep_the_rate():
    keep = dropout_mask(512, 1024, 0.1).float()
    # Tight enough to tell 0.1 from the 0.098 that 8 random bits would give.
    assert keep.mean().item() == pytest.approx(0.9, abs=0.0015)
    others = [dropout_mask(512, 1024, 0.1, seed=2).float(), keep.roll(1, 0)]
    for other in others + [keep.roll(shift, 1) for shift in (1, 2, 4, 8)]:
        assert abs(torch.corrcoef(torch.stack([keep.flatten(), other.flatten()]))[0, 1]) < 0.01


def test_a_mean_that_dwarfs_the_spread():
    y = layer_norm(torch.tensor([[10000.0, 10001, 10002, 10003]], device=DEVICE), (4,))
    assert y[0].tolist() == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_constant_row_gives_the_bias(dtype):
    x, bias = randn(8, 1, dtype=dtype, scale=30).expand(8, 777), randn(777, dtype=dtype)
    assert torch.equal(layer_norm(x, (777,), randn(777, dtype=dtype), bias, eps=1e-12), bias.expand(8, 777))


def test_rows_too_wide_for_a_kernel_are_named():
    with pytest.raises(NotImplementedError, match="wider than 16384"):
        layer_norm(randn(1, 16385), (16385,))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sum_as_a_second_output(dtype):
    assert_accurate(lambda **given: torch.stack(add_layer_norm_with_sum(**given)), make_inputs(37, 200, dtype), KERNELS)
