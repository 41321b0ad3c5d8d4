"""Each task head beside transformers'."""

import pytest
import torch
import transformers

from fusedml import models
from tests.support import DEVICE
from tests.support.bert import padded_batch, some_labels, twins
from tests.support.twins import CLOSE, assert_twins

CLASSIFIER = "BertForSequenceClassification"
HEADS = [CLASSIFIER, "BertForTokenClassification", "BertForQuestionAnswering", "BertForPreTraining"]


def labels_for(name, batch):
    each = torch.tensor([0, 1, 1, 0], device=DEVICE)
    return {
        CLASSIFIER: {"labels": each},
        "BertForTokenClassification": {"labels": some_labels(batch).clamp(max=1)},
        "BertForQuestionAnswering": {"start_positions": 3 * each, "end_positions": 4 + 9 * each[:, None]},
        "BertForPreTraining": {"labels": some_labels(batch), "next_sentence_label": each},
    }[name]


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("name", HEADS)
def test_loss_and_gradients(name):
    pair, batch = twins(name), padded_batch()
    labels = labels_for(name, batch)
    assert_twins(*(model.train() for model in pair), lambda model: model(**batch, **labels).loss)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}, {"attention_mask": None}], ids=str)
def test_outputs(name, options):
    batch = padded_batch()
    real = batch["attention_mask"].bool()
    arguments = batch | labels_for(name, batch) | options
    ours, theirs = (model(**arguments) for model in twins(name))
    assert list(ours) == list(theirs)
    for field, value in ours.items():
        values = (value[-1], theirs[field][-1]) if field == "hidden_states" else (value, theirs[field])
        torch.testing.assert_close(*(each[real] if each.ndim == 3 else each for each in values), **CLOSE)


@pytest.mark.parametrize(
    ("changes", "labels"),
    [
        ({"num_labels": 1}, [0.5, 1.0, -2.0, 0.0]),
        ({"num_labels": 2, "problem_type": "regression"}, [[0.5, 1.0]] * 4),
        ({"num_labels": 3}, [[0.0, 1.0, 1.0]] * 4),
    ],
    ids=["regression", "two targets", "several labels"],
)
def test_other_kinds_of_problem(changes, labels):
    batch = padded_batch() | {"labels": torch.tensor(labels, device=DEVICE)}
    assert_twins(*twins(CLASSIFIER, **changes), lambda model: dict(model(**batch)))


@pytest.mark.parametrize("name", HEADS)
def test_folders_go_both_ways(name, tmp_path):
    ours, theirs = twins(name, id2label={0: "no", 1: "yes"})
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    for loaded in (
        getattr(transformers, name).from_pretrained(tmp_path / "ours"),
        getattr(models, name).from_pretrained(tmp_path / "theirs"),
    ):
        torch.testing.assert_close(loaded.to(DEVICE).state_dict(), theirs.state_dict(), rtol=0, atol=0)
        assert (loaded.config.id2label, loaded.config.label2id) == ({0: "no", 1: "yes"}, {"no": 0, "yes": 1})


def test_a_missing_head_starts_random_with_a_warning_and_a_resized_one_is_refused(tmp_path):
    twins("BertForMaskedLM")[0].save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="has no bert.pooler, classifier"):
        model = models.BertForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    assert model.classifier.weight.shape == (5, 32)
    assert model.classifier.weight.std().item() == pytest.approx(0.02, rel=0.3)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"classifier.weight as \[5, 32\]"):
        models.BertForSequenceClassification.from_pretrained(tmp_path, num_labels=3)


def test_the_labels_names_or_number_whichever_is_set_last():
    config = models.BertConfig.from_dict({"id2label": {"0": "a", "1": "b"}, "num_labels": 3})
    assert config.label_names == ["LABEL_0", "LABEL_1", "LABEL_2"]
    config.id2label = {1: "b", 0: "a"}
    assert (config.label_names, config.num_labels) == (["a", "b"], 2)
    config.num_labels = 5
    assert len(config.label_names) == 5


@pytest.mark.hub
def test_a_real_tagger():
    name = "dslim/bert-base-NER"
    batch = transformers.AutoTokenizer.from_pretrained(name)("Ada lives in London.", return_tensors="pt")
    ours, theirs = (each.BertForTokenClassification.from_pretrained(name) for each in (models, transformers))
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)
    assert ours.config.id2label == theirs.config.id2label
