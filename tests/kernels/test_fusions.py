"""The kernels that fuse across products, beside the single operations that they replace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fusedml
from fusedml import backend, functional, modules
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, output_and_gradients, randn
from tests.support.bert import padded_batch, some_labels, twins
from tests.support.stock import batch_for, patched_and_stock
from tests.support.twins import assert_twins, perturbed, results_and_gradients

pytestmark = pytest.mark.usefixtures("launches")
HALF = DTYPES[1:]
FUSED = {"joint_linear", "linear_norm_forward", "feed_forward"}
FUSED |= {"joint_linear_backward", "linear_norm_backward", "feed_forward_backward"}


@pytest.fixture
def _in_float32_too(monkeypatch):
    """Half precision's rounding would hide a small mistake."""
    monkeypatch.setattr(backend, "_FUSED_DTYPES", DTYPES)


def tensors(dtype, biased=True, **shapes):
    return {
        name: randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5 if len(shape) == 2 and name != "x" else 1)
        if biased or len(shape) > 1
        else None
        for name, shape in shapes.items()
    }


def feed_forward_inputs(rows, width, units, dtype, biased=True):
    vectors = dict.fromkeys(("down_bias", "norm_weight", "norm_bias"), (width,))
    return tensors(
        dtype,
        biased,
        x=(rows, width),
        up_weight=(units, width),
        up_bias=(units,),
        down_weight=(width, units),
        **vectors,
    )


def linear_norm_inputs(rows, features, width, dtype, biased=True):
    vectors = dict.fromkeys(("bias", "norm_weight", "norm_bias"), (width,))
    return tensors(dtype, biased, x=(rows, features), weight=(width, features), residual=(rows, width), **vectors)


def plain_feed_forward(activation):
    def run(x, up_weight, up_bias, down_weight, down_bias, norm_weight, norm_bias):
        branch = F.linear(activation(F.linear(x, up_weight, up_bias)), down_weight, down_bias)
        return F.layer_norm(x + branch, x.shape[-1:], norm_weight, norm_bias)

    return run


def plain_linear_norm(x, weight, bias, residual, norm_weight, norm_bias):
    return F.layer_norm(F.linear(x, weight, bias) + residual, residual.shape[-1:], norm_weight, norm_bias)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(("name", "activation"), [("gelu", F.gelu), ("gelu_tanh", nn.GELU("tanh"))])
def test_feed_forward(dtype, name, activation):
    assert_accurate(
        lambda **inputs: functional.feed_forward_layer_norm(**inputs, activation=name),
        feed_forward_inputs(131, 40, 70, dtype),
        ["feed_forward", "feed_forward_backward"],
        plain_feed_forward(activation),
    )


@pytest.mark.parametrize("dtype", HALF)
def test_linear_add_layer_norm(dtype):
    kernels = "linear_norm_forward", "linear_norm_backward"
    assert_accurate(
        functional.linear_add_layer_norm, linear_norm_inputs(131, 70, 40, dtype), kernels, plain_linear_norm
    )


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("picks", [None, [0, 7, 130]])
def test_joint_linear(dtype, picks):
    picks = picks and torch.tensor(picks, device=DEVICE)

    def ours(x, weights, biases):
        y, residual = functional.joint_linear(x, weights.unbind(), biases.unbind(), picks)
        return torch.cat([y.flatten(), residual.flatten()])

    def plain(x, weights, biases):
        residual = x if picks is None else x[picks]
        return torch.cat([F.linear(x, weights.flatten(0, 1), biases.flatten()).flatten(), residual.flatten()])

    inputs = tensors(dtype, x=(131, 40), weights=(3, 130, 40), biases=(3, 130))
    assert_accurate(ours, inputs, ["joint_linear", "joint_linear_backward"], plain)


@pytest.mark.usefixtures("_in_float32_too")
@given(rows=st.integers(1, 70), width=st.integers(3, 40), other=st.integers(1, 70), biased=st.booleans())
def test_any_shape(rows, width, other, biased):
    cases = (
        (
            lambda **inputs: functional.feed_forward_layer_norm(**inputs, activation="relu"),
            plain_feed_forward(F.relu),
            feed_forward_inputs(rows, width, other, torch.float32, biased),
        ),
        (
            functional.linear_add_layer_norm,
            plain_linear_norm,
            linear_norm_inputs(rows, other, width, torch.float32, biased),
        ),
    )
    for ours, plain, inputs in cases:
        expected, grad = output_and_gradients(plain, inputs)
        torch.testing.assert_close(output_and_gradients(ours, inputs, grad)[0], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("operation", "inputs"),
    [
        (functional.linear_add_layer_norm, lambda: linear_norm_inputs(70, 20, 24, torch.float32)),
        (functional.feed_forward_layer_norm, lambda: feed_forward_inputs(70, 24, 40, torch.float32)),
    ],
)
def test_dropout_is_that_of_the_single_kernels(operation, inputs, request, launches):
    inputs = inputs()
    expected, grad = output_and_gradients(lambda **given: operation(**given, dropout_p=0.3), inputs)
    assert not FUSED & set(launches)
    request.getfixturevalue("_in_float32_too")
    ours, _ = output_and_gradients(lambda **given: operation(**given, dropout_p=0.3), inputs, grad)
    assert FUSED & set(launches)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("_in_float32_too")
