import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedml
from fusedml import modules
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.twins import CLOSE, assert_twins

pytestmark = pytest.mark.usefixtures("launches")


def twins(name, **options):
    theirs = getattr(nn, name)(3, 5, **options, device=DEVICE)
    return fusedml.patch(copy.deepcopy(theirs)), theirs


def call_of(layer, form, with_states):
    x = randn(4, 3) if form == "unbatched" else randn(*((2, 4) if layer.batch_first else (4, 2)), 3)
    leading = layer.num_layers * (1 + layer.bidirectional), *(() if form == "unbatched" else (2,))
    h, c = randn(*leading, layer.proj_size or 5), randn(*leading, 5)

    def call(layer):
        given = x if form != "packed" else pack_padded_sequence(x, [2, 4], layer.batch_first, enforce_sorted=False)
        output, last = layer(given, None if not with_states else (h, c) if layer.mode == "LSTM" else h)
        return (list(output) if isinstance(output, PackedSequence) else output), last

    return call


OPTIONS = [
    ("LSTM", {}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2, "bias": False}),
    ("LSTM", {"bidirectional": True, "proj_size": 2, "batch_first": True}),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("RNN", {"num_layers": 2, "nonlinearity": "relu", "bias": False}),
]


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("form", "with_states"), [("dense", True), ("packed", True), ("packed", False), ("unbatched", True)]
)
def test_outputs_states_and_gradients(name, options, form, with_states, launches):
    ours, theirs = twins(name, **options)
    call = call_of(theirs, form, with_states)
    assert_twins(ours, theirs, call)
    assert launches.count("recurrence_forward") == launches.count("recurrence_backward") == theirs.num_layers

    # With a rate too small to drop anything, the reference's own loop runs.
    ours.recurrent_dropout = 1e-9
    with fusedml.use_backend("reference"):
        assert_twins(ours, theirs, call)


def test_dropout_is_between_layers_and_only_in_training():
    ours, theirs = twins("GRU", num_layers=2, dropout=1.0)
    call = call_of(theirs, "dense", False)
    assert_twins(ours, theirs, call)
    ours.recurrent_dropout = 0.5
    with torch.backends.cudnn.flags(enabled=False):  # which has no backward in eval mode
        assert_twins(ours.eval(), theirs.eval(), call)


def test_autocast():
    (ours, theirs), x = twins("LSTM", num_layers=2), randn(4, 2, 3)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        output, states = ours(x, (randn(2, 2, 5) * 0,) * 2)
    output.sum().backward()
    assert {each.dtype for each in (output, *states)} == {torch.bfloat16}
    assert ours.weight_hh_l0.grad.dtype == torch.float32
    torch.testing.assert_close(output.float(), theirs(x)[0], rtol=0, atol=0.01)


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize(
    ("x", "h"),
    [
        ((4, 2, 9), None),
        ((4,), None),
        ((0, 2, 3), None),
        ((4, 2, 3), (1, 3, 5)),
        ((4, 2, 3), (2, 5)),
        ((4, 3), (1, 1, 5)),
    ],
    ids=str,
)
def test_mistakes_raise_as_in_torch(name, x, h):
    errors = []
    for layer in twins(name):
        with pytest.raises((RuntimeError, ValueError)) as error:
            layer(randn(*x), h and ((randn(*h),) * 2 if name == "LSTM" else randn(*h)))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def test_patching_copying_and_weight_norm():
    ours, theirs = twins("LSTM")
    assert "one kernel for each layer" in fusedml.explain(ours)
    call = call_of(theirs, "dense", False)
    torch.testing.assert_close(call(pickle.loads(pickle.dumps(ours))), call(theirs), **CLOSE)
    assert type(fusedml.unpatch(copy.deepcopy(ours))) is nn.LSTM
    for layer in (ours, theirs):
        nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
    assert_twins(ours, theirs, call)


def test_its_own_argument():
    assert repr(modules.RNN(3, 5, 2, "relu", recurrent_dropout=0.2)) == "RNN(3, 5, num_layers=2, recurrent_dropout=0.2)"
    with pytest.raises(ValueError, match="recurrent_dropout must be between 0 and 1"):
        modules.LSTM(3, 5, recurrent_dropout=2)
