import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedml
from fusedml import models
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.twins import CLOSE, results_and_gradients


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_a_resnet_is_torchvision_s(name):
    theirs = getattr(pytest.importorskip("torchvision").models, name)(num_classes=5).double()
    ours, x = getattr(models, name)(num_classes=5).double(), torch.randn(2, 3, 40, 40).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(
        *(results_and_gradients(model, lambda model: model(x)) for model in (ours, theirs)), **CLOSE
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_through_the_kernels_follows_torch(layout, launches):
    ours = nn.Sequential(models.resnet.Block(2, [(4, 3, 1), (4, 3, 1)]), models.SmallCNN(4, 3, 8, (4, 6), dropout=0))
    ours = ours.to(DEVICE, memory_format=layout)
    theirs = copy.deepcopy(ours)
    for module in theirs.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.__class__ = nn.BatchNorm2d
    x, labels = randn(2, 6, 2, 8, 8), torch.arange(6, device=DEVICE) % 3
    curves = []
    for model, backend in ((ours, "triton"), (theirs, "reference")):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
        for step in range(12):
            with fusedml.use_backend(backend):
                losses.append(F.cross_entropy(model(x[step % 2].to(memory_format=layout)), labels))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        curves.append((losses, model.state_dict()))
    torch.testing.assert_close(*curves, **CLOSE)
    assert losses[-1] < 0.8 * losses[1]
    assert launches.count("batch_norm_backward") == 12 * 5


def test_sync_batch_norm_keeps_the_activations():
    model, x = models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))(x), model(x))
