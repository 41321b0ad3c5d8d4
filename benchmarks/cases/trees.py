"""Boosted trees beside XGBoost's, on the same device and with the same settings. A fit includes its binning."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import OURS, Case, Problem, Provider, Trial, UnsupportedError
from fusedml.models.trees import GradientBoostingClassifier

_TEST_ROWS = 50_000


def _table(problem: Problem, rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """Noisy labels, from sums and products of the first features."""
    generator = torch.Generator(problem.device).manual_seed(seed)
    x = torch.randn((rows, problem["features"]), generator=generator, device=problem.device)
    signal = x[:, :4].sum(1) / 2 + (x[:, :3] * x[:, 3:6]).sum(1) + (3 * x[:, 6]).sin()
    return x, (torch.rand(rows, generator=generator, device=problem.device) < signal.sigmoid()).float()


def _settings(problem: Problem) -> dict[str, Any]:
    sizes = {"n_estimators": problem["trees"], "max_depth": problem["depth"], "max_bin": 256}
    return sizes | {"learning_rate": 0.1, "device": str(problem.device)}


def _ours(problem: Problem) -> tuple[Callable[[Tensor, Tensor], Any], Callable[[Any, Tensor], Tensor]]:
    return GradientBoostingClassifier(**_settings(problem)).fit, lambda model, x: model.predict_proba(x)[:, 1]


def _xgboost(problem: Problem) -> tuple[Callable[[Tensor, Tensor], Any], Callable[[Any, Tensor], Tensor]]:
    """Through its fastest interfaces, which read a tensor where it is."""
    import xgboost

    # A build for the CPU would run there without a word, and be no peer.
    if problem.device.type == "cuda" and not (xgboost.build_info()["USE_CUDA"] and importlib.util.find_spec("cupy")):
        raise UnsupportedError
    settings = _settings(problem) | {"objective": "binary:logistic", "nthread": torch.get_num_threads()}
    rounds = settings.pop("n_estimators")

    def fit(x: Tensor, y: Tensor) -> Any:
        return xgboost.train(settings, xgboost.QuantileDMatrix(_shared(x), _shared(y), max_bin=256), rounds)

    return fit, lambda model, x: torch.as_tensor(model.inplace_predict(_shared(x)), device=x.device)


def _shared(tensor: Tensor) -> Any:
    if tensor.is_cpu:
        return tensor.numpy()
    return importlib.import_module("cupy").from_dlpack(tensor)  # the GPU array that XGBoost takes


def _trial(library: Callable[[Problem], Any], timed: str, problem: Problem) -> Trial:
    (fit, predict), (x, y) = library(problem), _table(problem, problem["rows"], 0)
    test_x, test_y = _table(problem, _TEST_ROWS, 1)

    def test_loss(model: Any) -> dict[str, Tensor]:
        return {"test loss": torch.nn.functional.binary_cross_entropy(predict(model, test_x).float(), test_y)}

    if timed == "fit":
        return Trial(lambda: fit(x, y), test_loss)
    model = fit(x, y)
    return Trial(lambda: predict(model, x), lambda _: test_loss(model))


def _case(timed: str, description: str, target: float) -> Case:
    def work(problem: Problem) -> tuple[float, float]:
        # A fit reads every row's bins and pair at the root, and about half of them on each level below.
        passes = problem["trees"] * (1 + (problem["depth"] - 1) / 2) * (problem["features"] + 8)
        return 0, problem["rows"] * (4 * problem["features"] + (passes if timed == "fit" else 0))

    model = {"trees": 100, "depth": 8}
    return Case(
        f"gbdt_{timed}",
        description,
        {
            OURS: Provider(functools.partial(_trial, _ours, timed)),
            "xgboost": Provider(functools.partial(_trial, _xgboost, timed), needs="xgboost"),
        },
        reference=functools.partial(_trial, _ours, "fit"),
        gpu_sizes=[{"rows": rows, "features": features, **model} for rows in (10**6, 10**7) for features in (28, 100)],
        cpu_sizes=[{"rows": 50_000, "features": 28, **model}],
        toy_size={"rows": 3000, "features": 8, "trees": 3, "depth": 3},
        work=work,
        target=target,
        single_operation=False,
        tokens=lambda problem: problem["rows"],
        tolerance=0.01,
        measures_memory=False,
    )


CASES = [
    _case("fit", "Binning a table and boosting trees on the logistic loss. Test losses agree to 1%.", 2.0),
    _case("predict", "Predicting that table with those trees.", 1.0),
]
