"""Beside the real xgboost package: its splits, and its JSON format both ways."""

import json
from contextlib import nullcontext
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from fusedml.models import trees
from fusedml.models.trees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.support.tables import frame, table

xgboost = pytest.importorskip("xgboost")
CITIES, READS_UTF8 = ["São Paulo", "Rio", "北京"], tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 4)
TASKS = {
    "Regressor": lambda y: y,
    "Classifier": lambda y: (y > 0).astype(int),
    "softmax": lambda y: np.digitize(y, [-1, 2]),
}


def kind_of(task):
    return "Regressor" if task == "Regressor" else "Classifier"


def outputs(model, x):
    return getattr(model, "predict_proba", model.predict)(x)


def stored_trees(model, path):
    model.save_model(path)
    return json.loads(path.read_bytes())["learner"]["gradient_booster"]["model"]["trees"]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "options", [{}, {"gamma": 4, "reg_alpha": 0.5, "reg_lambda": 3, "min_child_weight": 6}], ids=str
)
def test_its_very_splits_when_each_value_has_its_own_bin(task, options, tmp_path):
    (x, y), options = table(600), options | {"n_estimators": 3, "max_depth": 3}
    weights = np.random.default_rng(0).random(600) + 0.5
    ours = getattr(trees, f"GradientBoosting{kind_of(task)}")(**options).fit(x, TASKS[task](y), weights)
    theirs = getattr(xgboost, f"XGB{kind_of(task)}")(**options).fit(x, TASKS[task](y), sample_weight=weights)
    for own, other in zip(*(stored_trees(model, tmp_path / "model.json") for model in (ours, theirs)), strict=True):
        for name in ("left_children", "split_indices", "default_left"):
            assert own[name] == other[name]
        splits = np.array(own["left_children"]) >= 0
        for name in ("split_conditions", "loss_changes", "sum_hessian"):
            np.testing.assert_allclose(np.array(own[name])[splits], np.array(other[name])[splits], rtol=1e-4)
    np.testing.assert_allclose(outputs(ours, x), outputs(theirs, x), atol=1e-5)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-5)


@pytest.mark.parametrize("family", ["GradientBoosting", "RandomForest"])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("make", [table, frame])
def test_xgboost_gives_our_predictions(family, task, make, tmp_path):
    (x, y), (new_x, _), kind = make(400), make(300, seed=5), getattr(trees, family + kind_of(task))
    if make is table:
        x[::7, 1], new_x[::5, 1], new_x[1::5, 0] = np.inf, np.inf, -np.inf
    else:
        new_x["kind"] = new_x["kind"].cat.reorder_categories(sorted(new_x["kind"].cat.categories))
    ours, path = kind(n_estimators=4, max_depth=5).fit(x, TASKS[task](y)), tmp_path / "model.json"
    ours.save_model(path)
    theirs = getattr(xgboost, f"XGB{kind_of(task)}")(enable_categorical=True)
    theirs.load_model(path)
    np.testing.assert_allclose(outputs(theirs, new_x), outputs(ours, new_x), atol=1e-5)
    loaded = kind().load_model(path)
    np.testing.assert_array_equal(outputs(loaded, new_x), outputs(ours, new_x))
    assert loaded.get_params() == ours.get_params()

    theirs.save_model(path)  # which keeps our attributes
    np.testing.assert_array_equal(outputs(kind().load_model(path), new_x), outputs(ours, new_x))


@pytest.mark.parametrize("task", TASKS)
def test_we_give_xgboost_s_predictions(task, tmp_path):
    (x, y), (new_x, new_y) = frame(400), frame(300, seed=5)
    theirs = getattr(xgboost, f"XGB{kind_of(task)}")(enable_categorical=True, early_stopping_rounds=2)
    theirs.fit(x, TASKS[task](y), eval_set=[(new_x, TASKS[task](new_y))], verbose=False).save_model(tmp_path / "m.json")
    ours = getattr(trees, f"GradientBoosting{kind_of(task)}")().load_model(tmp_path / "m.json")
    np.testing.assert_allclose(outputs(ours, new_x), outputs(theirs, new_x), atol=1e-5)


