import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml.functional import qkv_attention, scaled_dot_product_attention
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import FLOOR, assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("attention_forward", "attention_key_gradient")


def make_inputs(queries=70, keys=67, dtype=torch.float32, leading=(2, 2), key_leading=None, dim=16, value_dim=16):
    key_leading = leading if key_leading is None else key_leading
    return {
        "query": randn(*leading, queries, dim, dtype=dtype),
        "key": randn(*key_leading, keys, dim, dtype=dtype),
        "value": randn(*key_leading, keys, value_dim, dtype=dtype),
    }


def check(inputs, **options):
    ours, theirs = (
        functools.partial(f, **options) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    return assert_accurate(ours, inputs, KERNELS, plain=theirs)


def random_mask(*shape):
    return torch.rand(shape, device=DEVICE) < 0.7


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 1, 1, 67), (70, 67)], ids=["by key", "by pair"])
@pytest.mark.parametrize("learned", [False, True], ids=["boolean", "learned bias"])
@pytest.mark.usefixtures("either_attention_backward")
def test_masks(dtype, shape, learned):
    inputs = make_inputs(dtype=dtype, leading=(2, 1))
    if learned:
        check(inputs | {"attn_mask": randn(*shape, dtype=dtype).masked_fill(~random_mask(*shape), -torch.inf)})
    else:
        check(inputs, attn_mask=random_mask(*shape))


@given(st.data())
def test_any_rank_and_broadcast(data):
    leading = data.draw(st.lists(st.integers(1, 2), max_size=3))
    queries, keys = data.draw(st.integers(1, 9)), data.draw(st.integers(2, 9))

    def broadcast(shape, least):
        kept = shape[data.draw(st.integers(0, len(shape) - least)) :]
        return [data.draw(st.sampled_from([1, size])) for size in kept]

    inputs = make_inputs(queries, keys, leading=leading, key_leading=broadcast(leading, 0))
    check(inputs | {"attn_mask": randn(*broadcast([*leading, queries], 1), keys)})


@pytest.mark.parametrize(("queries", "keys"), [(70, 20), (20, 70), (1, 130)])
@pytest.mark.parametrize("causal", [False, True])
def test_cross_attention(queries, keys, causal):
    # A lone causal query sees one key, and the gradient of its scores is nothing but rounding.
    check(make_inputs(queries + causal, keys, torch.float16, (1, 2)), is_causal=causal)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("either_attention_backward")
def test_grouped_heads_with_a_mask_for_each_head(dtype):
    inputs = make_inputs(9, 70, dtype, leading=(2, 4), key_leading=(2, 2))
    mask = torch.arange(70, device=DEVICE) < torch.tensor([70, 3, 66, 9], device=DEVICE)[:, None, None]
    check(inputs, attn_mask=mask, enable_gqa=True)


def test_keys_and_values_in_different_groups():
    check(make_inputs(5, 6, leading=(6,), key_leading=(2,)) | {"value": randn(3, 6, 16)}, enable_gqa=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 40), (48, 3)])
def test_values_of_another_size(dim, value_dim):
    check(make_inputs(9, 9, dim=dim, value_dim=value_dim))


@pytest.mark.parametrize("scale", [0.9, -0.3, 0.0])
def test_any_scale(scale):
    check(make_inputs(9, 9), scale=scale)


def test_a_float32_bias_on_half_precision_inputs():
    inputs = make_inputs(9, 9, torch.bfloat16) | {"attn_mask": randn(9, 9)}
    # The bias's gradient is float32, but it comes from a bfloat16 computation.
    assert_accurate(scaled_dot_product_attention, inputs, KERNELS, floor=FLOOR[torch.bfloat16])


