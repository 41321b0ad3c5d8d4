"""A small call of every differentiable operation, for the tests that all of them must pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusedml import functional
from tests.support import DEVICE
from tests.support.accuracy import randn


@dataclass
class Call:
    run: Callable
    inputs: dict[str, torch.Tensor]
    kernel: str


def attention(rows, dtype, dropout_p):
    cu_seqlens = torch.tensor([0, rows // 3, rows], device=DEVICE)
    return Call(
        lambda q, k, v: functional.varlen_attention(q, k, v, cu_seqlens, 512, dropout_p),
        {name: randn(rows, 2, 16, dtype=dtype) for name in "qkv"},
        "attention_forward",
    )


def qkv_attention(rows, dtype, dropout_p):
    cu_seqlens = torch.tensor([0, rows // 3, rows], device=DEVICE)
    return Call(
        lambda qkv: functional.varlen_qkv_attention(qkv, cu_seqlens, 512, dropout_p, is_causal=True),
        {"qkv": randn(rows, 3, 2, 16, dtype=dtype)},
        "attention_forward",
    )


def add_layer_norm(rows, dtype, dropout_p):
    return Call(
        lambda x, residual, weight, bias, input_bias: functional.add_layer_norm(
            x, residual, weight, bias, dropout_p=dropout_p, input_bias=input_bias
        ),
        {name: randn(rows, 24, dtype=dtype) for name in ("x", "residual")}
        | {name: randn(24, dtype=dtype) for name in ("weight", "bias", "input_bias")},
        "layer_norm_forward",
    )


def layer_norm(rows, dtype, dropout_p):
    inputs = {"x": randn(rows, 2, 12, dtype=dtype)}
    return Call(lambda x: functional.layer_norm(x, (12,)), inputs, "layer_norm_forward")


def bias_gelu(rows, dtype, dropout_p):
    inputs = {"x": randn(rows, 24, dtype=dtype), "bias": randn(24, dtype=dtype)}
    return Call(functional.bias_gelu, inputs, "bias_activation_forward")


def embedding(rows, dtype, dropout_p):
    ids = [torch.randint(5, (2 * rows,), device=DEVICE)[::2] for _ in range(2)]
    return Call(
        lambda words, positions, weight, bias: functional.embedding_layer_norm(
            ids, [words, positions], weight, bias, dropout_p=dropout_p
        ),
        {name: randn(5, 24, dtype=dtype) for name in ("words", "positions")}
        | {name: randn(24, dtype=dtype) for name in ("weight", "bias")},
        "embedding_forward",
    )


def linear_cross_entropy(rows, dtype, dropout_p):
    target = torch.randint(11, (2 * rows,), device=DEVICE)[::2]
    return Call(
        lambda hidden, weight, bias: functional.linear_cross_entropy(hidden, weight, bias, target, reduction="none"),
        {"hidden": randn(rows, 24, dtype=dtype), "weight": randn(11, 24, dtype=dtype), "bias": randn(11, dtype=dtype)},
        "logit_statistics",
    )


def masked_attention(rows, dtype, dropout_p):
    return Call(
        lambda q, k, v, bias: functional.scaled_dot_product_attention(q, k, v, bias, dropout_p),
        {"q": randn(2, 2, rows, 16, dtype=dtype)}
        | {name: randn(2, 2, 7, 16, dtype=dtype) for name in "kv"}
        | {"bias": randn(2, rows, 7, dtype=dtype)},
        "attention_forward",
    )


def add_layer_norm_with_sum(rows, dtype, dropout_p):
    return Call(
        lambda x, residual: torch.stack(functional.add_layer_norm_with_sum(x, residual, None, None, 1e-5, dropout_p)),
        {name: randn(rows, 24, dtype=dtype) for name in ("x", "residual")},
        "layer_norm_forward",
    )


def bias_relu(rows, dtype, dropout_p):
    inputs = {"x": randn(rows, 24, dtype=dtype), "bias": randn(24, dtype=dtype)}
    return Call(lambda x, bias: functional.bias_relu(x, bias, dropout_p), inputs, "bias_activation_forward")


def cross_entropy(rows, dtype, dropout_p):
    target = torch.randint(11, (3, rows), device=DEVICE).T
    return Call(
        lambda logits: functional.cross_entropy(logits, target, reduction="none"),
        {"logits": randn(rows, 11, 3, dtype=dtype)},
        "cross_entropy_forward",
    )


def cross_attention(rows, dtype, dropout_p):
    cu_queries, cu_seqlens = (torch.tensor([0, end // 3, end], device=DEVICE) for end in (rows, 7))
    return Call(
        lambda q, kv: functional.varlen_cross_attention(q, kv, cu_queries, cu_seqlens, 64, dropout_p),
        {"q": randn(rows, 2, 16, dtype=dtype), "kv": randn(7, 2, 2, 16, dtype=dtype)},
        "attention_forward",
    )


def batch_norm(rows, dtype, dropout_p):
    return Call(
        lambda x, residual, weight, bias: functional.batch_norm_act(
            x, None, None, weight, bias, True, residual=residual
        ),
        {name: randn(rows, 5, 2, 3, dtype=dtype) for name in ("x", "residual")}
        | {name: randn(5, dtype=dtype) for name in ("weight", "bias")},
        "batch_norm_forward",
    )


def recurrent_layer(rows, dtype, dropout_p):
    def run(x, h_0, weight_ih, weight_hh):
        directions = [functional.RecurrentWeights(weight_ih, weight_hh)] * 2
        return functional.recurrent_layer("lstm", x, directions, h_0, recurrent_dropout_p=dropout_p)[0]

    shapes = {"x": (3, rows, 5), "h_0": (2, rows, 6), "weight_ih": (24, 5), "weight_hh": (24, 6)}
    return Call(
        run, {name: randn(*shape, dtype=dtype, scale=0.5) for name, shape in shapes.items()}, "recurrence_forward"
    )


def crf(rows, dtype, dropout_p):
    tags, mask = torch.randint(3, (2, rows), device=DEVICE).T, torch.rand(rows, 2, device=DEVICE) < 0.8
    shapes = {"emissions": (rows, 2, 3), "transitions": (3, 3), "start": (3,), "end": (3,)}
    return Call(
        lambda emissions, transitions, start, end: functional.crf_log_likelihood(
            emissions, transitions, start, end, tags, mask
        ),
        {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()},
        "crf_forward",
    )


def _fused(make):
    """The kernels that fuse across products take only half precision."""

    @functools.wraps(make)
    def in_half_precision(rows, dtype, dropout_p):
        return make(rows, torch.float16 if dtype == torch.float32 else dtype, dropout_p)

    return in_half_precision


@_fused
def joint_linear(rows, dtype, dropout_p):
    return Call(
        lambda x, a, b, a_bias, b_bias: torch.cat(functional.joint_linear(x, [a, b], [a_bias, b_bias]), dim=1),
        {"x": randn(rows, 24, dtype=dtype)}
        | {name: randn(20, 24, dtype=dtype) for name in "ab"}
        | {name: randn(20, dtype=dtype) for name in ("a_bias", "b_bias")},
        "joint_linear",
    )


@_fused
def linear_add_layer_norm(rows, dtype, dropout_p):
    shapes = {"x": (rows, 20), "weight": (24, 20), "bias": (24,), "residual": (rows, 24)}
    return Call(
        lambda x, weight, bias, residual: functional.linear_add_layer_norm(
            x, weight, bias, residual, None, None, dropout_p=dropout_p
        ),
        {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()},
        "linear_norm_forward",
    )


@_fused
def feed_forward_layer_norm(rows, dtype, dropout_p):
    shapes = {"x": (rows, 24), "up": (40, 24), "up_bias": (40,), "down": (24, 40), "weight": (24,)}
    return Call(
        lambda x, up, up_bias, down, weight: functional.feed_forward_layer_norm(
            x, up, up_bias, down, None, weight, None, 1e-5, dropout_p, "gelu", dropout_p
        ),
        {name: randn(*shape, dtype=dtype, scale=0.5) for name, shape in shapes.items()},
        "feed_forward",
    )


WITH_DROPOUT = [
    recurrent_layer,
    cross_attention,
    linear_add_layer_norm,
    feed_forward_layer_norm,
    masked_attention,
    add_layer_norm_with_sum,
    bias_relu,
    attention,
    qkv_attention,
    add_layer_norm,
    embedding,
]
EVERY_OPERATION = [
    *WITH_DROPOUT,
    crf,
    batch_norm,
    joint_linear,
    layer_norm,
    bias_gelu,
    cross_entropy,
    linear_cross_entropy,
]
