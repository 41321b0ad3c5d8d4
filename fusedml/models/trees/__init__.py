"""Boosted trees and random forests, as scikit-learn estimators with XGBoost's parameter names."""

from fusedml.models.trees.boosting import GradientBoostingClassifier, GradientBoostingRegressor
from fusedml.models.trees.forests import RandomForestClassifier, RandomForestRegressor

__all__ = ["GradientBoostingClassifier", "GradientBoostingRegressor", "RandomForestClassifier", "RandomForestRegressor"]
