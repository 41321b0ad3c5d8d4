from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusedml
from fusedml.functional import varlen_attention, varlen_cross_attention, varlen_qkv_attention
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("attention_forward", "attention_key_gradient")


def offsets(lengths, dtype=torch.int32):
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=dtype, device=DEVICE)


def check(lengths, dtype=torch.float32, heads=2, dim=16, spare=0, **options):
    qkv = randn(sum(lengths) + spare, 3, heads, dim, dtype=dtype)
    cu_seqlens = offsets(lengths)
    return assert_accurate(
        lambda qkv: varlen_qkv_attention(qkv, cu_seqlens, max(lengths), **options), {"qkv": qkv}, KERNELS
    )


def dropout_mask(lengths, heads, p, dtype, seed=1):
    """Reads the kernel's mask, [tokens, heads, key], off its output: uniform weights, and one-hot values."""
    longest = max(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths])
    v = torch.eye(longest)[positions, None].expand(-1, heads, -1).to(DEVICE, dtype)
    if seed is not None:
        torch.manual_seed(seed)
    return varlen_attention(torch.zeros_like(v), torch.zeros_like(v), v, offsets(lengths), longest, p) != 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_around_tile_edges(dtype, causal):
    check([0, 1, 63, 65, 0, 129, 64], dtype, heads=1, is_causal=causal)


@pytest.mark.parametrize(("dim", "dtype"), list(zip([1, 26, 48, 80, 256, 256], DTYPES * 2, strict=True)))
def test_head_sizes(dim, dtype):
    check([35, 7], dtype, dim=dim)


@pytest.mark.parametrize("causal", [False, True])
def test_the_tiles_for_long_sequences(causal):
    cu_seqlens = offsets([200, 30])
    assert_accurate(
        lambda qkv: varlen_qkv_attention(qkv, cu_seqlens, 1024, is_causal=causal),
        {"qkv": randn(230, 3, 1, 16, dtype=torch.float16)},
        KERNELS,
    )


@given(lengths=st.lists(st.integers(0, 80), max_size=4), spare=st.integers(0, 70), causal=st.booleans())
def test_any_packing(lengths, spare, causal):
    check([*lengths, 5], torch.float16, heads=1, spare=spare, is_causal=causal)


@pytest.mark.parametrize(
    ("longest", "dtype", "passes"),
    [(64, torch.float16, 1), (64, torch.float32, 2), (128, torch.bfloat16, 1), (129, torch.bfloat16, 2)],
)
def test_backward_is_one_pass_if_a_tile_holds_the_keys(longest, dtype, passes, launches):
    check([longest, 0, 17], dtype, heads=1, spare=200)
    assert len(launches) == 1 + passes


def test_too_low_a_max_seqlen_cannot_pass_for_right():
    from fusedml import kernels

    cu_seqlens = offsets([70])
    results, _ = output_and_gradients(
        lambda qkv: kernels.varlen_attention([qkv], cu_seqlens, cu_seqlens, None, 64, 0.0, False),
        {"qkv": randn(70, 3, 1, 16).half()},
    )
    assert results["qkv"][:, 0].isnan().all()


