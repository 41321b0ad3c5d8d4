"""Accuracy and repeatability at the sizes of real models, and the settings that only matter on a GPU.

Without a GPU the same code runs at small sizes, so that no mistake in it waits for one.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import fusedml
from fusedml import functional
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, output_and_gradients, randn
from tests.support.operations import EVERY_OPERATION, Call

pytestmark = pytest.mark.usefixtures("launches")


def size(real, small):
    return real if ON_GPU else small


def attention(dtype, dim, longest, causal):
    lengths = torch.randint(size(longest, 30) // 4, size(longest, 30) + 1, (size(4096 // longest, 2),))
    cu_seqlens = F.pad(lengths.cumsum(0), (1, 0)).to(DEVICE)
    return Call(
        lambda qkv: functional.varlen_qkv_attention(qkv, cu_seqlens, longest, is_causal=causal),
        {"qkv": randn(lengths.sum(), 3, size(4, 1), dim, dtype=dtype)},
        "attention_key_gradient",
    )


def layer_norm(dtype, rows, width):
    matrices = {name: randn(size(rows, 3), width, dtype=dtype) for name in ("x", "residual")}
    vectors = {name: randn(width, dtype=dtype) for name in ("weight", "bias", "input_bias")}
    return Call(functional.add_layer_norm, matrices | vectors, "layer_norm_backward")


def bias_gelu(dtype, rows, width):
    inputs = {"x": randn(size(rows, 3), width, dtype=dtype), "bias": randn(width, dtype=dtype)}
    return Call(functional.bias_gelu, inputs, "bias_activation_backward")


def embedding(dtype):
    sizes, tokens = {"words": size(30522, 9), "positions": size(512, 4), "types": 2}, size(32768, 20)
    # Cubing skews the ids, as word frequencies are skewed.
    ids = [(torch.rand(tokens, device=DEVICE) ** 3 * rows).long() for rows in sizes.values()]
    return Call(
        lambda weight, bias, **tables: functional.embedding_layer_norm(ids, list(tables.values()), weight, bias),
        {name: randn(rows, 256, dtype=dtype) for name, rows in sizes.items()}
        | {name: randn(256, dtype=dtype) for name in ("weight", "bias")},
        "run_sum",
    )


def loss(dtype, width):
    rows, classes = size(4915, 9), size(30522, 30)
    target = torch.randint(classes, (rows,), device=DEVICE)
    inputs = {"hidden": randn(rows, width, dtype=dtype), "bias": randn(classes, dtype=dtype)}
    inputs["weight"] = randn(classes, width, dtype=dtype, scale=width**-0.5)
    return Call(
        functools.partial(functional.linear_cross_entropy, target=target, reduction="none"), inputs, "logit_statistics"
    )


def sublayers(dtype, width):
    def run(x, qkv, out, up, down, **vectors):
        a, b, c, d, e = vectors.values()
        y, x = functional.joint_linear(x, qkv.unbind(), [a] * 3)
        x = functional.linear_add_layer_norm(y[:, :width] * y[:, width:-width] + y[:, -width:], out, b, x, c, d)
        return functional.feed_forward_layer_norm(x, up, None, down, e, c, d)

    shapes = {"qkv": (3, width, width), "out": (width, width), "up": (4 * width, width), "down": (width, 4 * width)}
    inputs = {name: randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5) for name, shape in shapes.items()}
    inputs |= {"x": randn(size(32771, 3), width, dtype=dtype)} | {name: randn(width, dtype=dtype) for name in "abcde"}
    return Call(run, inputs, "layer_norm_backward" if dtype == torch.float32 else "feed_forward_backward")


def batch_norm(dtype, channels, side, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = randn(size(64, 2), size(channels, 3), side, size(side, 1), dtype=dtype).to(memory_format=layout)
    return Call(
        lambda x, residual: functional.batch_norm_act(
            x, None, None, training=True, residual=residual, activation="silu"
        ),
        {"x": x, "residual": torch.randn_like(x)},
        "batch_norm_sums",
    )


def recurrence(dtype, cell, units, batch):
    units, gates, lengths = (
        size(units, 5),
        {"lstm": 4, "gru": 3}[cell],
        torch.randint(1, size(100, 4), (size(batch, 2),)),
    )
    batch_sizes = (torch.arange(lengths.max())[:, None] < lengths).sum(1)

    def run(x, weights):
        directions = [functional.RecurrentWeights(*pair) for pair in weights]
        return functional.recurrent_layer(cell, x, directions, batch_sizes=batch_sizes)[0]

    weights = randn(2, 2, gates * units, units, dtype=dtype, scale=units**-0.5)
    return Call(run, {"x": randn(lengths.sum(), units, dtype=dtype), "weights": weights}, "recurrence_backward")


CALLS = [
    (attention, 64, 128, False),
    (attention, 64, 2048, True),
    (attention, 128, 1024, False),
    (attention, 256, 512, True),
    (layer_norm, 65537, 256),
    (layer_norm, 8192, 768),
    (layer_norm, 2048, 4096),
    (bias_gelu, 8192, 3072),
    (sublayers, 128),
    (sublayers, 256),
    (batch_norm, 64, 56, True),
    (batch_norm, 64, 56, False),
    (batch_norm, 2048, 7, False),
    (recurrence, "lstm", 128, 64),
    (recurrence, "lstm", 512, 64),
    (recurrence, "gru", 1000, 300),
    (embedding,),
    (loss, 256),
    (loss, 768),
]


def call_id(call):
    return "-".join([call[0].__name__, *map(str, call[1:])])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spec", CALLS, ids=call_id)
def test_accurate_and_the_same_every_time(spec, dtype):
    call = spec[0](dtype, *spec[1:])
    assert_accurate(call.run, call.inputs, [call.kernel])
    first, grad = output_and_gradients(call.run, call.inputs)
    for _ in range(size(5, 1)):  # a race would show as a difference
        torch.testing.assert_close(output_and_gradients(call.run, call.inputs, grad)[0], first, rtol=0, atol=0)


@pytest.mark.parametrize("spec", [CALLS[0], CALLS[-2]], ids=call_id)
def test_float32_products_follow_the_tf32_setting(spec):
    from fusedml.kernels.launch import dot_precision

    call = spec[0](torch.float32, *spec[1:])
    exact = call.run(**call.inputs)
    assert dot_precision(torch.float32) == "tf32x3"
    torch.set_float32_matmul_precision("high")
    try:
        assert dot_precision(torch.float32) == "tf32"
        # Triton truncates operands to TF32's 10 bits where cuBLAS rounds, and backward chains three products.
        results = assert_accurate(call.run, call.inputs, [call.kernel], floor=2**-8)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(results["output"], exact) != ON_GPU  # the interpreter has no TF32


@pytest.mark.gpu
def test_autocast_gives_the_dtypes_of_torch():
    x, target = randn(4, 32, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    with torch.autocast("cuda", torch.float16):
        assert functional.layer_norm(x, (32,)).dtype == F.layer_norm(x, (32,)).dtype == torch.float32
        ours, theirs = functional.linear_cross_entropy(x, x, None, target), F.cross_entropy(F.linear(x, x), target)
        assert ours.dtype == theirs.dtype
        q = x.float()[:, None]
        assert functional.varlen_attention(q, q, q, target[:1], 1).dtype == torch.float16


@pytest.mark.gpu
@pytest.mark.parametrize("make", EVERY_OPERATION)
def test_inductor_keeps_the_kernels(make, launches):
    torch.compiler.reset()
    call = make(300, torch.float32, 0.0)
    expected, grad = output_and_gradients(call.run, call.inputs)
    launches.clear()
    torch.testing.assert_close(
        output_and_gradients(torch.compile(call.run, fullgraph=True), call.inputs, grad)[0], expected
    )
    assert call.kernel in launches


@pytest.mark.gpu
@pytest.mark.parametrize("make", EVERY_OPERATION)
def test_graph_replays_follow_the_random_state_of_eager_calls(make):
    call = make(300, torch.bfloat16, 0.2)
    leaves = [tensor.requires_grad_() for tensor in call.inputs.values()]

    def run():
        output = call.run(**call.inputs)
        return [output.detach(), *torch.autograd.grad(output.square().sum(), leaves)]

    torch.manual_seed(0)
    expected = [run() for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    torch.manual_seed(0)
    for each in expected:
        graph.replay()
        torch.testing.assert_close(results, each, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_launch_on_the_device_of_their_tensors():
    x = randn(64, 64).to("cuda:1")
    with fusedml.use_backend("triton"):
        torch.testing.assert_close(functional.layer_norm(x, (64,)), F.layer_norm(x, (64,)))
