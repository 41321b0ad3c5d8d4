"""Gradient boosting, as XGBoost's `hist` method does it."""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions
from torch import Tensor

from fusedml.models.trees import inputs, objectives
from fusedml.models.trees.estimator import Classifier, Regressor, Training, TreeEstimator
from fusedml.models.trees.objectives import LOGISTIC, SOFTMAX, SQUARED_ERROR
from fusedml.models.trees.tree import Forest, Tree
from fusedml.models.trees.xgboost_json import Best


class _Watched(NamedTuple):
    x: Tensor
    targets: Tensor
    weights: Tensor | None
    margins: Tensor
    losses: list[float]


class _GradientBoosting(TreeEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = TreeEstimator._parameter_constraints | {
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "objective": [None, callable, StrOptions(set(objectives.METRICS))],
        "base_score": [None, Interval(Real, None, None, closed="neither")],
        "early_stopping_rounds": [None, Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        learning_rate: float = 0.3,
        max_depth: int = 6,
        reg_lambda: float = 1.0,
        reg_alpha: float = 0.0,
        gamma: float = 0.0,
        min_child_weight: float = 1.0,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        colsample_bynode: float = 1.0,
        max_bin: int = 256,
        objective: str | Callable[..., Any] | None = None,
        base_score: float | None = None,
        early_stopping_rounds: int | None = None,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self._set(locals())

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        eval_set: Sequence[tuple[Any, Any]] | None = None,
        sample_weight_eval_set: Sequence[Any] | None = None,
        verbose: bool = True,
    ) -> Self:
        """With `early_stopping_rounds`, the last of `eval_set` decides, and only the trees up to its best are kept."""
        if self.early_stopping_rounds is not None and not eval_set:
            raise ValueError("early_stopping_rounds needs an eval_set")
        training = self._prepare(X, y, sample_weight)
        objective, (rows, outputs) = training.objective, training.targets.shape
        if isinstance(self.objective, str) and (self.objective == SQUARED_ERROR) == is_classifier(self):
            raise ValueError(f"objective {self.objective!r} is not one for {type(self).__name__}")
        base_score, start = self._start(training)
        margins, watched = start.repeat(rows, 1), self._watch(training, eval_set or (), sample_weight_eval_set, start)
        derivatives = self._derivatives(training, isinstance(X, Tensor))

        trees: list[list[Tree]] = [[] for _ in range(outputs)]
        for index in self._rounds(verbose):
            pairs = derivatives(margins)
            for output, own in enumerate(trees):
                weights = self._sampled(training)
                own_pairs = pairs[:, output] if weights is None else pairs[:, output] * weights[:, None]
                tree, changes = training.grower.grow(own_pairs, self._newton_step, training.seed())
                margins[:, output] += changes
                own.append(tree)
            for each in watched:
                each.margins.add_(Forest([own[-1:] for own in trees]).sums(each.x))
                each.losses.append(objectives.loss(objective, each.margins, each.targets, each.weights).item())
            if self.early_stopping_rounds and index - np.argmin(watched[-1].losses) >= self.early_stopping_rounds:
                break

        metric = objectives.METRICS[objective]
        self.evals_result_ = {f"validation_{index}": {metric: each.losses} for index, each in enumerate(watched)}
        best = None
        if self.early_stopping_rounds:
            best = Best(int(np.argmin(watched[-1].losses)), min(watched[-1].losses))
            trees = [own[: best.iteration + 1] for own in trees]
        if objective == SOFTMAX:  # older readers of XGBoost's format take one base score, and not one for each class
            trees = [
                [first.shifted(offset), *rest] for (first, *rest), offset in zip(trees, start.tolist(), strict=True)
            ]
        return self._keep(training, base_score, trees, 1, best)

    @property
    def best_iteration(self) -> int:
        return self.best_iteration_

    @property
    def best_score(self) -> float:
        return self.best_score_

    def evals_result(self) -> dict[str, dict[str, list[float]]]:
        return self.evals_result_

    def _newton_step(self, gradient: Tensor, hessian: Tensor) -> Tensor:
        return -self.learning_rate * self._shrunk(gradient) / (hessian + self.reg_lambda)

    def _start(self, training: Training) -> tuple[float, Tensor]:
        """The base score, and each output's first margin. As in XGBoost, a callable's is 0.5."""
        objective, means = training.objective, objectives.weighted_mean(training.targets, training.weights)
        given = 0.5 if self.base_score is None and callable(self.objective) else self.base_score
        if given is not None and objective == LOGISTIC and not 0 < given < 1:
            raise ValueError(f"base_score is a probability for two classes, so it cannot be {given}")
        if given is not None:
            means = torch.full_like(means, given)
        if objective == SOFTMAX:
            start = means if given is not None else objectives.margins_of(SOFTMAX, means)
            return 0.0, (start if given is not None else start - start.mean()).float()
        means = (means.clamp(1e-6, 1 - 1e-6) if objective == LOGISTIC else means).float()
        return means.item(), objectives.margins_of(objective, means.double()).float()

    def _derivatives(self, training: Training, with_tensors: bool) -> Callable[[Tensor], Tensor]:
        targets, custom = training.targets, self.objective
        if not callable(custom):
            return lambda margins: objectives.derivatives(training.objective, margins, targets)
        y = (targets.argmax(1) if training.objective == SOFTMAX else targets[:, 0]).to(torch.float32, copy=True)
        given = y if with_tensors else y.cpu().numpy()
        return lambda margins: objectives.custom_derivatives(custom, margins, given)

    def _watch(
        self, training: Training, sets: Sequence[Any], weights: Sequence[Any] | None, start: Tensor
    ) -> list[_Watched]:
        if not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in sets):
            raise ValueError("eval_set must be a list of (X, y) pairs")
        if weights is not None and len(weights) != len(sets):
            raise ValueError("sample_weight_eval_set must have an entry for each of eval_set")
        watched = []
        for (X, y), given_weights in zip(sets, weights or [None] * len(sets), strict=True):
            x = inputs.features(self, X, training.categories, start.device, reset=False)
            y, own_weights = inputs.vector(self, y, len(x)), inputs.weights(given_weights, len(x), start.device)
            if is_classifier(self):
                classes, codes = inputs.classes_and_codes(y, start.device)
                if len(unknown := classes[~np.isin(classes, self.classes_)]):
                    raise ValueError(f"eval_set has the label {unknown.tolist()[0]!r}, which y does not")
                targets = self._targets_of(
                    torch.from_numpy(np.searchsorted(self.classes_, classes)).to(x.device)[codes]
                )
            else:
                targets = inputs.numbers(y, start.device)[:, None]
            watched.append(_Watched(x, targets, own_weights, start.repeat(len(x), 1), []))
        return watched


class GradientBoostingClassifier(Classifier, _GradientBoosting):
    """XGBoost's XGBClassifier: the logistic loss for two classes, and softmax for more."""


class GradientBoostingRegressor(Regressor, _GradientBoosting):
    """XGBoost's XGBRegressor, on squared error."""
