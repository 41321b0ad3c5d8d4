"""What people do to a model must keep working once it is patched."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import fusedml
from tests.support import DEVICE
from tests.support.processes import run_python
from tests.support.stock import batch_for, patched_and_stock, stock_model
from tests.support.twins import CLOSE, assert_twins

CLASSIFIER = "BertForSequenceClassification"
ONE_LAYER = {"num_hidden_layers": 1}


def state_of(model):
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")
    return [(type(each), set(vars(each)), [len(getattr(each, name)) for name in hooks]) for each in model.modules()]


def test_parameters_and_keys_stay_and_unpatch_leaves_no_trace():
    model = nn.ModuleList(
        [stock_model("BertForMaskedLM"), nn.TransformerDecoderLayer(8, 2), fusedml.modules.LayerNorm(2)]
    )
    before, tensors = state_of(model), model.state_dict(keep_vars=True)
    assert fusedml.patch(fusedml.patch(model), unpad=True, loss_only=True) is model
    assert type(model[0]) is transformers.BertForMaskedLM
    assert list(model.state_dict()) == list(tensors)
    assert all(tensor is tensors[key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert state_of(model) != before
    assert state_of(fusedml.unpatch(copy.deepcopy(model))) == state_of(fusedml.unpatch(model)) == before


def test_other_models_are_untouched(launches):
    model = fusedml.patch(stock_model("BertModel"))
    transformers.BertModel(model.config).to(DEVICE)(**batch_for("BertModel"))
    assert not launches


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_parameters(clone, launches):
    (ours, theirs), batch = patched_and_stock(CLASSIFIER, ONE_LAYER), batch_for(CLASSIFIER)
    assert_twins(clone(ours), theirs, lambda model: model(**batch))
    assert all(param.grad is None for param in ours.parameters())
    assert "attention_key_gradient" in launches


def test_a_pickle_opens_in_a_new_process(tmp_path):
    torch.save(fusedml.patch(stock_model("DistilBertModel").cpu()), tmp_path / "model.pt")
    script = "import sys, torch, fusedml; print(fusedml.explain(torch.load(sys.argv[1], weights_only=False)))"
    assert "2 x TransformerBlock: projections" in run_python("-c", script, tmp_path / "model.pt")


def test_a_cast_and_an_optimizer_built_earlier():
    theirs, batch = stock_model(CLASSIFIER), batch_for(CLASSIFIER)
    ours = copy.deepcopy(theirs)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    for model, optimizer in zip((fusedml.patch(ours), theirs), optimizers, strict=True):
        with fusedml.use_backend("reference"):
            model.double()(**batch).loss.backward()
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["BertForMaskedLM", "ViTForImageClassification"])
def test_save_pretrained_writes_the_stock_folder(name, tmp_path):
    for folder, model in zip("ab", patched_and_stock(name), strict=True):
        model.save_pretrained(tmp_path / folder)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, launches):
    pair, batch = patched_and_stock(CLASSIFIER, ONE_LAYER), batch_for(CLASSIFIER)
    pair[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_twins(*pair, lambda model: model(**batch))
    assert launches.count("attention_forward") == 2


@pytest.mark.parametrize("name", [CLASSIFIER, "ViTModel"])
def test_autocast(name, launches):
    pair, batch = patched_and_stock(name, ONE_LAYER), batch_for(name)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours, theirs = (model(**batch) for model in pair)
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.05)
    ours[0].sum().backward()
    assert "attention_key_gradient" in launches


@pytest.mark.parametrize("name", [CLASSIFIER, "DistilBertForMaskedLM", "ViTModel"])
def test_compiles_to_one_graph(name, launches):
    torch.compiler.reset()
    pair, batch = patched_and_stock(name, ONE_LAYER), batch_for(name)
    pair[0].compile(fullgraph=True, backend="aot_eager")
    assert_twins(*pair, lambda model: model(**batch))
    assert "attention_key_gradient" in launches


HOOKED = [path for path, _ in stock_model(CLASSIFIER).named_modules() if "layer.1" in path or path.count(".") < 2]


@pytest.mark.parametrize("path", HOOKED)
def test_a_hook_anywhere_sees_and_changes_what_it_would_have(path):
    seen, batch = [], batch_for(CLASSIFIER)

    def hook(module, args, output):
        seen.append(output)
        return output * 1.5 if isinstance(output, torch.Tensor) else None

    pair = patched_and_stock(CLASSIFIER)
    for model in pair:
        model.get_submodule(path).register_forward_hook(hook)
    assert_twins(*pair, lambda model: model(**batch))
    torch.testing.assert_close(seen[: len(seen) // 2], seen[len(seen) // 2 :], **CLOSE)


@pytest.mark.parametrize("name", ["BertModel", CLASSIFIER])
def test_a_hook_may_change_a_layer_s_mask(name):
    pair, batch = patched_and_stock(name), batch_for(name)
    for model in pair:
        model.base_model.encoder.layer[0].register_forward_pre_hook(
            lambda _, args: (args[0], args[1].tril(), *args[2:])
        )
    assert_twins(*pair, lambda model: model(**batch))


def test_a_changed_attention_scale_is_kept():
    pair, batch = patched_and_stock(CLASSIFIER), batch_for(CLASSIFIER)
    for model in pair:
        model.bert.encoder.layer[0].attention.self.scaling = 1.0
    assert_twins(*pair, lambda model: model(**batch))


@pytest.mark.filterwarnings("ignore:.*(performance drop|plain PyTorch runs instead)")
def test_per_example_gradients():
    batch = batch_for(CLASSIFIER)
    masks = batch["attention_mask"].bool()[:, None, None, None]

    def gradients(model):
        def logit(params, ids, mask):
            return torch.func.functional_call(model, params, (ids, mask)).logits[0, 0]

        each = torch.func.vmap(torch.func.grad(logit), (None, 0, 0))
        return each(dict(model.named_parameters()), batch["input_ids"][:, None], masks)

    torch.testing.assert_close(*map(gradients, patched_and_stock(CLASSIFIER)), **CLOSE)


def test_the_kernels_come_back_when_a_hook_goes(launches):
    model, batch = fusedml.patch(stock_model("BertModel", **ONE_LAYER)), batch_for("BertModel")
    with model.encoder.layer[0].attention.register_forward_hook(lambda *_: None):
        model(**batch)
        assert "attention_forward" not in launches
        assert "because its attention has a hook" in fusedml.explain(model)
    model(**batch)
    assert "attention_forward" in launches


class Smoothed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args):
        return self.inner(*args).cumsum(1)


@pytest.mark.parametrize("path", ["attention.self.key", "output.LayerNorm", "output"])
def test_a_wrapper_that_reads_across_tokens_gets_whole_batches(path):
    pair, batch = patched_and_stock(CLASSIFIER), batch_for(CLASSIFIER)
    for layer in (model.bert.encoder.layer[0] for model in pair):
        layer.set_submodule(path, Smoothed(layer.get_submodule(path)))
    assert_twins(*pair, lambda model: model(**batch))
    assert "Smoothed" in fusedml.explain(pair[0])


def test_frozen_weights_get_no_gradients():
    pair, batch = patched_and_stock(CLASSIFIER), batch_for(CLASSIFIER)
    for model in pair:
        for name, param in model.named_parameters():
            param.requires_grad_("key" not in name and "LayerNorm" not in name)
    assert_twins(*pair, lambda model: model(**batch))


def test_explain_says_what_was_left_and_why():
    class Scaled(nn.LayerNorm):
        pass

    model = nn.Sequential(nn.Embedding(3, 8), nn.LayerNorm(8), Scaled(8), nn.TransformerEncoderLayer(8, 2))
    assert "1 x LayerNorm: not patched yet" in fusedml.explain(model)
    fused, left = fusedml.explain(fusedml.patch(model)).split("Left as it is")
    assert "plain PyTorch (the kernels are for CUDA tensors)" in fused
    assert "1 x LayerNorm: one kernel" in fused
    assert "1 x TransformerEncoderLayer: projections" in fused
    assert "1 x Scaled: a subclass" in left
    assert "1 x Embedding: no kernel" in left
