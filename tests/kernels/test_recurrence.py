"""The recurrent kernels, beside torch's own layers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import PackedSequence

import fusedml
from fusedml import functional, modules
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, output_and_gradients, randn
from tests.support.teams import teams_of_several

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("recurrence_forward", "recurrence_backward")
CELLS = {"lstm": ("LSTM", {}), "gru": ("GRU", {}), "tanh": ("RNN", {}), "relu": ("RNN", {"nonlinearity": "relu"})}


def check(cell, lengths, units, dtype=torch.float32, **options):
    name, settings = CELLS[cell]
    theirs = getattr(nn, name)(3, units, bidirectional=True, device=DEVICE, **settings, **options)
    batch_sizes = (torch.arange(max(lengths))[:, None] < torch.tensor(lengths)).sum(1)
    inputs = {name: param.detach().to(dtype) for name, param in theirs.named_parameters()}
    inputs |= {
        "x": randn(sum(lengths), 3, dtype=dtype),
        "h": randn(2, len(lengths), theirs.proj_size or units, dtype=dtype),
    }
    inputs["c"] = randn(2, len(lengths), units, dtype=dtype) if cell == "lstm" else None

    def calling(layer):
        def run(x, h, c, **weights):
            y, last = functional_call(layer, weights, (PackedSequence(x, batch_sizes), h if c is None else (h, c)))
            return torch.cat([each.flatten() for each in (y.data, *last)])

        return run

    assert_accurate(calling(fusedml.patch(copy.deepcopy(theirs))), inputs, KERNELS, calling(theirs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cell", CELLS)
def test_accuracy(cell, dtype, launches):
    check(cell, [5, 5, 2, 1], 19, dtype)
    assert launches == list(KERNELS)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_several_tiles_of_sequences_units_and_depth(cell):
    check(cell, [3] * 3 + [2] * 14 + [1] * 2, 70)


@given(
    cell=st.sampled_from(list(CELLS)),
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=4),
    units=st.integers(1, 20),
    bias=st.booleans(),
)
def test_any_size(cell, lengths, units, bias):
    check(cell, sorted(lengths, reverse=True), units, torch.float16, bias=bias)


@pytest.mark.parametrize(("cell", "multiprocessors"), [("lstm", 6), ("gru", 4), ("tanh", 5)])
def test_programs_that_share_the_units_wait_for_each_other(cell, multiprocessors):
    with nullcontext() if ON_GPU else teams_of_several(multiprocessors):
        check(cell, [3, 2, 1], 300 if ON_GPU else 40)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_projection(dtype):
    check("lstm", [4, 3, 1], 9, dtype, proj_size=4)


def test_the_cell_state_is_float32():
    """In bfloat16, 256 + 1 is 256."""
    lstm = modules.LSTM(1, 1, device=DEVICE, dtype=torch.bfloat16).requires_grad_(False)
    for name, param in lstm.named_parameters():
        param.fill_(20 * (name == "bias_ih_l0"))
    zeros = torch.zeros(8, 1, 1, device=DEVICE, dtype=torch.bfloat16)
    assert lstm(zeros, (zeros[:1], zeros[:1] + 256))[1][1].item() == 264


def test_small_values_keep_their_digits():
    rnn, x = modules.RNN(3, 4, bias=False, device=DEVICE), randn(3, 2, 3, scale=1e-6)
    torch.testing.assert_close(rnn(x)[0], nn.RNN.forward(rnn, x)[0], rtol=1e-4, atol=1e-11)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_recurrent_dropout_keeps_one_mask_for_a_whole_sequence(cell):
    gates, p = 4 if cell == "lstm" else 3, 0.4
    inputs = {
        "x": randn(4, 3, 2),
        "h_0": randn(1, 3, 9),
        "weight_ih": randn(gates * 9, 2),
        "weight_hh": randn(gates * 9, 9),
    }
    torch.manual_seed(1)
    mask = torch.nn.functional.dropout(torch.ones(3, 9, device=DEVICE), p)
    assert len(mask.unique(dim=0)) == 3

    def ours(x, h_0, **weights):
        return functional.recurrent_layer(
            cell, x, [functional.RecurrentWeights(**weights)], h_0, recurrent_dropout_p=p
        )[0]

    def plain(x, h_0, weight_ih, weight_hh):
        """Masking h is masking the weight's columns, for one sequence at a time."""
        layer, outputs = getattr(nn, CELLS[cell][0])(2, 9, bias=False), []
        for index in range(3):
            weights, h = {"weight_ih_l0": weight_ih, "weight_hh_l0": weight_hh * mask[index]}, h_0[:, index]
            outputs.append(functional_call(layer, weights, (x[:, index], (h, 0 * h) if cell == "lstm" else h))[0])
        return torch.stack(outputs, dim=1)

    expected, grad = output_and_gradients(plain, inputs)
    for backend in ("triton", "reference"):
        with fusedml.use_backend(backend):
            torch.testing.assert_close(output_and_gradients(ours, inputs, grad)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sizes", [[2, 3], [3, 1], [5, 0], []])
def test_batch_sizes_that_do_not_describe_the_rows_are_refused(sizes, launches):
    weights = functional.RecurrentWeights(randn(4, 2), randn(4, 4))
    with pytest.raises(ValueError, match="batch_sizes must"):
        functional.recurrent_layer("tanh", randn(5, 2), [weights], batch_sizes=torch.tensor(sizes, dtype=torch.int64))
    assert not launches
