import functools
import importlib

import pytest
import torch
import torch.nn.functional as F

from fusedml.functional import linear_cross_entropy
from fusedml.kernels.linear_cross_entropy import sliced_backward
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("logit_statistics", "merge_loss")


@pytest.fixture(params=["logit_gradient", "class_gradient"])
def either_way(request, launches, monkeypatch):
    """Slices or whole rows, whatever the size and dtype."""
    if ON_GPU and request.param == "class_gradient" and request.node.callspec.params.get("dtype") == torch.float32:
        pytest.skip("float32 tiles of whole rows would not fit in shared memory")
    package = importlib.import_module("fusedml.kernels.linear_cross_entropy")
    monkeypatch.setattr(package, "_takes_whole_rows", lambda _: request.param == "class_gradient")
    yield
    assert request.param in launches


def make_case(rows, width, classes, dtype):
    target = torch.randint(classes, (rows,), device=DEVICE)
    target[1::3] = -100
    return target, {
        "hidden": randn(rows, width, dtype=dtype),
        "weight": randn(classes, width, dtype=dtype, scale=2 * width**-0.5),
        "bias": randn(classes, dtype=dtype),
    }


def check(target, inputs, **options):
    return assert_accurate(
        functools.partial(linear_cross_entropy, target=target, **options),
        inputs,
        KERNELS,
        plain=lambda hidden, weight, bias: F.cross_entropy(F.linear(hidden, weight, bias), target, **options),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("sum", 0.1), ("none", 0.2)])
@pytest.mark.usefixtures("either_way")
def test_accuracy(dtype, reduction, smoothing):
    check(*make_case(131, 70, 301, dtype), reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("dtype", DTYPES)
def test_backward_in_several_slices(dtype, monkeypatch, launches):
    monkeypatch.setattr(sliced_backward, "_SLICE_BYTES", 1)
    check(*make_case(20, 16, 301, dtype))
    assert launches.count("logit_gradient") >= 3


@pytest.mark.parametrize(("rows", "width", "classes"), [(1, 3, 2), (5, 1, 7)])
@pytest.mark.usefixtures("either_way")
def test_small_sizes_without_a_bias(rows, width, classes):
    target, inputs = make_case(rows, width, classes, torch.float32)
    check(target, inputs | {"bias": None})


@pytest.mark.usefixtures("either_way")
def test_ignore_index_may_be_a_class():
    target, inputs = make_case(30, 16, 4, torch.float32)
    check(target.clamp(min=0), inputs, ignore_index=0)


@pytest.mark.usefixtures("either_way")
def test_classes_ruled_out_by_an_infinite_bias():
    target, inputs = make_case(9, 16, 300, torch.float32)
    inputs["bias"][:200] = -torch.inf
    check(target.clamp(min=200), inputs)


@pytest.mark.usefixtures("either_way")
def test_every_label_ignored_does_as_torch_does():
    target, inputs = make_case(5, 16, 9, torch.float32)
    results, _ = output_and_gradients(functools.partial(linear_cross_entropy, target=target * 0 - 100), inputs)
    assert results.pop("output").isnan()
    assert all((grad == 0).all() for grad in results.values())


@pytest.mark.parametrize(
    ("width", "dtype", "kernel"),
    [
        (16, torch.bfloat16, "class_gradient"),
        (257, torch.bfloat16, "logit_gradient"),
        (16, torch.float32, "logit_gradient"),
    ],
)
def test_whole_rows_are_for_narrow_half_precision_models(width, dtype, kernel, launches):
    check(*make_case(3, width, 8192, dtype))
    assert kernel in launches


@pytest.mark.usefixtures("either_way")
def test_a_confident_row_s_gradient_keeps_its_digits():
    weight = randn(70, 32, dtype=torch.bfloat16)
    target = torch.arange(4, device=DEVICE)
    inputs = {"hidden": 0.45 * weight[:4], "weight": weight}
    ours, grad = output_and_gradients(functools.partial(linear_cross_entropy, bias=None, target=target), inputs)
    exact, _ = output_and_gradients(
        lambda hidden, weight: F.cross_entropy(hidden @ weight.T, target),
        {k: v.double() for k, v in inputs.items()},
        grad,
    )
    assert exact["output"] < 0.05
    assert (ours["hidden"] - exact["hidden"]).abs().max() < 0.01 * exact["hidden"].abs().max()


def test_a_confident_float16_row_s_other_classes_do_not_underflow():
    hidden, weight = (
        torch.zeros(1, 16, device=DEVICE).half().requires_grad_(),
        torch.ones(8192, 16, device=DEVICE).half(),
    )
    bias = torch.zeros(8192, device=DEVICE).index_fill(0, torch.tensor(0, device=DEVICE), 18)
    (65536 * linear_cross_entropy(hidden, weight, bias, bias[:1].long() * 0, dtype=torch.float32)).backward()
    # Every class has the same weights, so the terms cancel. The target's alone is 8.
    assert hidden.grad.abs().max() < 0.4


def test_padded_columns_are_not_counted():
    hidden, weight = torch.zeros(2, 16, device=DEVICE).half(), randn(30522, 16).half()
    loss = linear_cross_entropy(hidden, weight, None, torch.tensor([0, 30521], device=DEVICE), dtype=torch.float32)
    assert loss.item() == pytest.approx(10.3262, abs=1e-4)


@pytest.mark.parametrize("whole_rows", [False, True])
def test_a_scaled_float16_gradient_does_not_underflow(whole_rows):
    """One row's share of the mean over 4,096, scaled by 65,536. Unscaled, it is under float16's least value."""
    hidden, weight = torch.ones(1, 16, device=DEVICE).half(), torch.zeros(30522, 16, device=DEVICE).half()
    target = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    loss = linear_cross_entropy(
        hidden.requires_grad_(whole_rows), weight.requires_grad_(), None, target, dtype=torch.float32
    )
    (loss / 4096 * 65536).backward()
    assert weight.grad[1:].unique().tolist() == pytest.approx([5.24e-4], rel=2e-3)


@pytest.mark.skipif(ON_GPU, reason="a device assert would end this process's use of the GPU")
def test_the_kernel_itself_refuses_a_target_outside_the_classes():
    from fusedml import kernels

    with pytest.raises(Exception, match="outside the classes"):
        kernels.linear_cross_entropy(randn(1, 8), randn(4, 8), None, torch.tensor([4]), -100, 0.0)
