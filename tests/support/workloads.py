"""A forward and backward pass of each operation on the default device, and the switches that change its code.

Each workload makes its inputs, and returns a function that runs it and returns its results.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import combinations, product
from unittest import mock

import torch

from fusedml import backend, functional, optim
from fusedml.functional import sublayers
from tests.support import DTYPES

OPTIMIZERS = {
    "AdamW": {},
    "Adam with AMSGrad": {"amsgrad": True, "weight_decay": 0.1},
    "SGD": {},
    "SGD damped": {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "SGD with Nesterov": {"momentum": 0.5, "nesterov": True, "maximize": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1},
    "RMSprop": {},
    "RMSprop centered": {"centered": True, "momentum": 0.5, "alpha": 0.9, "weight_decay": 0.1},
}


def _random(*shape, dtype, present=True, scale=1.0):
    return (scale * torch.randn(shape)).to(dtype).requires_grad_() if present else None


def _as_under_autocast(mixed, dtype):
    """Lets a float32 residual stream meet half-precision weights. The meta device has no autocast of its own."""
    return mock.patch.object(sublayers, "product_dtype", return_value=dtype) if mixed else nullcontext()


def _with_backward(operation, *inputs):
    leaves, grad = [tensor for tensor in inputs if tensor is not None], None

    def run():
        nonlocal grad
        output = operation(*inputs)
        grad = torch.randn_like(output) if grad is None else grad
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    return run


def attention(dtype, dim=64, heads=4, length=128, dropout=0.1, causal=False, padded=False, tokens=32768):
    cu_seqlens = torch.arange(0, tokens + 1, length, dtype=torch.int32)
    key_counts = cu_seqlens.diff() - 1 if padded else None
    return _with_backward(
        lambda qkv: functional.varlen_qkv_attention(qkv, cu_seqlens, length, dropout, causal, key_counts=key_counts),
        _random(tokens, 3, heads, dim, dtype=dtype),
    )


def dense_attention(dtype, dim=64, group=1, length=128, mask="padding", dropout=0.1, causal=False, tokens=32768):
    batch = max(tokens // length, 1)
    masks = {
        None: lambda: None,
        "padding": lambda: torch.rand(batch, 1, 1, length) < 0.9,
        "additive padding": lambda: torch.randn(batch, 1, 1, length),
        "boolean": lambda: torch.rand(length, length) < 0.9,
        "learned": lambda: _random(4, length, length, dtype=dtype),
    }
    given = masks[mask]()
    return _with_backward(
        lambda q, k, v, _: functional.scaled_dot_product_attention(q, k, v, given, dropout, causal, enable_gqa=True),
        *(_random(batch, heads, length, dim, dtype=dtype) for heads in (4, 4 // group, 4 // group)),
        given if mask == "learned" else None,
    )


def layer_norm(dtype, width=256, dropout=0.1, residual=True, input_bias=True, affine=True, tokens=32768):
    def operation(first, *rest):
        if residual == "returned":
            return torch.add(*functional.add_layer_norm_with_sum(*rest, dropout_p=dropout, input_bias=first))
        return functional.add_layer_norm(*rest, dropout_p=dropout, input_bias=first)

    return _with_backward(
        operation,
        _random(width, dtype=dtype, present=input_bias),
        _random(tokens, width, dtype=dtype),
        _random(tokens, width, dtype=dtype, present=residual),
        _random(width, dtype=dtype, present=affine),
        _random(width, dtype=dtype, present=affine),
    )


def bias_activation(dtype, width=1024, kind="none", bias=True, dropout=0.0, tokens=32768):
    options = {"dropout_p": dropout} | ({} if kind == "relu" else {"approximate": kind})
    return _with_backward(
        lambda *inputs: (functional.bias_relu if kind == "relu" else functional.bias_gelu)(*inputs, **options),
        _random(tokens, width, dtype=dtype),
        _random(width, dtype=dtype, present=bias),
    )


def joint_linear(dtype, width=256, layers=3, bias=True, mixed=False, tokens=32768):
    def operation(x, *parameters):
        with _as_under_autocast(mixed, dtype):
            y, residual = functional.joint_linear(x, parameters[:layers], parameters[layers:] or None)
        return y[:, :width] + residual

    weights = [_random(width, width, dtype=dtype, scale=width**-0.5) for _ in range(layers)]
    biases = [_random(width, dtype=dtype) for _ in range(layers * bias)]
    return _with_backward(operation, _random(tokens, width, dtype=torch.float32 if mixed else dtype), *weights, *biases)


def linear_norm(dtype, width=256, dropout=0.1, bias=True, mixed=False, tokens=32768):
    return _with_backward(
        lambda *inputs: functional.linear_add_layer_norm(*inputs, dropout_p=dropout),
        _random(tokens, width, dtype=dtype),
        _random(width, width, dtype=dtype, scale=width**-0.5),
        _random(width, dtype=dtype, present=bias),
        _random(tokens, width, dtype=torch.float32 if mixed else dtype),
        *(_random(width, dtype=dtype, present=bias) for _ in range(2)),
    )


def feed_forward(dtype, width=256, dropout=(0.1, 0.0), activation="gelu", bias=True, mixed=False, tokens=32768):
    def operation(*inputs):
        with _as_under_autocast(mixed, dtype):
            return functional.feed_forward_layer_norm(*inputs, 1e-5, dropout[0], activation, dropout[1])

    return _with_backward(
        operation,
        _random(tokens, width, dtype=torch.float32 if mixed else dtype),
        _random(4 * width, width, dtype=dtype, scale=width**-0.5),
        _random(4 * width, dtype=dtype, present=bias),
        _random(width, 4 * width, dtype=dtype, scale=width**-0.5),
        *(_random(width, dtype=dtype, present=bias) for _ in range(3)),
    )


def batch_norm(
    dtype, channels=256, side=28, channels_last=True, residual=True, activation="relu", mode="tracked", tokens=50176
):
    def image(present=True):
        images = _random(max(tokens // side**2, 2), channels, side, side, dtype=dtype).detach()
        return images.to(memory_format=layout).requires_grad_() if present else None

    layout = torch.channels_last if channels_last else torch.contiguous_format
    statistics = (None, None) if mode == "bare" else (torch.zeros(channels), torch.ones(channels))
    options = {"activation": activation, "num_batches_tracked": None if mode == "bare" else torch.tensor(0)}
    return _with_backward(
        lambda x, weight, bias, residual: functional.batch_norm_act(
            x,
            *statistics,
            weight,
            bias,
            mode != "eval",
            None if mode == "averaged" else 0.1,
            residual=residual,
            **options,
        ),
        image(),
        *(_random(channels, dtype=torch.float32, present=mode != "bare") for _ in range(2)),
        image(residual),
    )


def recurrence(dtype, cell="lstm", units=256, batch=64, directions=2, packed=True, extras=False, tokens=4096):
    """`extras` is first states and recurrent dropout."""
    steps, gates = max(tokens // batch, 1), {"lstm": 4, "gru": 3}.get(cell, 1) * units
    shapes = [(gates, units), (gates, units), (gates,), (gates,)] * directions
    options = {"batch_sizes": torch.full((steps,), batch, device="cpu") if packed else None}

    def operation(x, h_0, c_0, *weights):
        layers = [functional.RecurrentWeights(*weights[first : first + 4]) for first in range(0, len(weights), 4)]
        return functional.recurrent_layer(cell, x, layers, h_0, c_0, recurrent_dropout_p=0.1 * extras, **options)[0]

    return _with_backward(
        operation,
        _random(*((steps * batch,) if packed else (steps, batch)), units, dtype=dtype),
        *(_random(directions, batch, units, dtype=dtype, present=extras and each) for each in (True, cell == "lstm")),
        *(_random(*shape, dtype=dtype, scale=0.5 * units**-0.5) for shape in shapes),
    )


def crf(dtype, tags=13, masked=True, tokens=4096):
    shape = 64, max(tokens // 64, 1)
    given, mask = torch.randint(tags, shape), torch.rand(shape) < 0.9 if masked else None
    return _with_backward(
        lambda *scores: (
            functional.crf_log_likelihood(*scores, given, mask) + functional.crf_decode(*scores, mask)[:, 0]
        ),
        *(_random(*each, dtype=dtype) for each in ((*shape, tags), (tags, tags), (tags,), (tags,))),
    )


def trees(dtype, features=28, bin_count=256, sets=False, tokens=2**20):
    """Binning, two levels and a prediction. With `sets` there are categories, and features to leave out."""
    x, cuts = torch.randn(tokens, features), torch.linspace(-2, 9, bin_count - 1).repeat(features, 1)
    pairs = torch.randint(1, 2**30, (tokens, 2), dtype=torch.int32)
    units, counts = torch.full((2,), 2.0**-30).double(), torch.full((features,), bin_count - 1).int()
    order, spans = torch.arange(tokens).int(), torch.tensor([[0, tokens]]).int()
    categorical, allowed = (torch.ones(shape).bool() if sets else None for shape in (features, (1, features)))
    forest = (
        *torch.zeros(2, 1, 1).int(),
        torch.zeros(1, 3).int(),
        torch.zeros(1),
        torch.zeros(1, 8).int() if sets else None,
    )

    def run():
        ours, leaves = backend.choose("trees", x), torch.empty_like(order)
        bins = ours.bin_values(x, cuts, bin_count - 1)
        root = ours.histograms(bins, spans, bin_count, pairs, order, None, None, None)
        _, choice, _, goes_left = ours.best_splits(root, units, counts, categorical, allowed, 1.0, 0.0, 0.0, 1.0)
        ours.partition(order, 0, bins, spans, choice, goes_left, leaves, 0)
        next_order, children, *rest = ours.partition(order, 2, bins, spans, choice, goes_left, leaves, 0)
        return [
            ours.histograms(bins, children, bin_count, pairs, next_order, root, *rest),
            ours.forest_sums(x, *forest, 0.5),
        ]

    return run


def cross_entropy(dtype, classes=30522, spatial=False, weighted=False, smoothing=0.0, tokens=4096):
    rest = (tokens,) if spatial else ()
    target = torch.randint(classes, (2 if spatial else tokens, *rest))
    weight = torch.rand(classes) if weighted else None
    return _with_backward(
        lambda logits: functional.cross_entropy(logits, target, weight, label_smoothing=smoothing),
        _random(len(target), classes, *rest, dtype=dtype),
    )


def embedding(dtype, width=256, dropout=0.1, sizes=(30522, 512, 2), ids=torch.int32, tokens=32768):
    lookups = [torch.randint(size, (tokens,), dtype=ids) for size in sizes]
    return _with_backward(
        lambda weight, bias, *tables: functional.embedding_layer_norm(lookups, tables, weight, bias, 1e-12, dropout),
        _random(width, dtype=dtype),
        _random(width, dtype=dtype),
        *(_random(size, width, dtype=dtype) for size in sizes),
    )


def linear_cross_entropy(dtype, width=256, classes=30522, bias=True, smoothing=0.0, tokens=4915):
    target = torch.randint(classes, (tokens,))
    return _with_backward(
        lambda *inputs: functional.linear_cross_entropy(*inputs, target, label_smoothing=smoothing),
        _random(tokens, width, dtype=dtype),
        _random(classes, width, dtype=dtype, scale=width**-0.5),
        _random(classes, dtype=dtype, present=bias),
    )


def optimizer_step(dtype, rule="AdamW", clip=1.0, scaled=False, offset=0, tokens=2**24):
    param = _random(offset + tokens, dtype=dtype)[offset:].detach().requires_grad_()
    param.grad = torch.randn_like(param)
    optimizer = getattr(optim, rule.split()[0])([param], 0.5, **OPTIMIZERS[rule], max_grad_norm=clip)
    if scaled:
        optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())

    def run():
        optimizer.step()
        return [param.detach(), *optimizer.state[param].values()]

    return run


@dataclass
class Workload:
    build: Callable
    switches: dict[str, tuple]
    real_sizes: list[dict]


_EITHER, _HALF = (False, True), DTYPES[1:]
_NARROW_MODELS = [{}, {"width": 128}, {"mixed": True}]
WORKLOADS = {
    workload.build.__name__: workload
    for workload in (
        Workload(
            attention,
            {"dim": (1, 64, 80, 256), "heads": (1, 4), "length": (64, 128, 1024), "dropout": (0.0, 0.1)}
            | {"causal": _EITHER, "padded": _EITHER},
            [
                {},
                {"dropout": 0.0},
                {"dim": 32},
                {"length": 64},
                {"length": 512},
                {"length": 4096, "dropout": 0.0},
                {"dim": 128},
                {"dim": 256},
            ],
        ),
        Workload(
            dense_attention,
            {"dim": (64, 128, 256), "group": (1, 4), "length": (1, 100, 1000), "dropout": (0.0, 0.1), "causal": _EITHER}
            | {"mask": (None, "padding", "additive padding", "boolean", "learned")},
            [{}, {"mask": "boolean"}, {"mask": "learned"}, {"mask": None, "length": 4096, "dropout": 0.0}],
        ),
        Workload(
            cross_entropy,
            {"classes": (1, 21, 30522), "spatial": _EITHER, "weighted": _EITHER, "smoothing": (0.0, 0.1)},
            [{}, {"classes": 1000}, {"classes": 21, "spatial": True}],
        ),
        Workload(
            layer_norm,
            {"width": (1, 768, 16384), "dropout": (0.0, 0.1)}
            | {"residual": (False, True, "returned"), "input_bias": _EITHER, "affine": _EITHER},
            [{"width": width} for width in (256, 768, 4096)],
        ),
        Workload(
            bias_activation,
            {"width": (1, 1024), "kind": ("none", "tanh", "relu"), "bias": _EITHER, "dropout": (0.0, 0.1)},
            [{"width": 1024}, {"width": 3072, "kind": "tanh"}],
        ),
        Workload(
            joint_linear,
            {"dtype": _HALF, "width": (1, 256), "layers": (1, 3), "bias": _EITHER, "mixed": _EITHER},
            _NARROW_MODELS,
        ),
        Workload(
            linear_norm,
            {"dtype": _HALF, "width": (1, 256), "dropout": (0.0, 0.1), "bias": _EITHER, "mixed": _EITHER},
            _NARROW_MODELS,
        ),
        Workload(
            feed_forward,
            {"dtype": _HALF, "width": (1, 256), "dropout": ((0.0, 0.0), (0.1, 0.1)), "activation": ("gelu", "relu")}
            | {"bias": _EITHER, "mixed": _EITHER},
            [*_NARROW_MODELS, {"dropout": (0.1, 0.1), "activation": "relu"}],
        ),
        Workload(
            batch_norm,
            {"channels": (1, 256), "side": (1, 7, 28), "channels_last": _EITHER, "residual": _EITHER}
            | {"activation": (None, "relu", "silu"), "mode": ("tracked", "averaged", "bare", "eval")},
            [{}, {"residual": False}, {"channels_last": False}, {"channels_last": False, "side": 7, "channels": 2048}],
        ),
        Workload(
            recurrence,
            {"cell": ("lstm", "gru", "tanh", "relu"), "units": (3, 128, 1000), "batch": (1, 64, 256)}
            | {"directions": (1, 2), "packed": _EITHER, "extras": _EITHER},
            [{}, {"units": 512}, {"units": 64}, {"units": 128}, {"units": 1024, "batch": 256}, {"cell": "gru"}],
        ),
        Workload(
            trees,
            {"dtype": DTYPES[:1], "features": (1, 28), "bin_count": (2, 256), "sets": _EITHER},
            [{}, {"sets": True}],
        ),
        Workload(crf, {"tags": (1, 13, 128), "masked": _EITHER}, [{}, {"tags": 128}]),
        Workload(
            embedding,
            {"width": (1, 768), "dropout": (0.0, 0.1), "sizes": ((30522, 512, 2), (1,))}
            | {"ids": (torch.int32, torch.int64)},
            [{"width": 256}, {"width": 768}],
        ),
        Workload(
            linear_cross_entropy,
            {"width": (1, 256, 768), "classes": (1, 30522), "bias": _EITHER, "smoothing": (0.0, 0.1)},
            [{"width": 256}, {"width": 768}],
        ),
        Workload(
            optimizer_step, {"rule": tuple(OPTIMIZERS), "clip": (None, 1.0), "scaled": _EITHER, "offset": (0, 1)}, [{}]
        ),
    )
}


def pairwise_cover(switches):
    """A short list of settings in which every two values of different switches meet. Greedy."""
    candidates = {values: set(combinations(enumerate(values), 2)) for values in product(*switches.values())}
    missing = set().union(*candidates.values())
    cover = []
    while missing:
        best = max(candidates, key=lambda values: len(candidates[values] & missing))
        missing -= candidates[best]
        cover.append(dict(zip(switches, best, strict=True)))
    return cover


def cover_of(name, arches):
    return pairwise_cover({"arch": tuple(arches), "dtype": DTYPES, **WORKLOADS[name].switches})
