import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedml.functional import cross_entropy
from tests.support import DEVICE, DTYPES, ON_GPU
from tests.support.accuracy import assert_accurate, output_and_gradients, randn

pytestmark = pytest.mark.usefixtures("launches")
KERNELS = ("cross_entropy_forward", "cross_entropy_backward")


def check(logits, weighted=False, target=None, **options):
    classes = logits.shape[min(1, logits.ndim - 1)]
    if target is None:
        target = torch.randint(classes, logits.shape[:1] + logits.shape[2:], device=DEVICE)
        target.view(-1)[1::3] = -100
    weight = (torch.rand(classes, device=DEVICE) + 0.5).to(logits.dtype) if weighted else None

    def call(function):
        return lambda x: function(x, target, None if weight is None else weight.to(x.dtype), **options)

    return assert_accurate(call(cross_entropy), {"x": logits}, KERNELS, plain=call(F.cross_entropy))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(300, 5), (4, 5001), (2, 21, 9, 33)])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.2)])
def test_accuracy(dtype, shape, weighted, smoothing):
    check(randn(*shape, dtype=dtype, scale=2), weighted, label_smoothing=smoothing, reduction="none")


@given(
    shape=st.lists(st.integers(2, 6), min_size=2, max_size=5),
    weighted=st.booleans(),
    smoothing=st.sampled_from([0.0, 0.1, 1.0]),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_any_rank_and_option(shape, weighted, smoothing, reduction):
    check(randn(*shape), weighted, label_smoothing=smoothing, reduction=reduction)


def test_one_unbatched_row():
    check(randn(7), True, torch.tensor(2, device=DEVICE))


def test_classes_last_in_memory_keep_their_layout():
    logits = randn(2, 9, 12).transpose(1, 2)
    assert check(logits)["x"].stride() == logits.stride()


def test_huge_and_infinite_logits():
    logits = randn(6, 5000) + 1e4
    check(logits, label_smoothing=0.1)
    logits[:, :4500] = -torch.inf
    check(logits, target=torch.full((6,), 4600, device=DEVICE))


def test_ignored_rows_are_never_read():
    logits = randn(2, 9)
    logits[0] = torch.nan
    results, _ = output_and_gradients(
        lambda x: cross_entropy(x, torch.tensor([3, 1], device=DEVICE), ignore_index=3), {"x": logits}
    )
    assert results["output"].isfinite()
    assert (results["x"][0] == 0).all()


def test_every_label_ignored_does_as_torch_does():
    target = torch.full((3,), -100, device=DEVICE)
    ours, grad = output_and_gradients(lambda x: cross_entropy(x, target), {"x": randn(3, 4)})
    theirs, _ = output_and_gradients(lambda x: F.cross_entropy(x, target), {"x": randn(3, 4)}, grad)
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_a_scaled_float16_gradient_does_not_underflow():
    rows = 4096 if ON_GPU else 2
    logits = torch.zeros(rows, 30522, dtype=torch.float16, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type, torch.float16):
        loss = cross_entropy(logits, torch.zeros(rows, dtype=torch.int64, device=DEVICE))
    (loss * rows / 4096 * 65536).backward()
    assert loss.item() == pytest.approx(10.3262, abs=1e-4)
    assert logits.grad[:, 1:].unique().tolist() == pytest.approx([5.24e-4], rel=2e-3)


def test_probabilities_as_targets_go_to_torch(launches):
    logits, target = randn(3, 4), randn(3, 4).softmax(1)
    assert torch.equal(cross_entropy(logits, target), F.cross_entropy(logits, target))
    assert not launches
