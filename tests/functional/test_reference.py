"""The reference is the kernels' oracle, so it is held to torch's own functions, in float64."""

import functools
import importlib
import inspect
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml import functional, kernels, reference
from fusedml.reference.dropout import dropout


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(
        (ours, torch.autograd.grad(ours, inputs, grad)), (theirs, torch.autograd.grad(theirs, inputs, grad))
    )


@pytest.mark.parametrize("name", kernels.__all__)
def test_each_kernel_has_a_twin(name):
    ours, twin = (list(inspect.signature(getattr(each, name)).parameters) for each in (kernels, reference))
    assert ours == twin


@given(
    lengths=st.lists(st.integers(0, 60), max_size=7),
    spare=st.integers(0, 3),
    causal=st.booleans(),
    hidden=st.integers(0, 2),
    dropout_p=st.sampled_from([0.0, 1e-12]),
)
def test_attention(lengths, spare, causal, hidden, dropout_p):
    lengths = [*lengths, 4]
    offsets = list(accumulate(lengths, initial=0))
    [qkv] = doubles((offsets[-1] + spare, 3, 2, 5))
    key_counts = (torch.tensor(lengths) - hidden).clamp(min=0)
    expected = []
    for (start, end), keys in zip(pairwise(offsets), key_counts, strict=True):
        q, k, v = qkv[start:end].permute(1, 2, 0, 3)
        expected.append(F.scaled_dot_product_attention(q, k[:, :keys], v[:, :keys], is_causal=causal))
    expected = F.pad(torch.cat(expected, 1), (0, 0, 0, spare)).transpose(0, 1)
    ours = functional.varlen_qkv_attention(qkv, torch.tensor(offsets), 60, dropout_p, causal, key_counts=key_counts)
    assert_same_with_gradients(ours, expected, [qkv])


@pytest.mark.parametrize("rows", [6, 5000], ids=["whole", "in slices"])
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("sum", 0.1), ("none", 0.3)])
def test_linear_cross_entropy(rows, reduction, smoothing):
    inputs = doubles((rows, 3), (600, 3), (600,))
    target = torch.randint(500, 600, (rows,))
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": target[0].item()}
    ours = functional.linear_cross_entropy(*inputs, target, **options)
    assert_same_with_gradients(ours, F.cross_entropy(F.linear(*inputs), target, **options), inputs)


def test_cross_entropy_a_few_rows_at_a_time(monkeypatch):
    module = importlib.import_module("fusedml.reference.cross_entropy")
    monkeypatch.setattr(module, "_SLICE_ELEMENTS", 1)
    monkeypatch.setattr(module, "_CACHED_ELEMENTS", 24)
    [logits], target = doubles((19, 4, 3)), torch.randint(4, (19, 3))
    options = {"weight": torch.rand(4).double(), "ignore_index": 1, "label_smoothing": 0.1, "reduction": "none"}
    ours = functional.cross_entropy(logits, target, **options)
    assert_same_with_gradients(ours, F.cross_entropy(logits, target, **options), [logits])
    assert "RowsAtATime" in str(ours.grad_fn.next_functions)
    assert torch.autograd.gradgradcheck(lambda x: functional.cross_entropy(x, target[:5], **options), logits[:5])


def test_a_whole_slice_of_classes_ruled_out():
    hidden, weight = doubles((5000, 3), (600, 3))
    bias = torch.zeros(600, dtype=torch.float64).index_fill_(0, torch.arange(550), -torch.inf)
    target = torch.randint(550, 600, (5000,))
    ours = functional.linear_cross_entropy(hidden, weight, bias, target)
    assert_same_with_gradients(ours, F.cross_entropy(F.linear(hidden, weight, bias), target), [hidden, weight])


def test_row_wise_operations():
    inputs = x, residual, weight, bias, input_bias = doubles((2, 3, 5), (2, 3, 5), 5, 5, 5)
    ours = functional.add_layer_norm(
        functional.bias_gelu(x, bias, "tanh"), residual, weight, bias, 0.1, input_bias=input_bias
    )
    theirs = F.layer_norm(F.gelu(x + bias, approximate="tanh") + input_bias + residual, (5,), weight, bias, 0.1)
    assert_same_with_gradients(ours, theirs, inputs)


def test_linear_as_a_convolution(monkeypatch):
    monkeypatch.setattr(importlib.import_module("fusedml.reference.linear"), "_CONVOLUTION_IS_FASTER", True)
    inputs = [torch.randint(-3, 4, shape).float().requires_grad_() for shape in ((4, 256, 256), (256, 256), (256,))]
    results = [linear(*inputs) for linear in (functional.linear, F.linear)]
    assert "Convolution" in str(results[0].grad_fn.next_functions[0][0].next_functions)
    ours, theirs = ((y, torch.autograd.grad(y, inputs, y.sign())) for y in results)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.99, 1.0])
def test_dropout_keeps_the_rate_and_the_mean(p):
    y = functools.partial(dropout, torch.ones(999, 1001), p)
    first = y()
    assert (first == 0).float().mean().item() == pytest.approx(p, abs=0.0015)
    assert first.max().item() == pytest.approx(1 / (1 - p) if p < 1 else 0)
    assert p == 1 or not torch.equal(first, y())


def test_a_sliced_loss_adds_up_its_half_precision_gradient_in_float32(monkeypatch):
    for name in ("_SLICE_ELEMENTS", "_NARROWEST_SLICE"):
        monkeypatch.setattr(importlib.import_module("fusedml.reference.cross_entropy"), name, 8)
    hidden, weight, target = (
        torch.randn(32, 8).bfloat16(),
        (torch.randn(2000, 8) / 4 + 0.5).bfloat16(),
        torch.arange(32),
    )

    def gradient(loss, dtype):
        x = hidden.to(dtype).requires_grad_()
        return torch.autograd.grad(loss(x, weight.to(dtype)), x)[0].double()

    def stock(x, weight):
        return F.cross_entropy(F.linear(x, weight), target)

    ours = gradient(lambda *both: functional.linear_cross_entropy(*both, None, target), torch.bfloat16)
    exact = gradient(stock, torch.float64)
    assert (ours - exact).norm() <= 2 * (gradient(stock, torch.bfloat16) - exact).norm()
