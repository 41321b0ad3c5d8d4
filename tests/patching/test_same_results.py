"""By default, every value that a patched model returns is the stock model's."""

import copy
import importlib

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedml
from fusedml.patching.families import FAMILIES
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.stock import ANYWHERE, RIGHT, batch_for, patched_and_stock, stock_model
from tests.support.twins import CLOSE, assert_twins, perturbed

EVERY_MODEL = [
    name
    for family in FAMILIES.values()
    for name in importlib.import_module(family.module).__all__
    if ("For" in name or name.endswith("Model")) and not name.endswith(("PreTrainedModel", "CausalLM", "LMHeadModel"))
]
BASE_MODELS = [name for name in EVERY_MODEL if name.endswith("Model")]


@pytest.mark.parametrize("name", EVERY_MODEL)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_every_head_on_any_padding(name, attention):
    ours, theirs = patched_and_stock(name, {"attn_implementation": attention})
    assert "2 x" in fusedml.explain(ours).split("Fused:")[1].split("Left")[0]
    for mask in (RIGHT, ANYWHERE, [*ANYWHERE[:3], RIGHT[1]], [RIGHT[0]] * 4):
        batch = batch_for(name, mask)
        assert_twins(ours, theirs, lambda model, batch=batch: model(**batch))


@pytest.mark.parametrize("name", [*BASE_MODELS, "BertForSequenceClassification"])
def test_through_the_kernels(name, launches):
    batch = batch_for(name, ANYWHERE)
    assert_twins(*patched_and_stock(name, {"num_hidden_layers": 1}), lambda model: model(**batch))
    assert [launches.count(kernel) for kernel in ("attention_key_gradient", "bias_activation_backward")] == [1, 1]


@pytest.mark.parametrize("name", [*BASE_MODELS, "RobertaForSequenceClassification"])
def test_hidden_states_and_attentions_on_request(name):
    pair, batch = patched_and_stock(name, {"attn_implementation": "eager"}), batch_for(name)
    for options in ({"output_hidden_states": True}, {"output_attentions": True}, {"return_dict": False}):
        assert_twins(*pair, lambda model, options=options: model(**batch, **options))


def test_asking_for_hidden_states_keeps_the_kernels_now_and_later(launches):
    model = patched_and_stock("BertModel", {"num_hidden_layers": 1})[0]
    for asked in (True, False):
        model(**batch_for("BertModel"), output_hidden_states=asked)
    assert launches.count("attention_forward") == 2


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_is_more_than_padding(additive):
    batch = batch_for("BertForSequenceClassification")
    batch["attention_mask"] = randn(4, 1, 1, 7) if additive else torch.rand(4, 1, 7, 7, device=DEVICE) < 0.7
    assert_twins(*patched_and_stock("BertForSequenceClassification"), lambda model: model(**batch))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [RIGHT, [RIGHT[0]] * 4], ids=["padded", "whole"])
def test_a_decoder_with_cross_attention(attention, mask, launches):
    changes = {
        "is_decoder": True,
        "add_cross_attention": True,
        "attn_implementation": attention,
        "num_hidden_layers": 1,
    }
    batch = batch_for("BertLMHeadModel", mask) | {"encoder_hidden_states": randn(4, 5, 32), "use_cache": False}
    batch["encoder_attention_mask"] = torch.tensor(RIGHT, device=DEVICE)[:, :5]
    assert_twins(*patched_and_stock("BertLMHeadModel", changes), lambda model: model(**batch))
    assert launches.count("attention_forward") == 2


def test_generating_with_a_cache():
    ids = torch.randint(3, 41, (1, 4), device=DEVICE)
    pair = patched_and_stock("RobertaForCausalLM", {"is_decoder": True})
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=6, do_sample=False) for model in pair))


@pytest.mark.parametrize("name", BASE_MODELS)
@sdpa_kernel(SDPBackend.MATH)  # torch's fused kernels give NaN at a rate of 1
def test_each_dropout_is_applied_in_its_place(name):
    batch, stock = batch_for(name), stock_model(name)
    places = [path for path, module in stock.named_modules() if isinstance(module, nn.Dropout) and ".1." in path]
    assert places
    for place in places:
        theirs = copy.deepcopy(stock)
        theirs.get_submodule(place).p = 1.0
        assert_twins(fusedml.patch(copy.deepcopy(theirs)), theirs, lambda model: model(**batch))


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "relu", "silu"])
def test_other_activations(activation):
    batch = batch_for("BertModel")
    assert_twins(*patched_and_stock("BertModel", {"hidden_act": activation}), lambda model: model(**batch))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_model_of_torch_modules(launches):
    theirs = perturbed(nn.Transformer(8, 2, 1, 1, 12, 0.0)).to(DEVICE)
    source, target, mask = randn(5, 2, 8), randn(4, 2, 8), theirs.generate_square_subsequent_mask(4, DEVICE)
    assert_twins(fusedml.patch(copy.deepcopy(theirs)), theirs, lambda model: model(source, target, tgt_mask=mask))
    assert [launches.count(kernel) for kernel in ("attention_forward", "layer_norm_forward")] == [3, 7]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("auto", "name"),
    [
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        ("AutoModelForTokenClassification", "dslim/bert-base-NER"),
        ("AutoModelForMaskedLM", "FacebookAI/roberta-base"),
        ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    ],
)
@torch.no_grad()
def test_real_checkpoints(auto, name, launches):
    import transformers

    model = getattr(transformers, auto).from_pretrained(name).to(DEVICE)
    if "vit" in name:
        batch = {"pixel_values": randn(1, 3, 64, 64), "interpolate_pos_encoding": True}
    else:
        texts = ["Angela Merkel lives in Berlin, and likes it.", "Short."]
        batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt").to(DEVICE)
    expected = model(**batch)
    fusedml.patch(model)
    for backend in ("reference", "triton"):
        with fusedml.use_backend(backend):
            torch.testing.assert_close(model(**batch), expected, rtol=CLOSE["rtol"], atol=5e-4)
    assert launches.count("attention_forward") == model.config.num_hidden_layers
