import copy
import pickle

import pytest
import torch

import fusedml
from fusedml.optim import AdamW
from tests.support import DEVICE, DTYPES
from tests.support.accuracy import assert_within_rule, randn

SHAPES = [(3, 1500), (1,), (), (0,), (2048,), (7, 5)]


@pytest.fixture(autouse=True, params=["triton", "reference"])
def backend(request, launches):
    with fusedml.use_backend(request.param):
        yield request.param


def make_params(dtype=torch.float32):
    return [randn(*shape, dtype=dtype).requires_grad_() for shape in SHAPES]


def copies(params, dtype=None):
    return [param.detach().to(dtype, copy=True).requires_grad_() for param in params]


def give_gradients(*param_lists, scale=1.0):
    for params in zip(*param_lists, strict=True):
        grad = torch.randn_like(params[0]) * scale
        for param in params:
            param.grad = grad.to(param.dtype, copy=True)


def step_together(ours, theirs, steps=3):
    ours_params, their_params = ([p for g in each.param_groups for p in g["params"]] for each in (ours, theirs))
    for _ in range(steps):
        give_gradients(ours_params, their_params)
        ours.step()
        theirs.step()
    torch.testing.assert_close(ours_params, their_params)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.0), "eps": 1e-3, "weight_decay": 0.3}]
)
def test_follows_torch_with_clipping(dtype, options, backend, launches):
    params = make_params(dtype)
    singles, doubles = copies(params, torch.float32), copies(params, torch.float64)
    ours = AdamW(params, 0.01, max_grad_norm=50.0, **options)
    theirs, exact = (torch.optim.AdamW(each, 0.01, **options) for each in (singles, doubles))
    for scale in (3.0, 0.1, 1.0, 0.01):
        give_gradients(params, singles, doubles, scale=scale)
        grads = [param.grad.clone() for param in params]
        ours.step()
        for optimizer, each in ((theirs, singles), (exact, doubles)):
            norm = torch.nn.utils.clip_grad_norm_(each, 50.0)
            optimizer.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
        torch.testing.assert_close([param.grad for param in params], grads, rtol=0, atol=0)

    for param, single, double in zip(params, singles, doubles, strict=True):
        assert_within_rule("weight", ours.master_weight(param), single, double)
        assert torch.equal(param, ours.master_weight(param).to(dtype))
        for name in ("exp_avg", "exp_avg_sq"):
            assert_within_rule(name, ours.state[param][name], theirs.state[single][name], exact.state[double][name])
    assert launches == (["block_norm", "optimizer_step"] * 4 if backend == "triton" else [])


@pytest.mark.parametrize("step", [0, 3, 498, 501, 100_000])
def test_bias_correction_is_accurate_at_any_step(step):
    updates = []
    for kind, dtype in ((AdamW, torch.float32), (torch.optim.AdamW, torch.float64)):
        param = torch.zeros(1, dtype=dtype, device=DEVICE, requires_grad=True)
        optimizer, param.grad = kind([param], lr=1.0), torch.ones_like(param)
        state = {"step": torch.tensor(float(step)), "exp_avg": torch.zeros(1), "exp_avg_sq": torch.zeros(1)}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        optimizer.step()
        updates.append(param.item())
    assert updates[0] == pytest.approx(updates[1], rel=1e-6)


def test_groups_and_parameters_that_miss_steps():
    params = make_params()
    others = copies(params)
    ours, theirs = (
        kind([{"params": each[:2], "lr": 0.1}, {"params": each[2:], "weight_decay": 0.0}])
        for kind, each in ((AdamW, params), (torch.optim.AdamW, others))
    )
    give_gradients(params[1:], others[1:])
    ours.step()
    theirs.step()
    step_together(ours, theirs)
    assert [ours.state[param]["step"].item() for param in params[:2]] == [3, 4]


def test_any_layout_and_alignment():
    params = [
        randn(4, 3, 2, 2).to(memory_format=torch.channels_last),
        randn(5, 6).T,
        randn(5, 6)[:, ::2],
        randn(5000)[1:],
    ]
    params = [param.requires_grad_() for param in params]
    others = [param.detach().contiguous().clone().requires_grad_() for param in params]
    ours, theirs = AdamW(params), torch.optim.AdamW(others)
    for _ in range(2):
        give_gradients(others, params)
        ours.step()
        theirs.step()
    torch.testing.assert_close(params, others)