def test_a_split_of_a_category_s_missing_values_from_the_rest(tmp_path):
    x = pd.DataFrame({"kind": pd.Categorical(["a", "b", None, None] * 10)})
    ours, theirs = GradientBoostingRegressor(n_estimators=2).fit(x, [0, 0, 1, 1] * 10), xgboost.XGBRegressor()
    ours.save_model(tmp_path / "model.json")
    theirs.load_model(tmp_path / "model.json")
    np.testing.assert_allclose(theirs.predict(x), ours.predict(x), atol=1e-6)


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(CITIES, marks=pytest.mark.skipif(not READS_UTF8, reason="this XGBoost garbles such names")),
        *(
            np.array([7, 3, 90], kind)
            for kind in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
        ),
    ],
    ids=str,
)
def test_xgboost_matches_every_column_s_categories_by_name(names, tmp_path):
    def table_of(rows):
        return pd.DataFrame({"a": np.array(list("wxyz"))[rows % 4], "b": np.array(names)[rows % 3]}).astype("category")

    rows, path, theirs = np.arange(120), tmp_path / "model.json", xgboost.XGBRegressor(enable_categorical=True)
    ours = GradientBoostingRegressor(n_estimators=5).fit(table_of(rows), 50.0 * (rows % 2) + rows % 3)
    ours.save_model(path)
    GradientBoostingRegressor().load_model(path).save_model(path)
    theirs.load_model(path)
    lacking_one = table_of(np.array([1, 2, 3]))
    np.testing.assert_array_equal(theirs.predict(lacking_one), ours.predict(lacking_one))


def test_names_outside_ascii_are_matched_or_refused_both_ways(tmp_path):
    x, y, path = pd.DataFrame({"city": pd.Categorical(CITIES * 9)}), [0, 1, 2] * 9, tmp_path / "model.json"
    for fitted, loaded in permutations([GradientBoostingRegressor(), xgboost.XGBRegressor(enable_categorical=True)]):
        fitted.fit(x, y).save_model(path)
        with nullcontext() if READS_UTF8 else pytest.raises(ValueError, match=r"outside ASCII|can't decode"):
            loaded.load_model(path)
            np.testing.assert_allclose(loaded.predict(x), fitted.predict(x), atol=1e-6)


def test_a_pruned_model_is_saved_without_its_deleted_nodes(tmp_path):
    (x, y), path = table(300), tmp_path / "model.json"
    theirs = xgboost.XGBRegressor(n_estimators=3, tree_method="exact", gamma=30).fit(x, y)
    assert any(tree["tree_param"]["num_deleted"] != "0" for tree in stored_trees(theirs, path))
    for tree in stored_trees(GradientBoostingRegressor().load_model(path), path):
        assert len(tree["parents"]) == 1 + 2 * sum(child >= 0 for child in tree["left_children"])
    again = xgboost.XGBRegressor()
    again.load_model(path)
    np.testing.assert_array_equal(again.predict(x), theirs.predict(x))


@pytest.mark.usefixtures("either_backend")
def test_one_huge_target_leaves_the_other_predictions_alone():
    x = np.c_[np.arange(60) % 2, np.arange(60) == 0]
    y = np.where(x[:, 1], 1e9, x[:, 0])
    model = GradientBoostingRegressor(n_estimators=12, max_depth=2, learning_rate=1, reg_lambda=0).fit(x, y)
    np.testing.assert_allclose(model.predict(x)[1:], y[1:], atol=1e-4)


def test_the_best_iteration_is_saved(tmp_path):
    ours = GradientBoostingRegressor(early_stopping_rounds=1).fit(*table(100), eval_set=[table(100, seed=5)])
    ours.save_model(tmp_path / "model.json")
    for loaded in (GradientBoostingRegressor(), xgboost.XGBRegressor()):
        loaded.load_model(tmp_path / "model.json")
        assert (loaded.best_iteration, loaded.best_score) == (ours.best_iteration, ours.best_score)


def first_tree(learner):
    return learner["gradient_booster"]["model"]["trees"][0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda learner: learner.pop("objective"), "damaged, or is not an XGBoost JSON model: it has no 'objective'"),
        (lambda learner: learner["objective"].update(name="rank:ndcg"), "must be a gbtree for one target"),
        (lambda learner: learner["attributes"].update(fusedml='{"format": 2}'), "in format 2"),
        (lambda learner: learner["gradient_booster"]["model"]["trees"].pop(), "trees are missing"),
        (lambda learner: first_tree(learner)["left_children"].__setitem__(1, 1), "do not join up"),
        (lambda learner: first_tree(learner)["right_children"].__setitem__(0, 999), "do not join up"),
        (lambda learner: first_tree(learner)["split_indices"].__setitem__(0, 4), "on no feature"),
        (lambda learner: first_tree(learner)["split_conditions"].__setitem__(0, None), "not finite"),
        (lambda learner: first_tree(learner)["default_left"].pop(), "damaged"),
    ],
)
def test_a_damaged_file_is_refused_and_the_model_kept(damage, message, tmp_path):
    (x, y), path = table(100), tmp_path / "model.json"
    model = GradientBoostingRegressor(n_estimators=2).fit(x, y)
    model.save_model(path)
    with pytest.raises(ValueError, match="holds a regressor"):
        GradientBoostingClassifier().load_model(path)
    content, before = json.loads(path.read_text()), model.predict(x)
    damage(content["learner"])
    for text, expected in ((json.dumps(content), message), (path.read_text()[:-9], "not valid JSON")):
        path.write_text(text)
        with pytest.raises(ValueError, match=expected):
            model.load_model(path)
    np.testing.assert_array_equal(model.predict(x), before)