def test_the_activations_dropout_has_its_rate_and_one_mask_both_ways():
    rows, units, p = 70, 48, 0.25
    eye, zeros = torch.eye(units, device=DEVICE), torch.zeros(rows, units, device=DEVICE)

    def ours(**inputs):
        return functional.feed_forward_layer_norm(**inputs, activation="relu", activation_dropout_p=p)

    torch.manual_seed(1)
    keep = functional.feed_forward_layer_norm(zeros, eye, eye.sum(0), eye, None, None, None, 1e-5, 0, "relu", p) > 0
    assert keep.float().mean().item() == pytest.approx(1 - p, abs=0.03)
    plain = plain_feed_forward(lambda x: x.relu() * keep / (1 - p))
    inputs = feed_forward_inputs(rows, 24, units, torch.float32)
    expected, grad = output_and_gradients(plain, inputs)
    torch.testing.assert_close(output_and_gradients(ours, inputs, grad)[0], expected, rtol=1e-4, atol=1e-4)


def test_checkpointing_redraws_the_activations_mask_where_inference_prefers_torch(monkeypatch):
    monkeypatch.setattr(backend, "prefers_torch", lambda _: not torch.is_grad_enabled())
    layer, x = modules.TransformerEncoderLayer(32, 2, 64, dropout=0.0).to(DEVICE).half(), randn(5, 3, 32).half()
    layer.dropout.p, outputs = 0.3, []
    for recording in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(recording):
            outputs.append(layer(x))
    torch.testing.assert_close(*outputs, rtol=0, atol=0.02)


def test_frozen_weights_change_no_other_gradient():
    inputs = feed_forward_inputs(9, 24, 40, torch.float16)
    expected, grad = output_and_gradients(functional.feed_forward_layer_norm, inputs)
    x = inputs.pop("x")
    ours, _ = output_and_gradients(lambda x: functional.feed_forward_layer_norm(x, **inputs), {"x": x}, grad)
    assert torch.equal(ours["x"], expected["x"])


@pytest.mark.parametrize(("width", "dtype"), [(257, torch.bfloat16), (32, torch.float32)])
def test_wide_or_float32_models_keep_cublas(width, dtype, launches):
    functional.feed_forward_layer_norm(**feed_forward_inputs(2, width, 8, dtype))
    assert launches == ["bias_activation_forward", "layer_norm_forward"]


@pytest.mark.usefixtures("_in_float32_too")
@pytest.mark.parametrize("model", ["ours", "patched", "torch"])
def test_every_kind_of_layer_runs_them(model, launches):
    if model == "ours":
        pair, batch = [each.train() for each in twins("BertForMaskedLM")], padded_batch()
        labels = some_labels(batch)
        assert_twins(*pair, lambda model: model(**batch, labels=labels).loss)
    elif model == "patched":
        batch = batch_for("BertModel")
        assert_twins(*patched_and_stock("BertModel"), lambda model: model(**batch))
    else:
        theirs = perturbed(nn.TransformerEncoderLayer(32, 2, 48, dropout=0.0)).to(DEVICE)
        ours, x = fusedml.patch(copy.deepcopy(theirs)), randn(5, 3, 32)
        assert type(ours) is modules.TransformerEncoderLayer
        assert_twins(ours, theirs, lambda model: model(x))
    assert set(launches) >= FUSED


@pytest.mark.parametrize("compiled", [False, True])
def test_a_patched_model_under_autocast(compiled, launches):
    (ours, theirs), batch = patched_and_stock("BertModel"), batch_for("BertModel")
    exact = results_and_gradients(copy.deepcopy(theirs), lambda model: model(**batch))

    def call(model):
        torch.compiler.reset()
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled and model is ours else model
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return run(**batch)

    errors = []
    for model in (ours, theirs):
        outputs, grads = results_and_gradients(model, call)
        pairs = zip([*outputs, *grads.values()], [*exact[0], *exact[1].values()], strict=True)
        errors.append((torch.cat([(one - other).flatten() for one, other in pairs]).norm(), outputs[0].dtype))
    assert errors[0][0] <= 2 * errors[1][0]
    assert errors[0][1] == errors[1][1]
    assert set(launches) >= FUSED


@pytest.mark.parametrize(
    ("name", "shape"), [("up_weight", (40, 23)), ("down_weight", (24, 41)), ("up_bias", (24,)), ("norm_bias", (40,))]
)
def test_a_wrong_shape_is_named_before_any_launch(name, shape, launches):
    inputs = feed_forward_inputs(2, 24, 40, torch.float16) | {name: randn(*shape, dtype=torch.float16)}
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        functional.feed_forward_layer_norm(**inputs)
    assert not launches