@given(
    counts=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 140)), min_size=1, max_size=3), spare=st.integers(0, 3)
)
def test_other_queries_than_the_keys(counts, spare):
    queries, keys = zip(*counts, (1, 2), strict=True)
    cu_queries, cu_seqlens = offsets(queries), offsets(keys)

    def plain(q, kv):
        outputs = []
        for own, others in zip(q[: sum(queries)].split(queries), kv[: sum(keys)].split(keys), strict=True):
            outputs.append((own[:, 0] @ others[:, 0, 0].T / 4).softmax(-1) @ others[:, 1, 0])
        return torch.cat([*outputs, q.new_zeros(spare, 16)])[:, None]

    def ours(q, kv):
        return varlen_cross_attention(q, kv, cu_queries, cu_seqlens, max(keys))

    inputs = {"q": randn(sum(queries) + spare, 1, 16), "kv": randn(sum(keys) + spare, 2, 1, 16)}
    assert_accurate(ours, inputs, KERNELS, plain)
    assert_accurate(ours, {name: tensor.half() for name, tensor in inputs.items()}, KERNELS, plain)
    with fusedml.use_backend("reference"):
        expected, grad = output_and_gradients(plain, inputs)
        torch.testing.assert_close(output_and_gradients(ours, inputs, grad)[0], expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_tokens_past_key_counts_attend_but_are_not_attended_to(dtype):
    check([70, 5, 9], dtype, key_counts=torch.tensor([3, 5, 0], device=DEVICE))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_slots_after_the_last_sequence_are_zero_whatever_they_hold(dtype):
    qkv = randn(8, 3, 2, 16, dtype=dtype)
    qkv[5:] = torch.nan
    results, _ = output_and_gradients(lambda qkv: varlen_qkv_attention(qkv, offsets([3, 2]), 3), {"qkv": qkv})
    for result in results.values():
        assert (result[5:] == 0).all()
        assert result[:5].isfinite().all()


def test_separate_strided_inputs():
    inputs = {
        "q": randn(2, 40, 16).transpose(0, 1),
        "k": randn(43, 2, 35)[3:, :, 1:17],
        "v": randn(40, 16, 2).transpose(1, 2),
    }
    cu_seqlens = offsets([33, 7], torch.int64)
    assert_accurate(lambda q, k, v: varlen_attention(q, k, v, cu_seqlens, 33), inputs, KERNELS)


def test_large_scores():
    cu_seqlens = offsets([70])
    qkv = randn(70, 3, 1, 16, dtype=torch.bfloat16, scale=6)
    assert_accurate(lambda qkv: varlen_qkv_attention(qkv, cu_seqlens, 70), {"qkv": qkv}, KERNELS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.usefixtures("either_attention_backward")
def test_dropout_uses_one_mask_forward_and_backward(dtype, causal):
    lengths, p = [70, 19], 0.3
    cu_seqlens, keep = offsets(lengths), dropout_mask(lengths, 2, p, dtype)

    def plain(qkv):
        outputs = []
        for start, end in pairwise(cu_seqlens.tolist()):
            q, k, v = qkv[start:end].permute(1, 2, 0, 3)
            scores = q @ k.mT / 4
            if causal:
                scores = scores + torch.full_like(scores, -torch.inf).triu(1)
            kept = scores.softmax(-1) * keep[start:end, :, : end - start].transpose(0, 1)
            outputs.append((kept @ v / (1 - p)).transpose(0, 1))
        return torch.cat(outputs)

    qkv = randn(sum(lengths), 3, 2, 16, dtype=dtype)
    assert_accurate(lambda qkv: varlen_qkv_attention(qkv, cu_seqlens, 70, p, causal), {"qkv": qkv}, KERNELS, plain)


def test_dropout_masks_are_independent():
    keep = dropout_mask([128, 128], 2, 0.1, torch.float16).float()
    again = dropout_mask([128, 128], 2, 0.1, torch.float16, seed=None).float()
    assert keep.mean().item() == pytest.approx(0.9, abs=0.005)
    others = [again, keep.roll(128, 0), keep.roll(1, 1)]
    others += [keep.roll(shift, dim) for dim in (0, 2) for shift in (1, 2, 8, 9, 16, 64)]
    for other in others:
        assert abs(torch.corrcoef(torch.stack([keep.flatten(), other.flatten()]))[0, 1]) < 0.025


def test_dropping_everything_gives_zeros():
    results, _ = output_and_gradients(
        lambda qkv: varlen_qkv_attention(qkv, offsets([9]), 9, 1.0), {"qkv": randn(9, 3, 1, 16)}
    )
    assert all((result == 0).all() for result in results.values())


@pytest.mark.parametrize("cu_seqlens", [[0, 10, 900], [3, 900, -5, 12], [-70, 2**31 - 1]])
def test_bad_offsets_that_the_host_cannot_see_stay_in_bounds(cu_seqlens, launches):
    from fusedml import kernels

    cu_seqlens = torch.tensor(cu_seqlens, device=DEVICE)
    output_and_gradients(
        lambda qkv: kernels.varlen_attention([qkv], cu_seqlens, cu_seqlens, None, 4, 0.0, False),
        {"qkv": randn(20, 3, 1, 16).half()},
    )
    assert tuple(launches) == KERNELS
