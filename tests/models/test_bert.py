import copy

import pytest
import torch

from fusedml import models, optim
from fusedml.models.bert.neighbour_start import start_on_neighbours
from tests.support.bert import SMALL, padded_batch, some_labels, twins

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM"])
@pytest.mark.parametrize("tied", [True, False])
def test_has_the_keys_and_parameters_of_transformers(name, tied):
    ours, theirs = twins(name, tie_word_embeddings=tied)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("hidden_act", ["gelu", "gelu_new"])
def test_encoder_outputs(hidden_act):
    ours, theirs = twins("BertModel", hidden_act=hidden_act)
    batch = padded_batch()
    real = batch["attention_mask"].bool()
    output, expected = (model(**batch, output_hidden_states=True) for model in (ours, theirs))
    assert list(output) == list(expected)
    torch.testing.assert_close(output.pooler_output, expected.pooler_output, **CLOSE)
    for state, their_state in zip(output["hidden_states"], expected.hidden_states, strict=True):
        torch.testing.assert_close(state[real], their_state[real], **CLOSE)
    assert (output[0][1, 4:] == 0).all()


@pytest.mark.usefixtures("either_backend")
def test_loss_and_gradients_even_with_labels_on_padding():
    ours, theirs = twins("BertForMaskedLM")
    batch = padded_batch()
    labels = some_labels(batch).index_fill(1, torch.tensor(8, device=ours.device), 3)
    output, expected = (model.train()(**batch, labels=labels) for model in (ours, theirs))
    assert output.logits is None
    torch.testing.assert_close(output.loss, expected.loss, **CLOSE)
    (output.loss + expected.loss).backward()
    ours, theirs = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs))
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_given_positions_and_embeddings_without_a_mask():
    ours, theirs = twins("BertForMaskedLM")
    batch = {"inputs_embeds": torch.randn(2, 5, 32), "position_ids": torch.tensor([[15, 16, 17, 18, 19]])}
    batch = {name: tensor.to(ours.device) for name, tensor in batch.items()}
    labels = torch.ones(2, 5, dtype=torch.int64, device=ours.device)
    torch.testing.assert_close(*(model(**batch, labels=labels, return_dict=False) for model in (ours, theirs)), **CLOSE)


def test_twenty_steps_through_the_kernels_follow_transformers(launches):
    ours, theirs = twins("BertForMaskedLM", num_hidden_layers=1)
    optimizer = optim.AdamW(ours.train().parameters(), 3e-3, eps=1e-6, max_grad_norm=1.0)
    their_optimizer = torch.optim.AdamW(theirs.train().parameters(), 3e-3, eps=1e-6)
    batches = [batch | {"labels": some_labels(batch)} for batch in (padded_batch(), padded_batch())]
    losses = []
    for batch in batches * 10:
        losses.append([model(**batch).loss for model in (ours, theirs)])
        sum(losses[-1]).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for each in (optimizer, their_optimizer):
            each.step()
            each.zero_grad()

    torch.testing.assert_close(*zip(*losses, strict=True), **CLOSE)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
    assert losses[-1][0] < losses[1][0] - 1
    kernels = ("embedding_backward", "attention_key_gradient", "logit_gradient", "optimizer_step")
    assert [launches.count(kernel) for kernel in kernels] == [20] * 4


def test_dropout_applies_only_in_training():
    model, _ = twins("BertModel", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    batch = padded_batch()
    assert torch.equal(model(**batch)[0], model(**batch)[0])
    assert not torch.equal(model.train()(**batch)[0], model(**batch)[0])


def test_autocast_and_deepcopy():
    model, _ = twins("BertForMaskedLM")
    batch, clone = padded_batch(), copy.deepcopy(model)
    batch["labels"] = some_labels(batch)
    with torch.autocast(model.device.type, torch.bfloat16):
        output = clone(**batch)
    output.loss.backward()
    assert (output.loss.dtype, output.logits.dtype) == (torch.float32, torch.bfloat16)
    assert output.loss.item() == pytest.approx(model(**batch).loss.item(), rel=0.02)
    assert clone.cls.predictions.decoder.weight is clone.bert.embeddings.word_embeddings.weight


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": None}, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": torch.ones(9).long()}, r"input_ids must be integers of \[batch, length\]"),
        ({"input_ids": torch.ones(1, 21).long()}, "21 tokens long, and the model has 20 positions"),
        ({"attention_mask": torch.ones(4, 1, 9, 9)}, r"attention_mask must have shape \[4, 9\]"),
        ({"labels": torch.ones(4).long()}, r"labels must have shape \[4, 9\]"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_bad_inputs_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        models.BertForMaskedLM(models.BertConfig(**SMALL))(**{"input_ids": torch.ones(4, 9).long()} | changes)


def test_trains_in_the_trainer_of_transformers(tmp_path):
    import transformers

    model, batch = twins("BertForMaskedLM")[0], padded_batch()
    batch["labels"] = batch["input_ids"]
    examples = [{name: value[i].cpu() for name, value in batch.items()} for i in range(4)]
    options = {"max_steps": 5, "learning_rate": 1e-2, "bf16": True, "use_cpu": True, "save_strategy": "no"}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=examples)
    before = trainer.predict(examples)
    trainer.train()
    assert before.predictions.shape == (4, 9, 41)
    assert trainer.predict(examples).metrics["test_loss"] < before.metrics["test_loss"]


def test_presets():
    mini = models.BertConfig.preset("mini")
    assert (mini.num_hidden_layers, mini.hidden_size, mini.num_attention_heads) == (4, 256, 4)
    assert models.BertConfig.preset("base") == models.BertConfig()


def test_started_heads_look_at_their_neighbours_at_every_position(tmp_path):
    import transformers

    model = models.BertForMaskedLM(models.BertConfig.preset("mini", vocab_size=50))
    start_on_neighbours(model, torch.zeros(50), lambda width: torch.randn(50, width))
    model.save_pretrained(tmp_path)
    stock = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path, attn_implementation="eager")
    weights = stock(torch.randint(1, 50, (1, 512)), output_attentions=True).attentions[0][0]
    offsets = (weights.argmax(-1) - torch.arange(512))[:, 2:-2]
    assert [head.unique().tolist() for head in offsets] == [[-1], [1], [-2], [2]]
