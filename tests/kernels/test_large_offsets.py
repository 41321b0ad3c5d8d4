"""Offsets past 2**31 elements."""

import pytest
import torch

import fusedml
from fusedml import functional
from tests.support import DEVICE
from tests.support.accuracy import output_and_gradients, randn
from tests.support.launches import poisoned_allocations


def test_attention_reads_tokens_that_lie_far_apart(launches):
    with poisoned_allocations(False):  # untouched, the gaps take no memory
        storage = torch.empty(2**31 + 48, dtype=torch.float16, device=DEVICE)
    qkv = storage.as_strided((3, 3, 1, 16), (2**30, 16, 16, 1)).copy_(randn(3, 3, 1, 16))
    cu_seqlens = torch.tensor([0, 3], device=DEVICE)

    def attend(qkv):
        return functional.varlen_qkv_attention(qkv, cu_seqlens, 3)

    expected, grad = output_and_gradients(attend, {"qkv": qkv.contiguous()})
    torch.testing.assert_close(output_and_gradients(attend, {"qkv": qkv}, grad)[0], expected, rtol=0, atol=0)


def test_an_embedding_at_the_end_of_a_huge_table(launches):
    with poisoned_allocations(False):
        table = torch.empty(2**25 + 1, 64, dtype=torch.float16, device=DEVICE)
    table[-1], vector = randn(64), randn(64, dtype=torch.float16)
    ids = torch.tensor([2**25], dtype=torch.int32, device=DEVICE)
    ours = functional.embedding_layer_norm([ids], [table], vector, vector)
    torch.testing.assert_close(ours, functional.layer_norm(table[-1:], (64,), vector, vector))


def attention(x):
    cu_seqlens = torch.arange(0, len(x) + 1, 16, device=DEVICE)
    return functional.varlen_qkv_attention(x.view(-1, 3, 4, 64), cu_seqlens, 16)


def loss(x):
    weight = torch.linspace(-0.1, 0.1, 16 * 768, device=DEVICE).view(16, 768).half()
    target = torch.arange(len(x), device=DEVICE) % 16
    return functional.linear_cross_entropy(x, weight, None, target, reduction="none")


def logits_loss(x):
    return functional.cross_entropy(x, torch.arange(len(x), device=DEVICE) % 16, reduction="none")


def normalize(x):
    return functional.layer_norm(x, (768,))


def activate(x):
    return functional.bias_gelu(x, None)


def assert_the_last_rows_stand_alone(operation, x):
    y = operation(x)
    grad_y = torch.randn_like(y)
    [grad_x] = torch.autograd.grad(y, x, grad_y)
    alone, _ = output_and_gradients(operation, {"x": x[-32:]}, grad_y[-32:])
    torch.testing.assert_close({"output": y[-32:], "x": grad_x[-32:]}, alone, rtol=2e-3, atol=1e-3)


@pytest.mark.gpu
def test_the_last_rows_of_a_huge_batch_equal_the_same_rows_alone():
    """One test for all of them, so that they never want the memory at the same time."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**31 // 768 // 16 * 16 + 64, 768, dtype=torch.float16, device=DEVICE, requires_grad=True)
    with fusedml.use_backend("triton"):
        for operation in (attention, loss, logits_loss, normalize, activate):
            assert_the_last_rows_stand_alone(operation, x)
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "strides", [(2**30, 4, 1), (4, 2**30, 1), (3, 1, 2**30)], ids=["images", "channels", "positions"]
)
def test_batch_norm_reads_values_that_lie_far_apart(strides, launches):
    with poisoned_allocations(False):
        storage = torch.empty(2**31 + 48, dtype=torch.float16, device=DEVICE)
    x = storage.as_strided((3, 3, 3), strides).copy_(randn(3, 3, 3))

    def normalize(x):
        return functional.batch_norm(x, None, None, training=True)

    expected, grad = output_and_gradients(normalize, {"x": x.contiguous()})
    torch.testing.assert_close(output_and_gradients(normalize, {"x": x}, grad)[0], expected, rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_batch_norm_over_more_than_2_to_the_31_elements(layout):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    few = randn(2, 64, 32, 32, dtype=torch.float16).to(memory_format=layout)
    results = []
    for x in (few, few.repeat(2**14 + 1, 1, 1, 1).to(memory_format=layout)):
        y = functional.batch_norm_act(x.requires_grad_(), None, None, training=True)
        results.append([y[-2:].clone(), torch.autograd.grad(y, x, x.detach())[0][-2:].clone()])
    torch.testing.assert_close(*results, rtol=0, atol=5e-3)
