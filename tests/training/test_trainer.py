from itertools import count, islice

import numpy as np
import pytest
import torch
from torch import nn

import fusedml
from fusedml.models import BertConfig, BertForMaskedLM, BertForPreTraining
from fusedml.training.batches import Sharing
from fusedml.training.graph import Captured, leaving_unchanged
from fusedml.training.trainer import Trainer, warmup_then_decay
from tests.support import DEVICE
from tests.support.bert import SMALL
from tests.support.launches import recorded_launches
from tests.support.text import story_objective


@pytest.fixture
def make_trainer(tmp_path):
    """Returns a trainer, and the arguments of each of its steps."""

    def make(device=DEVICE, dropout=0.1, lr=1e-2, dtype=torch.float32, parts=1, kind=BertForMaskedLM):
        torch.manual_seed(0)
        rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        _, text = story_objective(
            tmp_path,
            lambda size: kind(BertConfig(**SMALL | rates | {"vocab_size": size})).to(device),
            sharing=Sharing(parts, range(parts), fixed_shapes=True),
        )

        def steps():
            for step, batch in zip(count(), text.batches.shuffled(0)):
                inputs, counts = zip(*(text.encode(part, 0, step) for part in batch.parts), strict=True)
                yield inputs, np.sum(counts, 0).tolist()

        return Trainer(text.model, text.losses, lr, 20, dtype, terms=text.terms, in_parts=parts > 1), steps()

    return make


def losses_of(trainer, batches, steps):
    losses = []
    for batch in islice(batches, steps):
        trainer.step(*batch)
        losses.append(trainer.mean_loss())
    return losses


@pytest.mark.parametrize(
    ("dtype", "parts", "kind"), [(torch.bfloat16, 1, BertForMaskedLM), (torch.float16, 2, BertForPreTraining)]
)
def test_the_step_reads_nothing_back(make_trainer, dtype, parts, kind):
    """A meta tensor has no values, so any read raises."""
    with fusedml.use_backend("triton"), recorded_launches(skip=True) as launched:
        trainer, batches = make_trainer("meta", dtype=dtype, parts=parts, kind=kind)
        trainer.step(*next(batches))
    assert launched[0] == "embedding_forward"
    assert launched[-3:] == ["block_norm", "optimizer_step", "optimizer_step"]


def test_a_run_through_the_kernels_repeats_bit_for_bit(make_trainer, launches):
    states = []
    for _ in range(2):
        trainer, batches = make_trainer(dtype=torch.bfloat16)
        losses_of(trainer, batches, 2)
        states.append(trainer.state())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert "attention_key_gradient" in launches


def test_rehearsing_a_step_leaves_no_trace(make_trainer):
    expected = losses_of(*make_trainer("cpu"), 3)
    rehearsed = next(make_trainer("cpu")[1])[0][0]
    trainer, batches = make_trainer("cpu")
    trainer._lr.fill_(0.1)
    trainer._term_weights.fill_(1)
    with leaving_unchanged(list(trainer.state().values())):
        trainer.run_eagerly(*rehearsed)
    assert losses_of(trainer, batches, 3) == expected


def test_a_batch_with_no_targets_stays_finite(make_trainer, launches):
    trainer, batches = make_trainer()
    [inputs], _ = next(batches)
    inputs[-1][:] = -100
    trainer.step([inputs], [0])
    assert trainer.mean_loss() == 0
    assert all(tensor.isfinite().all() for tensor in trainer.state().values())


def test_each_label_weighs_the_same_whichever_part_it_is_in():
    model = nn.Linear(1, 1).to(DEVICE)
    trainer = Trainer(model, lambda x: (x + 0 * model.bias).sum()[None], 0.1, 5, torch.float32, in_parts=True)
    trainer.step([[torch.tensor([2.0, 0, 0])], [torch.tensor([4.0, 4, 4])]], [4])
    assert trainer.mean_loss() == 3.5


def test_accumulated_parts_train_as_one_batch(make_trainer):
    whole, in_parts = (make_trainer(dropout=0.0, parts=parts) for parts in (1, 3))
    assert losses_of(*in_parts, 5) == pytest.approx(losses_of(*whole, 5), rel=1e-5)


def test_half_precision_starts_from_the_exact_weights(make_trainer):
    exact, half = (make_trainer(dtype=dtype)[0] for dtype in (torch.float32, torch.bfloat16))
    half.finish()
    torch.testing.assert_close(half._model.state_dict(), exact._model.state_dict(), rtol=0, atol=0)


def test_float16_skips_a_step_that_overflows_and_then_learns(make_trainer):
    trainer, batches = make_trainer(dropout=0.0, dtype=torch.float16)
    trainer.state()["loss_scale"].fill_(2.0**30)
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    losses_of(trainer, batches, 1)
    torch.testing.assert_close(trainer.state(), before | {"loss_scale": before["loss_scale"] / 2}, rtol=0, atol=0)

    trainer, batches = make_trainer(dropout=0.0, dtype=torch.float16)
    trainer.state()["loss_scale"].fill_(1024)
    trainer.state()["calm_steps"].fill_(995)
    assert losses_of(trainer, batches, 8) == pytest.approx(losses_of(*make_trainer(dropout=0.0), 8), rel=0.02)
    assert trainer.state()["loss_scale"] == 2048


def test_the_schedule():
    assert [warmup_then_decay(step, 20) for step in (0, 1, 2, 11, 19)] == [0.5, 1, 1, 0.5, 1 / 18]
    assert warmup_then_decay(0, 1) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.bfloat16}, {"dtype": torch.float16, "parts": 2, "kind": BertForPreTraining}],
    ids=str,
)
def test_the_graph_gives_the_losses_and_weights_of_eager_steps(make_trainer, options, monkeypatch):
    """Equality needs capture to leave no trace, and each replay to see its batch, rate and random state."""
    trainer, batches = make_trainer(**options)
    replayed = losses_of(trainer, batches, 20)
    assert isinstance(trainer._stages[0], Captured)
    monkeypatch.setattr("fusedml.training.trainer.uses_graphs", lambda _: False)
    eager, batches = make_trainer(**options)
    assert losses_of(eager, batches, 20) == replayed
    torch.testing.assert_close(trainer.state(), eager.state(), rtol=0, atol=0)


@pytest.mark.gpu
def test_each_replay_draws_new_masks(make_trainer):
    trainer, batches = make_trainer(lr=0.0)
    assert len(set(losses_of(trainer, [next(batches)] * 4, 4))) == 4


@pytest.mark.gpu
def test_a_replay_never_waits_for_the_device(make_trainer):
    trainer, batches = make_trainer()
    trainer.step(*next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(*next(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.steps_taken == 2
