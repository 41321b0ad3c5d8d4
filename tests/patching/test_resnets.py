"""ResNet blocks of three libraries."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch import nn

import fusedml
from fusedml import models, modules
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.twins import CLOSE, assert_twins, perturbed

timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")


def _downsample():
    return nn.Sequential(nn.Conv2d(4, 8, 1, 2), nn.BatchNorm2d(8))


def _transformers(layer_type):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    return transformers.ResNetModel(transformers.ResNetConfig(num_channels=4, layer_type=layer_type, **sizes))


# Each with the number of its norms, and of those that are fused with an activation.
MODELS = {
    "torchvision basic": (lambda: torchvision.models.resnet.BasicBlock(4, 4), 2, 2),
    "torchvision bottleneck": (lambda: torchvision.models.resnet.Bottleneck(4, 2, 2, _downsample()), 4, 3),
    "timm basic": (lambda: timm.models.resnet.BasicBlock(4, 8, 2, _downsample(), act_layer=nn.SiLU), 3, 2),
    "timm bottleneck": (lambda: timm.models.resnet.Bottleneck(4, 2, 2, _downsample(), aa_layer=nn.AvgPool2d), 4, 3),
    "timm with squeeze": (lambda: timm.models.resnet.BasicBlock(4, 4, attn_layer="se"), 2, 1),
    "transformers basic": (lambda: _transformers("basic"), 4, 3),
    "transformers bottleneck": (lambda: _transformers("bottleneck"), 5, 4),
}


def patched_and_stock(name):
    stock = perturbed(MODELS[name][0]()).to(DEVICE)
    return fusedml.patch(copy.deepcopy(stock)), stock


def _record(calls, module, inputs, output):
    calls.append(inputs[0].clone())


@pytest.fixture
def activations(monkeypatch, launches):
    """That of each batch norm that runs on the kernels."""
    from fusedml import kernels

    seen, run = [], kernels.batch_norm
    monkeypatch.setattr(kernels, "batch_norm", lambda *arguments: seen.append(arguments[-1]) or run(*arguments))
    return seen


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("training", [True, False])
def test_same_results_statistics_and_keys(name, training, activations):
    pair, x = [model.train(training) for model in patched_and_stock(name)], randn(3, 4, 8, 8)
    assert_twins(*pair, lambda model: model(x))
    torch.testing.assert_close(*(model.state_dict() for model in pair), **CLOSE)
    assert (len(activations), sum(map(bool, activations))) == MODELS[name][1:]
    assert "norm + residual + activation" in fusedml.explain(pair[0])


@pytest.mark.parametrize("name", ["torchvision bottleneck", "timm bottleneck", "transformers basic"])
def test_a_hook_anywhere_sees_what_it_saw(name, launches):
    x = randn(2, 4, 8, 8)
    pair = patched_and_stock(name)
    for path, _ in pair[1].named_modules():
        seen = [[], []]
        for model, calls in zip(pair, seen, strict=True):
            with model.get_submodule(path).register_forward_hook(functools.partial(_record, calls)):
                model(x)
        assert seen[1] or path.endswith(("stages", "layers")), path
        torch.testing.assert_close(*seen, **CLOSE)


def test_frozen_and_foreign_norms(activations):
    class Halved(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x) / 2

    stock, x = MODELS["torchvision bottleneck"][0](), randn(3, 4, 8, 8)
    stock.bn1, stock.bn2 = torchvision.ops.FrozenBatchNorm2d(2), Halved(2)
    stock.downsample[1] = nn.SyncBatchNorm(8)
    perturbed(stock).to(DEVICE).bn3.eval().requires_grad_(False)
    ours = fusedml.patch(copy.deepcopy(stock))
    assert_twins(ours, stock, lambda model: model(x))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), **CLOSE)
    assert activations == ["relu"]
    account = fusedml.explain(ours)
    assert "for 1 of 3 norms" in account
    assert "Halved: a subclass" in account
    assert "SyncBatchNorm: its statistics come from every process" in account


def test_pickling_unpatching_and_compiling(launches):
    torch.compiler.reset()
    pair = [
        nn.Sequential(*each) for each in zip(*map(patched_and_stock, ["torchvision basic", "timm basic"]), strict=True)
    ]
    ours, x = pickle.loads(pickle.dumps(pair[0])), randn(3, 4, 8, 8)
    assert type(ours[0].bn1) is modules.BatchNorm2d
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_twins(ours, pair[1], lambda model: compiled(x) if model is ours else model(x))
    assert [type(each) for each in fusedml.unpatch(ours).modules()] == [type(each) for each in pair[1].modules()]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
def test_real_weights(name, launches):
    if name.startswith("timm"):
        stock = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    else:
        stock = transformers.AutoModelForImageClassification.from_pretrained(name)
    x = randn(1, 3, 32, 32)
    with torch.no_grad():
        theirs, ours = stock.to(DEVICE)(x), fusedml.patch(stock)(x)
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
        if name.startswith("timm"):
            own = models.resnet18().to(DEVICE).eval()
            own.load_state_dict(stock.state_dict())
            torch.testing.assert_close(own(x), theirs, rtol=1e-3, atol=1e-3)
    assert "batch_norm_forward" in launches
