import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusedml import modules
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.twins import CLOSE, assert_twins, perturbed

pytestmark = pytest.mark.filterwarnings("ignore:.*(mismatched|nested tensor|enable_nested_tensor)")
on_either_backend = pytest.mark.usefixtures("either_backend")


def twins(name, *args, **kwargs):
    theirs, ours = perturbed(getattr(nn, name)(*args, **kwargs)), getattr(modules, name)(*args, **kwargs)
    ours.load_state_dict(theirs.state_dict())
    return ours.to(DEVICE), theirs.to(DEVICE)


def padding(*lengths, width):
    return torch.arange(width, device=DEVICE) >= torch.tensor(lengths, device=DEVICE)[:, None]


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length, DEVICE)


@pytest.mark.parametrize(
    "name", sorted(set(modules.__all__) - {"AddLayerNorm", "BatchNormAct2d", "CRF", "LSTM", "GRU", "RNN"})
)
def test_arguments_and_defaults_are_those_of_torch(name):
    ours, theirs = getattr(modules, name), getattr(nn, name)
    assert issubclass(ours, theirs)
    for method in ("__init__", "forward"):
        signatures = (inspect.signature(getattr(kind, method)).parameters.values() for kind in (ours, theirs))
        mine, stock = ([(each.name, each.default) for each in signature] for signature in signatures)
        assert mine == stock


@on_either_backend
@pytest.mark.parametrize("options", [{}, {"bias": False, "eps": 0.1}, {"elementwise_affine": False}])
def test_layer_norm(options):
    x = randn(2, 3, 5).requires_grad_()
    assert_twins(*twins("LayerNorm", (3, 5), **options), lambda norm: norm(x))


@on_either_backend
@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_add_layer_norm(shape):
    ours, theirs = (
        modules.AddLayerNorm(shape, dropout=0.5, device=DEVICE),
        perturbed(nn.LayerNorm(shape, device=DEVICE)),
    )
    ours.load_state_dict(theirs.state_dict())
    x, residual = randn(2, 3, 5), randn(2, 3, 5)
    torch.testing.assert_close(ours.eval()(x, residual), theirs(x + residual))
    assert not torch.allclose(ours.train()(x, residual), theirs(x + residual))
    torch.testing.assert_close(ours(x * 0, residual), theirs(residual))


@on_either_backend
def test_cross_entropy_loss():
    logits, target = randn(4, 3, 5).requires_grad_(), torch.randint(3, (4, 5), device=DEVICE)
    pair = twins("CrossEntropyLoss", torch.tensor([1.0, 2, 3]), ignore_index=1, label_smoothing=0.1)
    assert_twins(*pair, lambda loss: loss(logits, target))


