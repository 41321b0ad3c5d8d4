"""Random forests: each tree fits the targets' squared error on its own sample of the rows, and margins are averaged."""

import functools
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fusedml.models.trees import objectives
from fusedml.models.trees.estimator import Classifier, Regressor, Training, TreeEstimator
from fusedml.models.trees.objectives import LOGISTIC
from fusedml.models.trees.tree import Tree

_CALIBRATION_PRIOR_ROWS = 2  # holds a small table's margins near where they were


class _RandomForest(TreeEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = TreeEstimator._parameter_constraints | {"bootstrap": ["boolean"]}

    def __init__(
        self,
        *,
        n_estimators: int = 100,
        max_depth: int = 10,
        reg_lambda: float = 0.1,
        reg_alpha: float = 0.0,
        gamma: float = 0.0,
        min_child_weight: float = 1.0,
        bootstrap: bool = True,
        subsample: float = 1.0,
        colsample_bytree: float = 1.0,
        colsample_bynode: float = 0.5,
        max_bin: int = 256,
        random_state: Any = 0,
        device: Any = None,
    ) -> None:
        self._set(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        training = self._prepare(X, y, sample_weight)
        means = objectives.weighted_mean(training.targets, training.weights).float().tolist()
        trees: list[list[Tree]] = [[] for _ in means]
        unseen_sums = torch.zeros_like(training.targets, dtype=torch.float32)
        unseen_counts = unseen_sums.new_zeros(len(unseen_sums))
        for _ in self._rounds():
            weights = self._bagged(training)
            unseen_counts += weights == 0
            for own, targets, mean, sums in zip(trees, training.targets.T, means, unseen_sums.T, strict=True):
                pairs = torch.stack([(mean - targets.float()) * weights, weights], dim=1)
                rule = functools.partial(self._share_of_margin, training.objective, mean)
                tree, outputs = training.grower.grow(pairs, rule, training.seed())
                own.append(tree)
                sums += outputs * (weights == 0)
        if training.objective != objectives.SQUARED_ERROR and len(rows := unseen_counts.nonzero()[:, 0]):
            margins = unseen_sums[rows] * (self.n_estimators / unseen_counts[rows, None])
            row_weights = None if training.weights is None else training.weights[rows]
            scale, offsets = _calibration(training.objective, margins, training.targets[rows], row_weights)
            trees = [
                [tree.shifted(offset / self.n_estimators, scale) for tree in own]
                for own, offset in zip(trees, offsets, strict=True)
            ]
        base_score = {LOGISTIC: 0.5, objectives.SQUARED_ERROR: means[0]}.get(training.objective, 0.0)
        return self._keep(training, base_score, trees, self.n_estimators)

    def _gain_scale(self, targets: Tensor) -> float:
        """So that targets in small units still split."""
        return min(targets.double().var(0, correction=0).min().item(), 1.0) if targets.is_floating_point() else 1.0

    def _bagged(self, training: Training) -> Tensor:
        rows, device = len(training.targets), training.targets.device
        if not self.bootstrap:
            sampled = self._sampled(training)
            return torch.ones(rows, device=device) if sampled is None else sampled.float()
        drawn = torch.randint(rows, (max(round(self.subsample * rows), 1),), generator=training.draws, device=device)
        counts = torch.zeros(rows, device=device).index_add_(0, drawn, torch.ones(len(drawn), device=device))
        return counts if training.weights is None else counts * training.weights

    def _share_of_margin(self, objective: str, mean: float, gradient: Tensor, hessian: Tensor) -> Tensor:
        """A leaf predicts its targets' mean, drawn toward the overall mean as if by `reg_lambda` more rows.

        For a classifier, one Newton step on the log loss would overshoot wildly wherever a class is rare.
        """
        change = -self._shrunk(gradient) / (hessian + self.reg_lambda)
        margin = change if objective == objectives.SQUARED_ERROR else objectives.margins_of(objective, mean + change)
        return margin / self.n_estimators


@torch.inference_mode(False)
@torch.enable_grad()
def _calibration(objective: str, margins: Tensor, targets: Tensor, weights: Tensor | None) -> tuple[float, list[float]]:
    """The scale and offsets that best fit the margins of trees that did not see each row.

    A mean of log-odds is swayed by pure leaves, and without this would make a rare class several times rarer.
    """
    # Copies, which autograd can save even if the fit runs in inference mode.
    margins, weights = margins.double(), None if weights is None else weights.double()
    fitted = margins.new_zeros(1 + margins.shape[1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([fitted], max_iter=30, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = objectives.loss(objective, margins * fitted[0].exp() + fitted[1:], targets, weights)
        value = value + _CALIBRATION_PRIOR_ROWS * fitted.square().sum() / len(margins)
        value.backward()
        return value

    optimizer.step(loss)
    return fitted[0].exp().item(), fitted[1:].tolist()


class RandomForestClassifier(Classifier, _RandomForest):
    """A tree for each class in each bag, or just one for two classes."""


class RandomForestRegressor(Regressor, _RandomForest):
    """The mean of its trees."""
