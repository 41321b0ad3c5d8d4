"""XGBoost's JSON model. What it has no place for goes in `learner.attributes`, under "fusedml"."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedml.models import folder
from fusedml.models.trees import objectives, xgboost_categories
from fusedml.models.trees.inputs import Categories
from fusedml.models.trees.objectives import LOGISTIC, SOFTMAX, SQUARED_ERROR
from fusedml.models.trees.tree import Tree

FORMAT_VERSION = 1

_NO_PARENT = 2**31 - 1
_NODE_FIELDS = {
    "left": ("left_children", np.int32),
    "right": ("right_children", np.int32),
    "feature": ("split_indices", np.int32),
    "value": ("split_conditions", np.float32),
    "missing_left": ("default_left", bool),
    "gain": ("loss_changes", np.float32),
    "cover": ("sum_hessian", np.float32),
    "weight": ("base_weights", np.float32),
}


class Best(NamedTuple):
    """Of a fit that stopped early."""

    iteration: int
    score: float


class Model(NamedTuple):
    objective: str
    base_score: float  # as a prediction: for the logistic loss, a probability
    trees: list[list[Tree]]  # for each output
    parallel_trees: int  # in each round
    features: int
    feature_names: list[str] | None
    categories: Categories | None
    classes: np.ndarray | None
    best: Best | None

    @property
    def base_margin(self) -> float:
        score = torch.tensor(self.base_score, dtype=torch.float64)
        return float(objectives.margins_of(LOGISTIC, score) if self.objective == LOGISTIC else score)


def write(model: Model, path: Path, parameters: dict[str, Any]) -> None:
    outputs, parallel, count = len(model.trees), model.parallel_trees, len(model.trees[0])
    order = [(k, first + i) for first in range(0, count, parallel) for k in range(outputs) for i in range(parallel)]
    own = {"format": FORMAT_VERSION, "parameters": parameters, "categories": model.categories}
    if model.classes is not None:
        labels = model.classes.astype(str) if model.classes.dtype.kind in "SMm" else model.classes
        own |= {"classes": labels.tolist(), "classes_dtype": model.classes.dtype.str}
    settings = (
        {"softmax_multiclass_param": {"num_class": str(outputs)}}
        if model.objective == SOFTMAX
        else {"reg_loss_param": {"scale_pos_weight": "1"}}
    )
    booster = {
        "cats": xgboost_categories.encode(model.categories),
        "gbtree_model_param": {"num_parallel_tree": str(parallel), "num_trees": str(len(order))},
        "iteration_indptr": list(range(0, len(order) + 1, outputs * parallel)),
        "tree_info": [k for k, _ in order],
        "trees": [_tree_as_json(model.trees[k][i], index, model.features) for index, (k, i) in enumerate(order)],
    }
    learner = {
        "attributes": {
            "fusedml": json.dumps(own, default=int),
            **{f"best_{name}": str(value) for name, value in zip(Best._fields, model.best or (), strict=False)},
            "scikit_learn": json.dumps({"_estimator_type": "regressor" if model.classes is None else "classifier"}),
        },
        "feature_names": model.feature_names or [],
        "feature_types": ["float" if each is None else "c" for each in model.categories or ()],
        "gradient_booster": {"model": booster, "name": "gbtree"},
        "learner_model_param": {
            "base_score": f"{model.base_score:.9E}",
            "boost_from_average": "1",
            "num_class": str(outputs if model.objective == SOFTMAX else 0),
            "num_feature": str(model.features),
            "num_target": "1",
        },
        "objective": {"name": model.objective, **settings},
    }
    # XGBoost's parser does not decode \u escapes.
    text = json.dumps({"learner": learner, "version": [3, 1, 0]}, separators=(",", ":"), ensure_ascii=False)
    with folder.replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def _tree_as_json(tree: Tree, index: int, features: int) -> dict[str, Any]:
    size, splits, by_set = len(tree.left), np.flatnonzero(tree.left >= 0), sorted(tree.right_sets)
    parents, kinds = np.full(size, _NO_PARENT), np.zeros(size, int)
    parents[tree.left[splits]], parents[tree.right[splits]], kinds[by_set] = splits, splits, 1
    sizes = [len(tree.right_sets[node]) for node in by_set]
    fields = {
        # A float32's shortest digits give it back exactly, in half the space of a float64's.
        key: getattr(tree, name).astype(str).astype(float) if dtype is np.float32 else getattr(tree, name).astype(int)
        for name, (key, dtype) in _NODE_FIELDS.items()
    }
    return {key: values.tolist() for key, values in fields.items()} | {
        "categories": [int(code) for node in by_set for code in tree.right_sets[node]],
        "categories_nodes": by_set,
        "categories_segments": list(accumulate(sizes, initial=0))[:-1],
        "categories_sizes": sizes,
        "id": index,
        "parents": parents.tolist(),
        "split_type": kinds.tolist(),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(features),
            "num_nodes": str(size),
            "size_leaf_vector": "1",
        },
    }


def read(path: Path) -> tuple[Model, dict[str, Any]]:
    """Also returns the parameters that it was fitted with, if it is ours."""
    content = folder.read_json(path)
    try:
        return _parsed(content["learner"], content["version"])
    except _RefusedError as error:
        raise ValueError(f"{path} {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not an XGBoost JSON model: {fault}") from error


class _RefusedError(Exception):
    pass


def _parsed(learner: dict[str, Any], version: list[int]) -> tuple[Model, dict[str, Any]]:
    attributes, sizes, booster = learner["attributes"], learner["learner_model_param"], learner["gradient_booster"]
    own, objective = json.loads(attributes.get("fusedml", "{}")), learner["objective"]["name"]
    if own and own["format"] != FORMAT_VERSION:
        raise _RefusedError(f"is in format {own['format']} and this fusedml reads {FORMAT_VERSION}: upgrade it")
    if objective not in objectives.METRICS or booster["name"] != "gbtree" or int(sizes.get("num_target", 1)) != 1:
        raise _RefusedError(f"must be a gbtree for one target, with one of {', '.join(objectives.METRICS)}")
    features, stored = int(sizes["num_feature"]), booster["model"]
    outputs, parallel = (
        int(sizes["num_class"]) if objective == SOFTMAX else 1,
        int(stored["gbtree_model_param"]["num_parallel_tree"]),
    )
    groups = stored["tree_info"]
    _require(0 < features < 2**28 and 0 < outputs <= len(groups) and parallel > 0, "its sizes make no sense")
    _require(len(groups) == int(stored["gbtree_model_param"]["num_trees"]) == len(stored["trees"]), "trees are missing")
    trees: list[list[Tree]] = [[] for _ in range(outputs)]
    for group, tree in zip(groups, stored["trees"], strict=True):
        trees[range(outputs).index(group)].append(_tree_from_json(tree, features))
    _require({len(each) for each in trees} == {len(groups) // outputs // parallel * parallel}, "a round is not whole")
    best = None
    if "best_iteration" in attributes:  # as XGBoost's estimators predict
        best = Best(max(int(attributes["best_iteration"]), 0), float(attributes.get("best_score", "nan")))
        trees = [each[: (best.iteration + 1) * parallel] for each in trees]

    scores = np.array(sizes["base_score"].strip("[]").split(","), np.float32)
    _require(np.isfinite(scores).all() and len(scores) in (1, outputs), "its base_score makes no sense")
    if len(scores) > 1:
        trees = [[first.shifted(score), *rest] for (first, *rest), score in zip(trees, scores, strict=True)]
    names, cats = learner.get("feature_names") or None, stored.get("cats", {})
    if not own.get("categories") and not xgboost_categories.has_true_names(cats, version):
        raise _RefusedError("names categories outside ASCII, which XGBoost stores whole only from 3.4")
    categories = xgboost_categories.decode(cats, own.get("categories"))
    _require(all(each is None or len(each) == features for each in (names, categories)), "its columns do not add up")
    classes = None if objective == SQUARED_ERROR else np.arange(max(outputs, 2))
    if classes is not None and own:
        classes = np.array(own["classes"], own["classes_dtype"]).reshape(classes.shape)
    base_score = float(scores[0]) if len(scores) == 1 else 0.0
    model = Model(objective, base_score, trees, parallel, features, names, categories, classes, best)
    return model, dict(own.get("parameters", {}))


def _tree_from_json(stored: dict[str, Any], features: int) -> Tree:
    if int(stored["tree_param"].get("size_leaf_vector", 1)) > 1:
        raise _RefusedError("has leaves with several outputs, which are not read")
    size = int(stored["tree_param"]["num_nodes"])
    with np.errstate(over="ignore"):
        fields = {name: np.array(stored[key], dtype).reshape(size) for name, (key, dtype) in _NODE_FIELDS.items()}
    spans = zip(stored["categories_nodes"], stored["categories_segments"], stored["categories_sizes"], strict=True)
    codes = np.array(stored["categories"], np.int64)
    tree = Tree(
        **fields, right_sets={range(size).index(node): codes[at:][:count].reshape(count) for node, at, count in spans}
    )

    splits = tree.left >= 0
    children = np.concatenate([tree.left[splits], tree.right[splits]])
    # A node that has one parent at most, and a root that has none, rule out a cycle that a row could reach.
    is_tree = size > 0 and ((children > 0) & (children < size)).all() and len(np.unique(children)) == len(children)
    _require(is_tree, "the nodes of a tree do not join up")
    _require(((tree.feature[splits] >= 0) & (tree.feature[splits] < features)).all(), "a split is on no feature")
    _require(np.isfinite(np.delete(tree.value, list(tree.right_sets))).all(), "a threshold or a leaf is not finite")
    if len(codes) and not 0 <= codes.min() <= codes.max() < 256:
        raise _RefusedError("splits on a category's code that is outside 0 to 255")
    return tree.without_unreachable_nodes()


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
