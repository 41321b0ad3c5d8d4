import importlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml.functional import batch_norm, batch_norm_act
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("batch_norm_forward", "batch_norm_sums", "batch_norm_backward")
ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def check(shape, dtype=torch.float32, activation=None, residual=False, training=True, layout=torch.Tensor.contiguous):
    channels = shape[1]
    inputs = {"x": layout(randn(*shape, dtype=dtype) + 1), "weight": randn(channels), "bias": randn(channels)}
    inputs["residual"] = layout(randn(*shape, dtype=dtype)) if residual else None
    statistics = [None, None] if training else [randn(channels), randn(channels).abs() + 0.5]

    def ours(x, weight, bias, residual):
        return batch_norm_act(x, *statistics, weight, bias, training, residual=residual, activation=activation)

    def plain(x, weight, bias, residual):
        y = F.batch_norm(x, *(each if each is None else each.to(weight) for each in statistics), weight, bias, training)
        return ACTIVATIONS[activation](y if residual is None else y + residual)

    return assert_accurate(ours, inputs, KERNELS, plain)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_accuracy(dtype, activation, residual, training):
    check((3, 5, 3, 4), dtype, activation, residual, training, channels_last if residual else torch.Tensor.contiguous)


@pytest.mark.parametrize("shape", [(70, 67), (3, 35, 67), (2, 9, 17, 17), (2, 3, 2, 3, 4), (40, 1, 3, 3), (9, 4, 1, 1)])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["planar", "channels last"])
def test_shapes_across_tile_edges_keep_their_memory_format(shape, layout):
    results = check(shape, activation="relu", residual=True, layout=layout)
    expected = layout if len(shape) > 3 else torch.Tensor.contiguous
    assert all(expected(results[name]).data_ptr() == results[name].data_ptr() for name in ("output", "x"))


@given(shape=st.lists(st.integers(1, 9), min_size=2, max_size=5), last=st.booleans(), residual=st.booleans())
def test_any_shape(shape, last, residual):
    check((shape[0] + 3, *shape[1:]), torch.float16, "silu", residual, layout=channels_last if last else torch.clone)


def test_more_programs_to_a_channel_than_one_merge_takes(monkeypatch, launches):
    statistics = importlib.import_module("fusedml.kernels.batch_norm.statistics")

    monkeypatch.setattr(statistics, "_MERGED_SPLITS", 2)
    check((7, 2, 70))


def test_a_gradient_in_the_other_layout_is_read_in_place():
    x, grad = randn(3, 5, 4, 4).requires_grad_(), randn(3, 5, 4, 4)
    y = batch_norm_act(x, None, None, training=True)
    [expected], other = torch.autograd.grad(y, x, grad, retain_graph=True), channels_last(grad)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        [ours] = torch.autograd.grad(y, x, other)
    assert "aten::clone" not in {event.name for event in profile.events()}
    assert ours.is_contiguous()
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("shape", [(4, 1), (1, 1, 4), (2, 1, 2, 1)])
def test_a_mean_that_dwarfs_the_spread(shape):
    x = torch.arange(10000.0, 10004.0, device=DEVICE).view(shape)
    expected = [-1.3416, -0.4472, 0.4472, 1.3416]
    assert batch_norm(x, None, None, training=True).flatten().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("outlier", [0, 1e4])
def test_the_variance_of_many_large_values(outlier):
    x = randn(40, 2, 300) + 1e4
    x[0, :, 0] -= outlier
    mean, variance = torch.zeros(2, device=DEVICE), torch.zeros(2, device=DEVICE)
    batch_norm(x, mean, variance, training=True, momentum=1.0)
    torch.testing.assert_close(variance.double(), x.double().var((0, 2)), rtol=2e-4, atol=0)
    torch.testing.assert_close(mean.double(), x.double().mean((0, 2)), rtol=2e-7, atol=0)


def test_eval_scales_the_gradient_by_the_running_variance(launches):
    x = randn(3, 2, 4).requires_grad_()
    batch_norm(x, torch.zeros(2, device=DEVICE), torch.full((2,), 4.0, device=DEVICE), eps=0).sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.5))
    assert launches == ["batch_norm_forward", "batch_norm_backward"]


def test_a_constant_float16_channel_gives_the_bias():
    x, bias = torch.full((70, 2, 9), 60000.0, device=DEVICE).half(), randn(2)
    y = batch_norm(x, None, None, None, bias, True, eps=1e-12)
    assert torch.equal(y, bias.half()[:, None].expand_as(x))


def test_float16_sums_do_not_overflow():
    results, _ = output_and_gradients(
        lambda x, bias: batch_norm(x, None, None, None, bias, True),
        {"x": randn(70, 1, 9, dtype=torch.float16, scale=1e4), "bias": randn(1)},
        torch.full((70, 1, 9), 1000.0, device=DEVICE),
    )
    assert results["bias"].item() == 630_000
    assert results["output"].float().std().item() == pytest.approx(1, abs=0.01)


def test_nan_reaches_its_own_channel_and_no_other():
    x = randn(5, 2, 3)
    x[2, 0, 1] = torch.nan
    y = batch_norm_act(x, None, None, training=True)
    assert y[:, 0].isnan().all()
    assert y[:, 1].isfinite().all()


@pytest.mark.parametrize(
    ("activation", "residual", "kept"), [("relu", 0, 1), (None, 1, 1), ("relu", 1, 2), ("gelu", 1, 2)]
)
def test_backward_keeps_no_more_images_than_it_needs(activation, residual, kept):
    x, saved = randn(4, 3, 5).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        batch_norm_act(x, None, None, training=True, residual=2 * x if residual else None, activation=activation)
    assert sum(each.shape == x.shape for each in saved) == kept


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(4)}, r"weight must have shape \[3\]"),
        ({"residual": torch.ones(2, 3)}, r"residual must have shape \[2, 3, 2\]"),
        ({"training": False}, "must be defined in evaluation mode"),
        ({"input": torch.ones(1, 3, 1)}, "more than 1 value per channel"),
        ({"activation": "tanh"}, "activation must be"),
    ],
)
def test_a_mistake_is_named_before_any_launch(changes, message, launches):
    given = {"input": torch.ones(2, 3, 2), "running_mean": None, "running_var": None, "training": True} | changes
    with pytest.raises(ValueError, match=message):
        batch_norm_act(**{name: each.to(DEVICE) if torch.is_tensor(each) else each for name, each in given.items()})
    assert not launches
