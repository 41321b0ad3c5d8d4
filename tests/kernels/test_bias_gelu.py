import pytest
import torch

from fusedml.functional import bias_gelu
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("bias_gelu_forward", "bias_gelu_backward")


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