@on_either_backend
@settings(max_examples=40)
@given(st.data())
def test_multihead_attention_with_any_options(data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    options = {name: pick(False, True) for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    kind, batch = pick("self", "cross", "other sizes"), pick(2, None)
    keys, (kdim, vdim) = 4 if kind == "self" else 5, (6, 10) if kind == "other sizes" else (8, 8)

    def tokens(length, width):
        return randn(*([length] if batch is None else [2, length] if options["batch_first"] else [length, 2]), width)

    def mask(*shapes):
        shape = pick(None, *shapes)
        if shape is None or pick(False, True):
            return shape and randn(*shape)
        return (torch.rand(shape, device=DEVICE) < 0.4).index_fill(-1, torch.tensor(0, device=DEVICE), False)

    query = tokens(4, 8)
    key, value = (query, query) if kind == "self" else (tokens(keys, kdim), tokens(keys, vdim))
    masks = {
        "key_padding_mask": mask((2, keys) if batch else (keys,)),
        "attn_mask": mask((4, keys), (2 * (batch or 1), 4, keys)),
    }
    pair = twins("MultiheadAttention", 8, 2, kdim=kdim, vdim=vdim, **options)
    assert_twins(*pair, lambda attention: attention(query, key, value, need_weights=False, **masks))


@pytest.mark.parametrize("average", [True, False])
def test_attention_weights_on_request(average):
    x = randn(4, 2, 8)
    assert_twins(*twins("MultiheadAttention", 8, 2), lambda attention: attention(x, x, x, average_attn_weights=average))


@on_either_backend
@torch.no_grad()
def test_a_sequence_of_nothing_but_padding_gives_no_nan():
    attention, x = twins("MultiheadAttention", 8, 2, batch_first=True)[0].eval(), randn(2, 3, 8)
    y, _ = attention(x, x, x, key_padding_mask=padding(3, 0, width=3), need_weights=False)
    torch.testing.assert_close(y[1], attention.out_proj.bias.expand(3, 8))


@pytest.mark.parametrize(
    "mistake",
    [
        {"query": torch.ones(4, 2, 7)},
        {"query": torch.ones(1, 4, 2, 8)},
        {"key": torch.ones(5, 2, 8)},
        {"attn_mask": torch.ones(4, 5)},
        {"attn_mask": torch.ones(2, 4, 4)},
        {"attn_mask": torch.ones(4, 4).long()},
        {"key_padding_mask": torch.ones(4, 2).bool()},
        {"is_causal": True},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
def test_attention_raises_the_errors_of_torch(mistake, launches):
    errors = []
    for attention in twins("MultiheadAttention", 8, 2):
        with pytest.raises((AssertionError, RuntimeError)) as caught:
            attention.cpu()(
                **dict.fromkeys(("query", "key", "value"), torch.ones(4, 2, 8)) | mistake, need_weights=False
            )
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]
    assert not launches


LAYER_OPTIONS = [
    {},
    {"activation": "gelu", "norm_first": True, "batch_first": True},
    {"activation": nn.GELU("tanh"), "bias": False, "batch_first": True},
    {"activation": F.mish, "norm_first": True},
]


@pytest.mark.parametrize("options", LAYER_OPTIONS)
def test_encoder_layer(options, launches):
    pair, x = twins("TransformerEncoderLayer", 8, 2, 12, 0.0, **options), randn(3, 3, 8)
    assert_twins(*pair, lambda layer: layer(x, causal(3), is_causal=True))
    assert launches.count("layer_norm_forward") == 2
    assert ("bias_activation_backward" in launches) == (options.get("activation") is not F.mish)
    assert_twins(*pair, lambda layer: layer(x, causal(3), padding(3, 1, 2, width=3), is_causal=True))
    assert_twins(*pair, lambda layer: layer(x[0]))


@on_either_backend
@pytest.mark.parametrize("options", LAYER_OPTIONS)
def test_decoder_layer(options):
    target, memory = randn(2, 4, 8), randn(2, 5, 8)
    if not options.get("batch_first"):
        target, memory = target.transpose(0, 1), memory.transpose(0, 1)
    masks = {"tgt_mask": causal(4), "tgt_is_causal": True, "memory_key_padding_mask": padding(5, 2, width=5)}
    assert_twins(
        *twins("TransformerDecoderLayer", 8, 2, 12, 0.0, **options), lambda layer: layer(target, memory, **masks)
    )


@on_either_backend
@pytest.mark.parametrize("place", ["self_attn", "dropout", "dropout1", "dropout2"])
@sdpa_kernel(SDPBackend.MATH)  # torch's fused kernels give NaN at a rate of 1
def test_each_dropout_is_applied_in_its_place(place):
    pair, x = twins("TransformerEncoderLayer", 8, 2, 12, 0.0), randn(3, 2, 8)
    for layer in pair:
        setattr(getattr(layer, place), "dropout" if place == "self_attn" else "p", 1.0)
    assert_twins(*pair, lambda layer: layer(x))
    assert_twins(*pair, lambda layer: layer.eval()(x))


@pytest.mark.parametrize("child", ["self_attn", "linear1", "linear2", "norm1", "dropout", "dropout2"])
def test_a_hook_on_any_child_runs(child, launches):
    pair, x = twins("TransformerEncoderLayer", 8, 2, 12, 0.0), randn(3, 2, 8)
    for layer in pair:
        getattr(layer, child).register_forward_hook(
            lambda _, __, y: (y[0].sin(), None) if child == "self_attn" else y.sin()
        )
    assert_twins(*pair, lambda layer: layer(x))
    assert "attention_forward" in launches


def test_an_overridden_block_runs():
    class NoFeedForward(modules.TransformerEncoderLayer):
        def _ff_block(self, x):
            return x * 0

    layer = NoFeedForward(8, 2, device=DEVICE)
    layer(randn(3, 2, 8)).sum().backward()
    assert layer.linear1.weight.grad is None


@pytest.mark.parametrize("whole_layer", [False, True], ids=["our attention in a stock layer", "our layer"])
@pytest.mark.parametrize("padded", [False, True], ids=["dense", "nested"])
@torch.no_grad()
def test_our_code_runs_inside_a_stock_encoder_in_inference(whole_layer, padded, launches):
    layer, stock_layer = twins("TransformerEncoderLayer", 8, 2, 12, batch_first=True)
    if not whole_layer:
        layer = copy.deepcopy(stock_layer)
        layer.self_attn, layer.norm1 = modules.MultiheadAttention(8, 2, batch_first=True), modules.LayerNorm(8)
        layer.load_state_dict(stock_layer.state_dict())
    ours, theirs = (nn.TransformerEncoder(each.to(DEVICE), 2).eval() for each in (layer, stock_layer))
    x, mask = randn(3, 5, 8), padding(4, 1, 3, width=5) if padded else None
    restored = pickle.loads(pickle.dumps(ours))
    torch.testing.assert_close(restored(x, src_key_padding_mask=mask), theirs(x, src_key_padding_mask=mask), **CLOSE)
    assert launches.count("attention_forward") == 2


def test_a_layer_compiles_to_one_graph(launches):
    ours, theirs = twins("TransformerDecoderLayer", 8, 2, 12, 0.0, norm_first=True)
    ours.compile(fullgraph=True, backend="aot_eager")
    target, memory, mask = randn(4, 2, 8), randn(5, 2, 8), padding(5, 2, width=5)
    assert_twins(ours, theirs, lambda layer: layer(target, memory, memory_key_padding_mask=mask))
    assert launches.count("attention_key_gradient") == 2
