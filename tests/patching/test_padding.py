"""When padded rows are skipped, and the options that skip more."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fusedml
from fusedml.modules import blocks
from tests.support.stock import ANYWHERE, RIGHT, batch_for, patched_and_stock, stock_model
from tests.support.twins import CLOSE, assert_twins

REAL, ALL = sum(map(sum, RIGHT)), 28
CLASSIFIER = "BertForSequenceClassification"


@pytest.fixture
def rows(monkeypatch):
    """The number of rows in each feed-forward block that runs fused."""
    seen, post_norm = [], blocks.post_norm

    def count(x, body, *rest):
        seen.extend([x[..., 0].numel()] * isinstance(body, blocks.FeedForward))
        return post_norm(x, body, *rest)

    monkeypatch.setattr(blocks, "post_norm", count)
    return seen


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (CLASSIFIER, REAL),
        ("BertForNextSentencePrediction", REAL),
        ("RobertaForMultipleChoice", REAL),
        ("XLMRobertaForSequenceClassification", REAL),
        ("DistilBertForSequenceClassification", REAL),
        ("ElectraForMultipleChoice", REAL),
        ("BertModel", ALL),
        ("BertForTokenClassification", ALL),
        ("BertForMaskedLM", ALL),
    ],
)
def test_by_default_padding_is_skipped_only_where_nothing_reads_it(name, expected, rows):
    fusedml.patch(stock_model(name))(**batch_for(name))
    assert rows == [expected] * 2


def test_a_classifier_s_base_model_still_returns_every_position():
    batch = batch_for("BertModel")
    assert_twins(*patched_and_stock(CLASSIFIER), lambda model: model.bert(**batch))


def test_a_padded_token_s_id_changes_nothing():
    model, batch = fusedml.patch(stock_model(CLASSIFIER)), batch_for(CLASSIFIER)
    other = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 7)}
    assert torch.equal(model(**batch).logits, model(**other).logits)


class MeanOfAll(nn.Module):
    def forward(self, hidden):
        return hidden.mean(1)


class MeanPooledBert(transformers.BertModel):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.pooler_output = output.last_hidden_state.mean(1)
        return output


def test_a_base_model_or_forward_that_reads_padding_gets_it():
    theirs, batch = stock_model(CLASSIFIER), batch_for(CLASSIFIER)
    theirs.bert = MeanPooledBert(theirs.config).to(theirs.device)
    assert_twins(fusedml.patch(copy.deepcopy(theirs)), theirs, lambda model: model(**batch))

    pair = patched_and_stock(CLASSIFIER)
    for model in pair:
        model.forward = lambda labels, model=model, **inputs: model.bert(**inputs)[0].mean(1)
    assert_twins(*pair, lambda model: model(**batch))


def test_a_head_that_was_changed_to_read_padding_gets_it():
    pair, batch = patched_and_stock(CLASSIFIER), batch_for(CLASSIFIER)
    for model in pair:
        model.bert.pooler = MeanOfAll()
    assert_twins(*pair, lambda model: model(**batch))
    assert "computed, because its bert.pooler has been replaced" in fusedml.explain(pair[0])

    pair, batch = patched_and_stock("ElectraForMultipleChoice", {"summary_type": "mean"}), batch_for("MultipleChoice")
    assert_twins(*pair, lambda model: model(**batch))


@pytest.mark.parametrize(
    "name",
    ["BertModel", "DistilBertModel", "RobertaForMaskedLM", "BertForTokenClassification", "ElectraForPreTraining"],
)
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}, {"return_dict": False}], ids=str)
def test_unpad_skips_padding_and_returns_zeros_there(name, options, rows):
    (ours, theirs), batch = patched_and_stock(name, unpad=True), batch_for(name)
    padding = batch["attention_mask"] == 0

    def zeroed(value):
        if isinstance(value, tuple):
            return tuple(map(zeroed, value))
        per_token = value.shape[:2] == padding.shape
        return value.masked_fill(padding.view(4, 7, *[1] * (value.ndim - 2)), 0) if per_token else value

    def call(model):
        output = model(*batch_as_arguments, **labels, **options)[:]
        return output if model is ours else zeroed(output)

    batch_as_arguments = batch["input_ids"], batch["attention_mask"]
    labels = {key: value for key, value in batch.items() if key == "labels"}
    assert_twins(ours, theirs, call)
    assert rows == [REAL] * 2


@pytest.mark.parametrize("name", ["BertModel", CLASSIFIER, "DistilBertForSequenceClassification"])
def test_unpad_refuses_a_batch_whose_pooled_token_is_padding(name):
    with pytest.raises(ValueError, match="its first token is padding"):
        fusedml.patch(stock_model(name), unpad=True)(**batch_for(name, ANYWHERE))


def test_unpad_refuses_labels_on_padding_and_stays_right_if_its_hook_is_bypassed():
    (ours, theirs), batch = patched_and_stock("BertForMaskedLM", unpad=True), batch_for("BertForMaskedLM")
    batch["labels"] = batch["input_ids"]
    with pytest.raises(ValueError, match="padding has labels"):
        ours(**batch)
    assert_twins(ours, theirs, lambda model: model.forward(**batch))


def test_unpad_changes_nothing_in_an_image_model():
    batch = batch_for("ViTModel")
    assert_twins(*patched_and_stock("ViTModel", unpad=True), lambda model: model(**batch))


def test_unpad_under_compile():
    (ours, theirs), batch = patched_and_stock("BertModel", unpad=True), batch_for("BertModel")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    expected = theirs(**batch).last_hidden_state * batch["attention_mask"][..., None]
    torch.testing.assert_close(compiled(**batch).last_hidden_state, expected, **CLOSE)
    if not expected.is_cuda:  # where it would be a device assert
        with pytest.raises(RuntimeError, match="unpad=True would change"):
            compiled(**batch_for("BertModel", ANYWHERE))


def test_unpad_refuses_a_mask_that_does_more_than_hide_padding():
    batch = batch_for("BertModel")
    batch["attention_mask"] = batch["attention_mask"].bool()[:, None, None].expand(4, 1, 7, 7).tril()
    with pytest.raises(ValueError, match="hides padding and does nothing else"):
        fusedml.patch(stock_model("BertModel"), unpad=True)(**batch)


class Tagger(transformers.BertForTokenClassification):
    pass


def sharing_with_question_answering():
    models = nn.ModuleList([stock_model(CLASSIFIER), stock_model("BertForQuestionAnswering")])
    models[1].bert = models[0].bert
    return models


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: stock_model("BertForQuestionAnswering"), {"unpad": True}, "reads all positions together"),
        (lambda: stock_model("BertLMHeadModel", is_decoder=True), {"unpad": True}, "is a decoder"),
        (sharing_with_question_answering, {"unpad": True}, "reads all positions together"),
        (lambda: Tagger(stock_model("BertModel").config), {"unpad": True}, "Tagger, which is a subclass"),
        (lambda: nn.Sequential(nn.LayerNorm(2)), {"unpad": True}, "Sequential has none"),
        (lambda: stock_model(CLASSIFIER), {"loss_only": True}, "needs one of transformers' own masked-LM classes"),
    ],
)
def test_an_option_that_cannot_be_kept_is_refused_before_anything_changes(make, options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        fusedml.patch(model, **options)
    assert "Fused" not in fusedml.explain(model)


@pytest.mark.parametrize(
    "name",
    ["BertForMaskedLM", "BertForPreTraining", "RobertaForMaskedLM", "DistilBertForMaskedLM", "ElectraForMaskedLM"],
)
def test_loss_only_runs_the_head_on_labelled_positions_while_training(name):
    (ours, theirs), batch = patched_and_stock(name, loss_only=True), batch_for(name, ANYWHERE)
    batch["labels"][1, 0] = 5  # on padding
    shapes = []
    ours.get_output_embeddings().register_forward_hook(lambda _, args, output: shapes.append(output.shape[:2]))
    assert_twins(ours, theirs, lambda model: model(**batch).loss)
    assert shapes[0].numel() < (batch["labels"] != -100).sum() + 8
    assert not {"logits", "prediction_logits"} & ours(**batch).keys()
    assert all(value.ndim < 3 for value in ours(**batch, return_dict=False))
    assert_twins(ours, theirs, lambda model: model.eval()(**batch))


def test_loss_only_keeps_the_logits_of_a_call_that_gives_no_loss():
    batch = batch_for("BertForPreTraining")
    del batch["next_sentence_label"]
    assert_twins(*patched_and_stock("BertForPreTraining", loss_only=True), lambda model: model(**batch))


def test_loss_only_leaves_positional_arguments_where_hooks_expect_them():
    pair, batch, seen = patched_and_stock("DistilBertForMaskedLM", loss_only=True), batch_for("MaskedLM"), []
    pair[0].register_forward_hook(lambda _, args, output: seen.append(args[0]))
    assert_twins(*pair, lambda model: model(batch["input_ids"], batch["attention_mask"], None, batch["labels"]).loss)
    assert seen[0] is batch["input_ids"]


@pytest.fixture
def _picking(monkeypatch):
    monkeypatch.setattr("fusedml.patching.padding._FEWEST_TO_PICK", {})


@pytest.mark.usefixtures("_picking", "either_backend")
@pytest.mark.parametrize("name", [CLASSIFIER, "RobertaForMultipleChoice", "DistilBertForSequenceClassification"])
@pytest.mark.parametrize("mask", [RIGHT, ANYWHERE, [[1] * 7] * 4], ids=["right", "anywhere", "no padding"])
def test_a_classifier_s_last_layer_runs_on_first_tokens_alone(name, mask, rows):
    batch = batch_for(name, mask)
    assert_twins(*patched_and_stock(name), lambda model: model(**batch))
    assert rows[-1] == 4 < rows[0]


@pytest.mark.usefixtures("_picking")
@pytest.mark.parametrize("name", ["BertForMaskedLM", "BertForPreTraining"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_loss_only_runs_the_last_layer_on_labelled_tokens_alone(name, checkpointing, rows):
    pair, batch = patched_and_stock(name, loss_only=True), batch_for(name, ANYWHERE)
    for model in pair * checkpointing:
        model.gradient_checkpointing_enable()
    assert_twins(*pair, lambda model: model(**batch).loss)
    read = batch["labels"] != -100
    read[:, 0] |= name == "BertForPreTraining"
    assert rows[1] == read.sum()


@pytest.mark.usefixtures("_picking")
@pytest.mark.parametrize("change", ["repeated layer", "causal", "hidden states", "frozen key", "compiled layers"])
def test_picking_rows_changes_no_result(change):
    pair, batch = patched_and_stock(CLASSIFIER), batch_for(CLASSIFIER, [[1] * 7] * 4)
    options = {"causal": {"is_causal": True}, "hidden states": {"output_hidden_states": True}}.get(change, {})
    for model in pair:
        layers = model.bert.encoder.layer
        if change == "repeated layer":
            layers[0] = layers[1]
        if change == "frozen key":
            layers[1].attention.self.key.weight.requires_grad_(False)
        for layer in layers if change == "compiled layers" else ():
            layer.compile(backend="eager")
    assert_twins(*pair, lambda model: model(**batch, **options))
