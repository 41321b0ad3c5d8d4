"""Every update rule, beside torch's optimizer."""

import copy

import pytest
import torch

from fusedml import optim
from tests.support import DEVICE
from tests.support.accuracy import randn
from tests.support.workloads import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("either_backend")
every_rule = pytest.mark.parametrize("rule", OPTIMIZERS)


def make(package, rule, params):
    return getattr(package, rule.split()[0])(params, 0.01, **OPTIMIZERS[rule])


def twin_params(dtype=torch.float32):
    values = [randn(2100, dtype=dtype), randn(3, 5, dtype=dtype).T, randn(8, dtype=dtype)[::2]]
    return [each.requires_grad_() for each in values], [
        each.detach().float().clone().requires_grad_() for each in values
    ]


def step_together(optimizers, steps, skip_last=False):
    for _ in range(steps):
        for params in list(zip(*(each.param_groups[0]["params"] for each in optimizers), strict=True))[: 3 - skip_last]:
            grad = torch.randn_like(params[0])
            for param in params:
                param.grad = grad.to(param.dtype, copy=True)
        for each in optimizers:
            each.step()


@every_rule
def test_follows_torch_and_exchanges_state_with_it(rule):
    own, other = twin_params()
    ours, theirs = make(optim, rule, own), make(torch.optim, rule, other)
    step_together([ours, theirs], 2, skip_last=True)  # so that one parameter starts late
    step_together([ours, theirs], 2)
    torch.testing.assert_close(own, other)

    swapped = make(torch.optim, rule, own), make(optim, rule, other)
    for new, old in zip(swapped, (ours, theirs), strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    step_together(swapped, 2)
    torch.testing.assert_close(own, other)


@every_rule
def test_half_precision_keeps_a_master_that_follows_torch(rule):
    own, other = twin_params(torch.bfloat16)
    ours = make(optim, rule, own)
    step_together([ours, make(torch.optim, rule, other)], 3)
    torch.testing.assert_close(list(map(ours.master_weight, own)), other)
    torch.testing.assert_close(own, [each.bfloat16() for each in map(ours.master_weight, own)], rtol=0, atol=0)


@every_rule
def test_a_step_that_overflowed_changes_nothing(rule):
    own, other = twin_params()
    ours = make(optim, rule, own)
    ours.found_inf = torch.ones((), device=DEVICE)
    step_together([ours], 1)
    del ours.found_inf
    step_together([ours, make(torch.optim, rule, other)], 2)
    torch.testing.assert_close(own, other)


def test_the_inverse_square_root_schedule():
    optimizer, rates = make(optim, "SGD", twin_params()[0]), []
    schedule = optim.inverse_square_root(optimizer, 4)
    for _ in range(16):
        rates.append(schedule.get_last_lr()[0] / 0.01)
        step_together([optimizer], 1)
        schedule.step()
    assert [rates[index] for index in (0, 1, 3, 15)] == pytest.approx([0.25, 0.5, 1, 0.5])


@pytest.mark.parametrize("rule", ["SGD", "AdamW"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_the_state_follows_parameters_that_are_cast_or_laid_out_anew(rule, dtypes):
    own, other = twin_params(dtypes[0])
    ours, theirs = make(optim, rule, own), make(torch.optim, rule, other)
    step_together([ours, theirs], 1)
    for param, twin in zip(own, other, strict=True):
        param.data = param.data.to(dtypes[1]).contiguous()
        twin.data.copy_(param)
    step_together([ours, theirs], 2)
    torch.testing.assert_close(list(map(ours.master_weight, own)), other, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        ("AdamW", "exp_avg_sq", lambda: torch.ones(5, 3, device=DEVICE).tril()),
        ("AdamW", "step", lambda: torch.tensor(0)),
        ("SGD", "momentum_buffer", lambda: None),
    ],
)
def test_state_that_the_user_resets(rule, name, value):
    own, other = twin_params()
    options = {"momentum": 0.9} if rule == "SGD" else {}
    optimizers = [
        getattr(package, rule)(each, 0.01, **options) for package, each in ((optim, own), (torch.optim, other))
    ]
    step_together(optimizers, 1)
    for optimizer, params in zip(optimizers, (own, other), strict=True):
        optimizer.state[params[1]][name] = value()
    step_together(optimizers, 2)
    torch.testing.assert_close(own, other)


def test_a_moment_of_another_shape_is_refused():
    own = twin_params()[0]
    optimizer = optim.Adam(own)
    step_together([optimizer], 1)
    optimizer.state[own[0]]["exp_avg_sq"] = torch.zeros(4, device=DEVICE)
    with pytest.raises(ValueError, match=r"exp_avg_sq is \[4\], but its parameter is \[2100\]"):
        optimizer.step()


def test_adagrad_shares_its_sums():
    optimizer = optim.Adagrad(twin_params()[0])
    optimizer.share_memory()
    step_together([optimizer], 1)
    assert [state["sum"].is_shared() for state in optimizer.state.values()] == [True] * 3