@pytest.mark.usefixtures("either_backend")
def test_a_mask_together_with_causal():
    inputs, mask = make_inputs(9, 9), random_mask(2, 1, 1, 9)
    ours = scaled_dot_product_attention(**inputs, attn_mask=mask, is_causal=True)
    torch.testing.assert_close(
        ours, F.scaled_dot_product_attention(**inputs, attn_mask=mask.expand(2, 1, 9, 9).tril()).nan_to_num()
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_together_with_a_learned_bias(dtype):
    inputs = make_inputs(70, 40, dtype, (1, 2)) | {"attn_mask": randn(2, 70, 40, dtype=dtype)}
    torch.manual_seed(1)
    one_hot = torch.eye(40, dtype=dtype, device=DEVICE).expand(1, 2, 40, 40)
    keep = scaled_dot_product_attention(inputs["query"] * 0, inputs["key"], one_hot, dropout_p=0.3) != 0
    assert keep.float().mean().item() == pytest.approx(0.7, abs=0.03)

    def plain(query, key, value, attn_mask):
        return ((query @ key.mT / 4 + attn_mask).softmax(-1) * keep / 0.7) @ value

    assert_accurate(functools.partial(scaled_dot_product_attention, dropout_p=0.3), inputs, KERNELS, plain)


@pytest.mark.usefixtures("either_backend")
def test_a_causal_bias_object():
    from torch.nn.attention.bias import causal_lower_right

    inputs, mask = make_inputs(2, 4), torch.ones(2, 4, dtype=torch.bool, device=DEVICE).tril(2)
    ours = scaled_dot_product_attention(**inputs, attn_mask=causal_lower_right(2, 4))
    torch.testing.assert_close(ours, F.scaled_dot_product_attention(**inputs, attn_mask=mask))


def counting_values(mask):
    zeros = torch.zeros(1, 1, 256, 16, device=DEVICE)
    inputs = {"query": zeros[:, :, :2], "key": zeros, "value": zeros + torch.arange(256.0, device=DEVICE)[:, None]}
    operation = functools.partial(scaled_dot_product_attention, attn_mask=mask.to(DEVICE))
    return output_and_gradients(operation, inputs, torch.ones_like(inputs["query"]))[0]


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("queries", [1, 2], ids=["by key", "by pair"])
@pytest.mark.parametrize(
    ("hidden", "count", "expected", "value_gradient"),
    [
        (False, 128, 191.5, 2 / 128),
        (-torch.inf, 128, 191.5, 2 / 128),
        (torch.finfo().min, 128, 191.5, 2 / 128),
        (False, 256, 0, 0),
        (-torch.inf, 256, 0, 0),
        (torch.finfo().min, 256, 127.5, 2 / 256),
    ],
)
def test_ways_of_hiding_keys(queries, hidden, count, expected, value_gradient):
    mask = torch.ones(queries, 256, dtype=torch.bool) if hidden is False else torch.zeros(queries, 256)
    mask[:, :count] = hidden
    results = counting_values(mask)
    assert results["output"].unique().tolist() == pytest.approx([expected])
    assert results["value"][0, 0, -1, 0].item() == pytest.approx(value_gradient)
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("additive", [False, True])
def test_tiles_of_padding_are_never_read(additive):
    """A tile that was computed and then masked would still turn its NaN values into a NaN result."""
    inputs = make_inputs(5, 256, torch.float16, (1, 1))
    real = (torch.arange(256, device=DEVICE) // 64 == 2)[None]
    expected, grad = output_and_gradients(functools.partial(scaled_dot_product_attention, attn_mask=real), inputs)
    inputs["value"].masked_fill_(~real.T, torch.nan)
    mask = real.float().log() if additive else real.expand(5, 256)
    ours, _ = output_and_gradients(functools.partial(scaled_dot_product_attention, attn_mask=mask), inputs, grad)
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_inputs(batch, queries, keys):
    check(make_inputs(queries, keys, leading=(batch, 2)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_output_lies_in_memory_as_the_query_does(order):
    query = torch.empty_permuted((2, 3, 5, 16), order, device=DEVICE).normal_()
    assert scaled_dot_product_attention(query, query, query).stride() == query.stride()


def test_one_projection_in_either_order():
    qkv, mask = randn(9, 2, 3, 2, 16).transpose(0, 1), random_mask(2, 1, 1, 9)
    results = assert_accurate(lambda qkv: qkv_attention(qkv, mask), {"qkv": qkv}, KERNELS)
    assert results["qkv"].stride() == qkv.stride()


@pytest.mark.gpu
def test_more_sequences_and_heads_than_a_second_grid_axis_takes():
    inputs = make_inputs(3, 3, torch.float16, (9000, 8))
    alone = scaled_dot_product_attention(**{name: tensor[-1:] for name, tensor in inputs.items()})
    assert torch.equal(scaled_dot_product_attention(**inputs)[-1:], alone)