@pytest.mark.parametrize("ours_first", [True, False])
def test_exchanges_state_with_torch(ours_first):
    params = make_params()
    ours, theirs = AdamW(params, amsgrad=True), torch.optim.AdamW(copies(params), amsgrad=True)
    step_together(ours, theirs)
    source, kind = (ours, torch.optim.AdamW) if ours_first else (theirs, AdamW)
    loaded = kind(copies(source.param_groups[0]["params"]), lr=5.0)
    loaded.load_state_dict(copy.deepcopy(source.state_dict()))
    step_together(loaded, source)


def test_load_hooks_see_and_change_the_state():
    source, seen = AdamW(make_params()), []
    source.initialize_state()
    loaded = AdamW(make_params())
    loaded.register_load_state_dict_pre_hook(lambda _, saved: saved["state"][0].update(step=7, note="kept"))
    loaded.register_load_state_dict_post_hook(lambda optimizer: seen.extend(optimizer.state.values()))
    loaded.load_state_dict(copy.deepcopy(source.state_dict()))
    assert (len(seen), seen[0]["step"].item(), seen[0]["note"]) == (len(SHAPES), 7, "kept")


def test_state_of_another_model_is_refused():
    params = make_params()
    source = AdamW(params)
    source.initialize_state()
    with pytest.raises(ValueError, match=r"exp_avg is \[3, 1500\], but its parameter is \[7, 5\]"):
        AdamW(params[::-1]).load_state_dict(source.state_dict())


def test_master_weights_add_up_small_updates_and_survive_a_state_dict():
    param = torch.ones(4, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], lr=1e-3, weight_decay=0)
    for _ in range(8):
        optimizer.step()
        saved, optimizer = optimizer.state_dict(), AdamW([param])
        optimizer.load_state_dict(saved)
    assert optimizer.master_weight(param).tolist() == pytest.approx([0.992] * 4, abs=1e-5)
    assert param.tolist() == [0.9921875] * 4


def test_weights_loaded_after_the_first_step_are_not_lost_to_the_master_copy():
    param = torch.ones(4, dtype=torch.float16, device=DEVICE, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = AdamW([param], lr=1e-3)
    optimizer.step()
    param.data.fill_(7)
    optimizer.step()
    assert param.tolist() == pytest.approx([7] * 4, abs=0.01)


def test_grad_scaler_unscales_before_clipping_and_skips_on_overflow():
    params = make_params()
    others = copies(params)
    ours, theirs = AdamW(params, eps=0.1, max_grad_norm=1.0), torch.optim.AdamW(others, eps=0.1)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024.0)

    def scaled_step(factor):
        ours.zero_grad()
        scaler.scale(factor * sum(param.square().sum() for param in params)).backward()
        scaler.step(ours)
        scaler.update()

    scaled_step(1.0)
    sum(param.square().sum() for param in others).backward()
    norm = torch.nn.utils.clip_grad_norm_(others, 1.0)
    theirs.step()
    torch.testing.assert_close((params, ours.grad_norm), (others, norm))

    before = copy.deepcopy((params, ours.state_dict()["state"]))
    scaled_step(torch.inf)
    torch.testing.assert_close((params, ours.state_dict()["state"]), before, rtol=0, atol=0)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("as_tensor", [False, True])
def test_schedulers(as_tensor):
    params = make_params()
    ours = AdamW(params, torch.tensor(0.1, device=DEVICE) if as_tensor else 0.1)
    theirs = torch.optim.AdamW(copies(params), 0.1)
    schedules = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=9) for each in (ours, theirs)]
    for _ in range(3):
        step_together(ours, theirs, steps=1)
        for schedule in schedules:
            schedule.step()


def test_a_copy_trains_its_own_parameters():
    optimizer = AdamW(make_params(), max_grad_norm=1.0)
    step_together(optimizer, pickle.loads(pickle.dumps(optimizer)))


def test_backward_on_weights_that_have_since_moved_raises():
    param = randn(3).requires_grad_()
    loss, param.grad = param.square().sum(), torch.ones_like(param)
    AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_sparse_gradients_are_refused():
    param = randn(3).requires_grad_()
    param.grad = torch.ones_like(param).to_sparse()
    with pytest.raises(TypeError, match="dense"):
        AdamW([param]).step()
