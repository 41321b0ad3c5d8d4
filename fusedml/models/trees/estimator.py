"""What the four estimators share: checking input, predicting, and saving."""

import os
import time
import warnings
from collections.abc import Iterator
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fusedml.functional.trees import MOST_BINS, Penalties
from fusedml.models.trees import inputs, objectives, xgboost_json
from fusedml.models.trees.binning import bin_features
from fusedml.models.trees.grower import MOST_DEPTH, Grower
from fusedml.models.trees.objectives import LOGISTIC, SOFTMAX, SQUARED_ERROR
from fusedml.models.trees.tree import Forest, Tree

_SECONDS_BEFORE_PROGRESS = 2
_MOST_CLASSES = 1000


class Training(NamedTuple):
    grower: Grower
    objective: str
    targets: Tensor  # [rows, outputs]; one-hot for softmax
    weights: Tensor | None
    categories: inputs.Categories | None
    random: np.random.RandomState
    draws: torch.Generator

    def seed(self) -> int:
        return int(self.random.randint(2**31))


class TreeEstimator(BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_estimators": [Interval(Integral, 1, None, closed="left")],
        "max_depth": [Interval(Integral, 1, MOST_DEPTH, closed="both")],
        "max_bin": [Interval(Integral, 2, MOST_BINS, closed="both")],
        **{
            name: [Interval(Real, 0, None, closed="left")]
            for name in ("reg_lambda", "reg_alpha", "gamma", "min_child_weight")
        },
        **{
            name: [Interval(Real, 0, 1, closed="right")]
            for name in ("subsample", "colsample_bytree", "colsample_bynode")
        },
        "random_state": ["random_state"],
        "device": [None, str, torch.device],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @property
    def feature_importances_(self) -> np.ndarray:
        """As in XGBoost, each feature's mean gain in the splits on it, scaled to add up to 1."""
        check_is_fitted(self)
        trees = [tree for own in self._model.trees for tree in own]
        features, gains = (
            np.concatenate([getattr(t, name)[t.left >= 0] for t in trees]) for name in ("feature", "gain")
        )
        uses = np.bincount(features, minlength=self.n_features_in_)
        means = np.bincount(features, gains, self.n_features_in_) / np.maximum(uses, 1)
        return means / (means.sum() or 1)

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """As XGBoost's JSON, which XGBoost reads if the name ends in .json."""
        check_is_fitted(self)
        values = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in self.get_params().items()
        }
        plain = {name: value for name, value in values.items() if isinstance(value, (int, float)) and name != "device"}
        xgboost_json.write(self._model, Path(path), plain)

    def load_model(self, path: str | os.PathLike[str]) -> Self:
        """Takes the place of whatever this estimator has learned, and of its parameters but `device`."""
        model, parameters = xgboost_json.read(Path(path))
        if (model.classes is not None) != is_classifier(self):
            raise ValueError(
                f"{path} holds a {'regressor' if model.classes is None else 'classifier'}, unlike {self!r}"
            )
        self._forget()
        defaults = type(self)(device=self.device).get_params()
        self.set_params(**{name: parameters.get(name, default) for name, default in defaults.items()})
        self.n_features_in_ = model.features
        if model.feature_names is not None:
            self.feature_names_in_ = np.array(model.feature_names, object)
        if model.classes is not None:
            self.classes_ = model.classes
        return self._adopt(model)

    def _set(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _prepare(self, X: Any, y: Any, sample_weight: Any) -> Training:
        self._validate_params()
        self._forget()
        device, categories = inputs.device_for(self.device, X), inputs.categories_in(X)
        x = inputs.features(self, X, categories, device, reset=True)
        y, weights = inputs.vector(self, y, len(x)), inputs.weights(sample_weight, len(x), device)
        objective = SQUARED_ERROR
        if is_classifier(self):
            self.classes_, codes = inputs.classes_and_codes(y, device)
            if not 2 <= len(self.classes_) <= _MOST_CLASSES:
                raise ValueError(
                    f"y must have from 2 to {_MOST_CLASSES:,} classes, and has {len(self.classes_):,} class(es)"
                )
            objective, targets = LOGISTIC if len(self.classes_) == 2 else SOFTMAX, self._targets_of(codes)
        else:
            targets = inputs.numbers(y, device)[:, None]
        if weights is not None and not weights.all():  # such rows must not place a cut either
            x, targets, weights = (each[weights > 0] for each in (x, targets, weights))
        if weights is not None and weights.sum() < 2 * self.min_child_weight <= len(weights):
            message = "sample_weight adds up to under twice min_child_weight, so no node can split: scale it up"
            warnings.warn(message, stacklevel=3)

        counts = [None if each is None else len(each) for each in categories or [None] * x.shape[1]]
        penalties = Penalties(self.reg_lambda, self.reg_alpha, self.gamma, self.min_child_weight)
        binned, limits = bin_features(x, self.max_bin, counts, weights), penalties.for_splits(self._gain_scale(targets))
        grower = Grower(binned, self.max_depth, limits, self.colsample_bytree, self.colsample_bynode)
        random = check_random_state(self.random_state)
        draws = torch.Generator(device).manual_seed(int(random.randint(2**31)))
        return Training(grower, objective, targets, weights, categories, random, draws)

    def _gain_scale(self, targets: Tensor) -> float:
        return 1.0

    def _targets_of(self, codes: Tensor) -> Tensor:
        indices = torch.arange(len(self.classes_), device=codes.device)
        return (codes[:, None] == (indices[1:] if len(indices) == 2 else indices)).to(torch.uint8)

    def _sampled(self, training: Training) -> Tensor | None:
        """Each row's weight for one tree."""
        if self.subsample == 1:
            return training.weights
        rows, device = len(training.targets), training.targets.device
        kept = torch.rand(rows, generator=training.draws, device=device) < self.subsample
        return kept if training.weights is None else training.weights * kept

    def _shrunk(self, gradient: Tensor) -> Tensor:
        return F.softshrink(gradient, self.reg_alpha) if self.reg_alpha else gradient

    def _rounds(self, verbose: bool = True) -> Iterator[int]:
        """A bar appears on a terminal once the fit has taken a while."""
        start, rounds = time.monotonic(), iter(range(self.n_estimators))
        for index in rounds:
            yield index
            if time.monotonic() - start > _SECONDS_BEFORE_PROGRESS:
                console, total = Console(stderr=True), self.n_estimators
                quiet = not (verbose and (console.is_terminal or console.is_jupyter))
                yield from track(
                    rounds, "Growing trees", total, completed=index + 1, console=console, transient=True, disable=quiet
                )

    def _keep(
        self,
        training: Training,
        base_score: float,
        trees: list[list[Tree]],
        parallel_trees: int,
        best: xgboost_json.Best | None = None,
    ) -> Self:
        names = list(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        columns = self.n_features_in_, names, training.categories, getattr(self, "classes_", None)
        return self._adopt(xgboost_json.Model(training.objective, base_score, trees, parallel_trees, *columns, best))

    def _adopt(self, model: xgboost_json.Model) -> Self:
        self._model, self._forest = model, Forest(model.trees)
        if model.best is not None:
            self.best_iteration_, self.best_score_ = model.best
        return self

    def _forget(self) -> None:
        for name in [name for name in vars(self) if name.endswith("_") or name in ("_model", "_forest")]:
            delattr(self, name)

    def _margins(self, X: Any) -> Tensor:
        check_is_fitted(self)
        x = inputs.features(self, X, self._model.categories, inputs.device_for(self.device, X), reset=False)
        return self._forest.sums(x, self._model.base_margin)


def _like(X: Any, result: Tensor) -> Any:
    return result.to(X.device) if isinstance(X, Tensor) else result.cpu().numpy()


def _on_host(values: Any) -> Any:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values


class Regressor(RegressorMixin, TreeEstimator):
    def predict(self, X: Any) -> Any:
        """A tensor for a tensor, and otherwise an array."""
        return _like(X, self._margins(X)[:, 0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(_on_host(X), _on_host(y), _on_host(sample_weight))


class Classifier(ClassifierMixin, TreeEstimator):
    def predict(self, X: Any) -> Any:
        """A tensor for a tensor if the labels are numbers, and otherwise an array."""
        margins = self._margins(X)
        codes = (margins[:, 0] > 0).long() if margins.shape[1] == 1 else margins.argmax(1)
        if isinstance(X, Tensor) and self.classes_.dtype.kind in "biuf":
            return torch.tensor(self.classes_, device=X.device)[codes.to(X.device)]
        return self.classes_[codes.cpu().numpy()]

    def predict_proba(self, X: Any) -> Any:
        margins = self._margins(X)
        return _like(X, objectives.probabilities(self._model.objective, margins.double()))

    def decision_function(self, X: Any) -> Any:
        """The margins: log-odds for two classes, or else a logit for each."""
        return _like(X, self._margins(X).squeeze(1))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        return super().score(_on_host(X), _on_host(y), _on_host(sample_weight))
