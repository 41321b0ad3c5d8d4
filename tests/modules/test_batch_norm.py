import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedml import modules
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.twins import CLOSE, assert_twins, perturbed

SHAPES = {"BatchNorm1d": (6, 3), "BatchNorm2d": (2, 3, 4, 2), "BatchNorm3d": (2, 3, 2, 2, 2)}


def twins(name, **options):
    theirs = perturbed(getattr(nn, name)(3, **options, device=DEVICE))
    ours = getattr(modules, name)(3, **options, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in SHAPES),
        ("BatchNorm2d", {"momentum": None}),
        ("BatchNorm2d", {"affine": False, "eps": 0.1, "momentum": 0.7}),
        ("BatchNorm1d", {"track_running_stats": False}),
    ],
    ids=str,
)
def test_training_and_then_evaluating(name, options):
    pair = twins(name, **options)
    for training in (True, True, True, False):
        x = 2 * randn(*SHAPES[name]) + 1
        assert_twins(*(norm.train(training) for norm in pair), lambda norm, x=x: norm(x.clone().requires_grad_()))
        torch.testing.assert_close(*(norm.state_dict() for norm in pair), **CLOSE)


@pytest.mark.usefixtures("either_backend")
def test_tracking_turned_off_later_and_empty_batches_leave_the_statistics():
    pair, x = twins("BatchNorm2d"), randn(*SHAPES["BatchNorm2d"])
    assert_twins(*pair, lambda norm: norm(x[:0]))
    for norm in pair:
        norm.track_running_stats = False
    assert_twins(*pair, lambda norm: norm(x))
    torch.testing.assert_close(*(norm.state_dict() for norm in pair), rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "message"), [((1, 3, 1, 1), "more than 1 value per channel"), ((2, 3), "4D input")])
def test_torch_s_errors(shape, message, launches):
    for norm in twins("BatchNorm2d"):
        with pytest.raises(ValueError, match=message):
            norm(randn(*shape))


@pytest.mark.usefixtures("either_backend")
def test_with_a_residual_and_an_activation():
    ours, theirs = modules.BatchNormAct2d(3, activation="silu", device=DEVICE), twins("BatchNorm2d")[1]
    ours.load_state_dict(theirs.state_dict())
    x, residual = randn(2, 2, 3, 4, 2)
    assert_twins(ours, theirs, lambda norm: norm(x, residual) if norm is ours else F.silu(norm(x) + residual))
    assert copy.deepcopy(ours).num_batches_tracked == 1


def test_converting_to_sync_batch_norm_cannot_drop_the_activation():
    with pytest.raises(TypeError, match="cannot be converted"):
        nn.SyncBatchNorm.convert_sync_batchnorm(modules.BatchNormAct2d(3))
    assert "activation" in dict(inspect.getmembers(modules.BatchNormAct2d(3)))


def test_compiled_it_updates_the_running_statistics(launches):
    torch.compiler.reset()
    (ours, theirs), x = twins("BatchNorm2d", momentum=None), randn(*SHAPES["BatchNorm2d"])
    ours.compile(fullgraph=True, backend="aot_eager")
    for scale in (1, 3):
        assert_twins(ours, theirs, lambda norm, scale=scale: norm(scale * x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **CLOSE)
    assert "merge_moments" in launches
