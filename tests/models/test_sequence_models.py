"""The Transformer, the LSTM encoder-decoder and the bidirectional language model, beside plain PyTorch."""

import pytest
import torch

from benchmarks import twins
from fusedml import models
from fusedml.models.decoding import decode
from tests.support import DEVICE
from tests.support.twins import CLOSE, assert_twins, perturbed

SOURCE = torch.tensor([[3, 4, 5, 0, 0], [6, 7, 8, 9, 3], [4, 0, 0, 0, 0]], device=DEVICE)
TARGET = torch.tensor([[1, 5, 6, 2], [1, 2, 0, 0], [1, 9, 2, 0]], device=DEVICE)
LENGTHS = torch.tensor([3, 5, 1])
PAIRS = {
    "transformer": lambda: (
        models.Seq2SeqTransformer(10, 10, 16, 2, 2, 24, 0.0),
        twins.Transformer(10, 16, 2, 2, 24, 0.0),
    ),
    "lstm": lambda: (models.LSTMSeq2Seq(10, 10, 8, 2, 0.0), twins.Luong(10, 8, 2)),
    "elmo": lambda: (models.BidirectionalLM(10, 6, 2, 0.0), twins.Elmo(10, 6, 2)),
}


def pair(name):
    ours, theirs = PAIRS[name]()
    theirs.load_state_dict(perturbed(ours).state_dict())
    return ours.to(DEVICE), theirs.to(DEVICE)


@pytest.mark.parametrize(
    ("name", "second", "kernels"),
    [
        ("transformer", TARGET, {"attention_key_gradient", "layer_norm_backward"}),
        ("lstm", TARGET, {"attention_key_gradient", "recurrence_backward"}),
        ("elmo", LENGTHS, {"recurrence_backward"}),
    ],
)
def test_loss_and_gradients(name, second, kernels, launches):
    assert_twins(*pair(name), lambda model: model.loss(SOURCE, second))
    assert kernels | {"logit_gradient"} <= set(launches)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_generating_picks_what_the_logits_favour(name):
    model = pair(name)[0].eval()
    written = model.generate(SOURCE, 1, 99, 4)
    assert written.shape == (3, 5)
    assert torch.equal(model(SOURCE, written[:, :-1]).argmax(2), written[:, 1:])
    assert torch.equal(model.generate(SOURCE[:1, :3], 1, 99, 4), written[:1])


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("name", ["transformer", "lstm"])
def test_a_token_at_a_time_gives_the_whole_pass(name):
    model, state = pair(name)[0].eval(), None
    encoded = model.encode(SOURCE)
    for length, whole in enumerate(model.decode(TARGET, encoded).unbind(1), 1):
        hidden, state = model.decode_last(TARGET[:, :length], encoded, state)
        assert state is not None
        torch.testing.assert_close(hidden, whole, **CLOSE)


@pytest.mark.parametrize(("name", "second"), [("transformer", TARGET), ("lstm", TARGET), ("elmo", LENGTHS)])
def test_the_loss_calls_a_hooked_output_layer(name, second):
    twins = pair(name)
    for model in twins:
        model.output.register_forward_hook(lambda module, args, logits: 3 * logits)
    assert_twins(*twins, lambda model: model.loss(SOURCE, second))


def test_generating_calls_a_hooked_layer():
    model, calls = pair("transformer")[0].eval(), []
    written = model.generate(SOURCE, 1, 99, 4)
    model.transformer.decoder.layers[1].multihead_attn.register_forward_hook(lambda *_: calls.append(1))
    assert torch.equal(model.generate(SOURCE, 1, 99, 4), written)
    assert len(calls) == 4


@pytest.mark.usefixtures("either_backend")
def test_the_attention_map_and_the_contextual_embeddings():
    ours, theirs = pair("lstm")
    torch.testing.assert_close(ours.attention_map(SOURCE, TARGET), theirs.attend(SOURCE, TARGET)[0], **CLOSE)
    assert_twins(*pair("elmo"), lambda model: model(SOURCE, LENGTHS))


@pytest.mark.usefixtures("either_backend")
def test_neither_direction_sees_its_own_target():
    model, changed = pair("elmo")[0], SOURCE.clone()
    changed[1, 2] = 1
    rightward, leftward = (model(SOURCE, LENGTHS) != model(changed, LENGTHS))[1].chunk(2, dim=1)
    # Token 2 is predicted from position 1 going right, and from position 3 going left.
    assert rightward.any(1).tolist() == [False, False, True, True, True]
    assert leftward.any(1).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("every", [1, 8])
def test_decoding_pads_after_the_end_and_stops(every, monkeypatch):
    monkeypatch.setattr("fusedml.models.decoding._STEPS_BETWEEN_CHECKS", {"cpu": every})

    def counting_up(tokens, _):
        return torch.eye(6)[(tokens[:, -1] + 1) % 6], None

    prompt = torch.tensor([[1], [3]])
    assert decode(counting_up, prompt, 20, end_id=4, pad_id=0).tolist() == [[1, 2, 3, 4], [3, 4, 0, 0]]
    assert decode(counting_up, prompt, 2, end_id=4).tolist() == [[1, 2, 3], [3, 4, 4]]


def test_sampling_follows_the_temperature_and_top_k():
    logits = torch.tensor([1.0, 4, 0.5, 16]).log().expand(4000, 4)
    drawn = decode(lambda *_: (logits, None), torch.zeros(4000, 1).long(), 1, temperature=2, top_k=3)[:, 1]
    assert (drawn.bincount() / 4000).tolist() == pytest.approx([1 / 7, 2 / 7, 0, 4 / 7], abs=0.025)
