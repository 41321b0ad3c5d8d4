import pytest
import torch

from fusedml.functional import bias_gelu, bias_relu
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("bias_activation_forward", "bias_activation_backward")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("shape", [(300, 3), (3, 11, 300)])
def test_accuracy(dtype, approximate, shape):
    inputs = {"x": randn(*shape, dtype=dtype, scale=2), "bias": randn(shape[-1], dtype=dtype)}
    assert_accurate(lambda x, bias: bias_gelu(x, bias, approximate), inputs, (*KERNELS, "sum_partials"))


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_far_tails_without_a_bias(approximate):
    x = torch.tensor([-6e4, -200, -20, -6, 0, 6, 20, 200, 6e4], device=DEVICE)
    results = assert_accurate(lambda x: bias_gelu(x, None, approximate), {"x": x}, KERNELS)
    assert results["output"][:3].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_relu_with_one_dropout_mask_forward_and_backward(dtype):
    torch.manual_seed(1)
    keep = bias_relu(torch.ones(40, 300, device=DEVICE), None, 0.25) != 0
    assert keep.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_accurate(
        lambda x, bias: bias_relu(x, bias, 0.25),
        {"x": randn(40, 300, dtype=dtype), "bias": randn(300, dtype=dtype)},
        KERNELS,
        plain=lambda x, bias: (x + bias).relu() * keep / 0.75,
    )


def test_relu_passes_on_nan():
    assert bias_relu(torch.full((1,), torch.nan, device=DEVICE), None).isnan()
