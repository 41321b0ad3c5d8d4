import functools
from itertools import islice

import pytest
import torch

import fusedml
from fusedml.models import BertConfig, BertForMaskedLM
from fusedml.training.graph import leaving_unchanged
from fusedml.training.masking import Masker
from fusedml.training.objective import training_loss
from fusedml.training.trainer import Trainer, warmup_then_decay
from tests.support import DEVICE
from tests.support.bert import SMALL
from tests.support.launches import recorded_launches
from tests.support.text import story_batches


@pytest.fixture
def make_trainer(tmp_path):
    tokenizer, batches = story_batches(tmp_path)

    def make(device=DEVICE, dropout=0.1, lr=1e-2, dtype=torch.float32):
        torch.manual_seed(0)
        rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        config = BertConfig(**SMALL | rates | {"vocab_size": tokenizer.get_vocab_size()})
        model = BertForMaskedLM(config).to(device, dtype)
        loss = functools.partial(training_loss, model, batches, Masker(tokenizer, model.device))
        return Trainer(model, loss, lr, steps=20), batches.shuffled(0)

    return make


def losses_of(trainer, batches, steps):
    losses = []
    for batch in islice(batches, steps):
        trainer.step(batch)
        losses.append(trainer.mean_loss())
    return losses


def test_the_step_reads_nothing_back(make_trainer):
    """A meta tensor has no values, so any read raises."""
    with fusedml.use_backend("triton"), recorded_launches(skip=True) as launched:
        trainer, batches = make_trainer("meta", dtype=torch.bfloat16)
        trainer.step(next(batches))
    assert launched[0] == "embedding_forward"
    assert launched[-3:] == ["block_norm", "adamw", "adamw"]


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
    rehearsed = next(make_trainer("cpu")[1])
    trainer, batches = make_trainer("cpu")
    trainer._lr.fill_(0.1)
    with leaving_unchanged(trainer.state()):
        trainer.run_eagerly(rehearsed)
    assert losses_of(trainer, batches, 3) == expected


def test_a_batch_with_no_targets_stays_finite(make_trainer, launches):
    trainer, batches = make_trainer()
    batch = next(batches)
    batch[:64] = 1  # [UNK]
    trainer.step(batch)
    assert trainer.mean_loss() == 0
    assert all(tensor.isfinite().all() for tensor in trainer.state())


def test_the_schedule():
    assert [warmup_then_decay(step, 20) for step in (0, 1, 2, 11, 19)] == [0.5, 1, 1, 0.5, 1 / 18]
    assert warmup_then_decay(0, 1) == 1


@pytest.mark.gpu
def test_the_graph_gives_the_losses_and_weights_of_eager_steps(make_trainer):
    """Equality needs capture to leave no trace, and each replay to see its batch, rate and random state."""
    trainer, batches = make_trainer()
    replayed = losses_of(trainer, batches, 20)
    assert trainer._replay is not None
    eager, batches = make_trainer()
    eager._graphed = False
    assert losses_of(eager, batches, 20) == replayed
    torch.testing.assert_close(trainer.state(), eager.state(), rtol=0, atol=0)


@pytest.mark.gpu
def test_each_replay_draws_new_masks(make_trainer):
    trainer, batches = make_trainer(lr=0.0)
    assert len(set(losses_of(trainer, [next(batches)] * 4, 4))) == 4


@pytest.mark.gpu
def test_a_replay_never_waits_for_the_device(make_trainer):
    trainer, batches = make_trainer()
    trainer.step(next(batches))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(next(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.steps_taken == 2
