import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.estimator_checks import check_estimator

import fusedml
from fusedml.models import trees
from fusedml.models.trees import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
    grower,
)
from tests.support import DEVICE
from tests.support.tables import frame, table

STUMP = {"n_estimators": 1, "max_depth": 1, "min_child_weight": 0, "learning_rate": 1}


def all_trees(model):
    return [
        [np.asarray(each).tolist() for each in tree[:-1]]
        + [{node: codes.tolist() for node, codes in tree.right_sets.items()}]
        for own in model._model.trees
        for tree in own
    ]


@pytest.mark.parametrize("name", trees.__all__)
def test_scikit_learn_s_checks(name):
    # scikit-learn excuses its own forests and histogram estimators the same check.
    excused = {"check_sample_weight_equivalence_on_dense_data": "a weight does not move a bag's draws"}
    check_estimator(getattr(trees, name)(n_estimators=6, max_depth=4), expected_failed_checks=excused, on_skip=None)


@pytest.mark.parametrize(
    ("kind", "options", "uncounted"),
    [
        (GradientBoostingClassifier, {"subsample": 0.8, "reg_alpha": 0.1, "colsample_bytree": 0.8}, 4),
        (RandomForestRegressor, {"max_bin": 16}, 0),
        (RandomForestRegressor, {"max_bin": 16}, 64),
    ],
)
def test_the_kernels_grow_the_reference_s_trees(kind, options, uncounted, monkeypatch, launches):
    x, y = frame(300)
    with fusedml.use_backend("reference"):
        theirs = kind(n_estimators=2, max_depth=4, **options).fit(x, y > 0)
        expected = theirs._margins(x)
    monkeypatch.setattr(grower, "_MOST_UNCOUNTED_NODES", {DEVICE.type: uncounted})
    ours = kind(n_estimators=2, max_depth=4, **options).fit(x, y > 0)
    assert all_trees(ours) == all_trees(theirs)
    torch.testing.assert_close(ours._margins(x), expected)
    assert {"bin", "histogram", "subtract", "best_split", "partition", "children", "forest"} <= set(launches)


def test_a_tree_reads_nothing_back_and_a_level_takes_a_few_launches(monkeypatch):
    from fusedml.models.trees.binning import Binned
    from tests.support.launches import recorded_launches

    monkeypatch.setattr(grower, "_MOST_UNCOUNTED_NODES", {"meta": 1024})
    with torch.device("meta"), fusedml.use_backend("triton"), recorded_launches(skip=True) as launched:
        data = Binned(torch.empty(10**6, 28, dtype=torch.uint8), 256, None, torch.empty(28).int(), None)
        grower.Grower(data, 8, [1.0, 0, 0, 1], 1, 0.5).find_splits(
            torch.empty(10**6, 2).int(), torch.empty(2).double(), 0
        )
    assert len(launched) == 8 * 6 - 2


def test_levels_in_batches_give_the_same_trees(monkeypatch):
    x, y = table(500)
    whole = GradientBoostingRegressor(n_estimators=2, colsample_bynode=0.7).fit(x, y)
    monkeypatch.setattr(grower, "_HISTOGRAM_BYTES", 3 * x.shape[1] * 256 * 16)
    assert all_trees(GradientBoostingRegressor(n_estimators=2, colsample_bynode=0.7).fit(x, y)) == all_trees(whole)


def test_the_greatest_depth_costs_only_the_nodes_that_exist():
    x = np.arange(30.0)[:, None]
    model = GradientBoostingRegressor(**STUMP | {"max_depth": 64, "reg_lambda": 0}).fit(x, x[:, 0] ** 3)
    np.testing.assert_allclose(model.predict(x), x[:, 0] ** 3, atol=0.01)
    for name, value in (("max_depth", 65), ("max_depth", 0), ("max_bin", 257)):
        with pytest.raises(ValueError, match=f"'{name}' parameter .* must be an int in the range"):
            GradientBoostingRegressor(**{name: value}).fit(x, x[:, 0])


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize(
    "values",
    [
        [1, 1, np.nan, np.nan],
        [1, 2, np.inf, np.inf],
        [-np.inf, -np.inf, 1, 2],
        [1, np.inf, np.nan, np.nan],
        [1, 2, 1e39, 1e99],
    ],
    ids=str,
)
def test_one_stump_separates(values):
    x = np.array(values)[:, None]
    model = GradientBoostingClassifier(**STUMP).fit(x, [0, 0, 1, 1])
    assert model.predict(x).tolist() == [0, 0, 1, 1]
    assert np.isfinite(model._model.trees[0][0].value).all()


@pytest.mark.parametrize("kind", [GradientBoostingClassifier, RandomForestClassifier])
def test_a_rare_class_constant_columns_and_zero_weights_leave_no_child_empty(kind):
    x = np.column_stack([np.ones(200), np.full(200, np.nan), np.arange(200)])
    y, weights = np.where(np.arange(200) == 7, 2, np.arange(200) // 100), np.arange(200) % 3
    model = kind(n_estimators=30, reg_lambda=0, min_child_weight=0).fit(x, y, weights)
    for tree in (tree for own in model._model.trees for tree in own):
        assert np.isfinite(tree.value).all()
        assert (tree.cover > 0).all()
    assert model.feature_importances_.tolist() == [0, 0, 1]
    assert model.score(x, y, weights) > 0.98


@pytest.mark.parametrize("labels", [["a", "b"], [-1, 1], [True, False], [2.0, 7.0, 5.0], ["ü", "x", "y"]], ids=str)
def test_the_same_labels_come_back_even_from_a_file(labels, tmp_path):
    y = np.repeat(labels, 10)
    x = np.arange(len(y))[:, None]
    GradientBoostingClassifier(n_estimators=5).fit(x, y).save_model(tmp_path / "model.json")
    predicted = GradientBoostingClassifier().load_model(tmp_path / "model.json").predict(x)
    assert (predicted.tolist(), predicted.dtype) == (y.tolist(), y.dtype)


def test_a_second_fit_is_the_same_and_another_seed_is_not():
    x, y = frame(400)
    first, again, other = (RandomForestRegressor(n_estimators=3, random_state=seed).fit(x, y) for seed in (0, 0, 1))
    assert all_trees(first) == all_trees(pickle.loads(pickle.dumps(again))) != all_trees(other)


def test_categories_split_by_set_and_go_by_name():
    x = pd.DataFrame({"kind": pd.Categorical(list("abcdef") * 10)})
    model = GradientBoostingRegressor(**STUMP, reg_lambda=0).fit(x, x["kind"].isin(list("adf")).astype(float))
    other = pd.DataFrame({"kind": pd.Categorical(["f", "b", "new", None], ["new", "f", "b"])})
    predicted = model.predict(other)
    np.testing.assert_allclose(predicted[:2], [1, 0], atol=1e-6)
    assert predicted[2] == predicted[3]
    with pytest.raises(ValueError, match="300 categories, and the most is 255"):
        model.fit(pd.DataFrame({"id": pd.Categorical(range(300))}), np.ones(300))


def test_many_values_share_bins_evenly_even_beside_a_common_one():
    from fusedml.models.trees.binning import bin_features

    x = torch.cat([torch.zeros(9000), torch.rand(1000) + 1]).to(DEVICE)[:, None]
    counts = bin_features(x, 20, [None]).bins.flatten().bincount()
    assert len(counts) >= 13
    assert counts[1:].max() <= 80


def test_a_tensor_stays_where_it_is():
    x, y = (torch.tensor(each, device=DEVICE) for each in table(200))
    model = GradientBoostingClassifier(n_estimators=3).fit(
        x.T.contiguous().T, y > 0, torch.ones_like(y), eval_set=[(x, y > 0)]
    )
    for method in (model.predict, model.predict_proba):
        assert method(x).device == x.device
        np.testing.assert_array_equal(method(x).cpu(), method(x.cpu().numpy()))
    assert model.score(x, y > 0) > 0.8


def test_early_stopping_keeps_the_best_trees():
    (x, y), (test_x, test_y) = table(200), table(200, seed=1)
    model = GradientBoostingRegressor(early_stopping_rounds=3, learning_rate=0.8).fit(x, y, eval_set=[(test_x, test_y)])
    losses = model.evals_result()["validation_0"]["rmse"]
    assert len(losses) == model.best_iteration + 4 < 100
    assert np.sqrt(np.mean((model.predict(test_x) - test_y) ** 2)) == pytest.approx(min(losses))


def test_a_callable_objective():
    x, y = table(200)
    own = GradientBoostingRegressor(n_estimators=4, objective=lambda y, margin: (margin - y, np.ones_like(y)))
    assert all_trees(own.fit(x, y)) == all_trees(GradientBoostingRegressor(n_estimators=4, base_score=0.5).fit(x, y))
    with pytest.raises(FloatingPointError, match="NaN"):
        own.set_params(objective=lambda y, margin: (y * np.nan, y * 0 + 1)).fit(x, y)


def test_a_forest_is_calibrated_for_a_rare_class():
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(20_000, 1))
    model = RandomForestClassifier(n_estimators=5).fit(x, rng.random(len(x)) < np.where(x[:, 0], 0.1, 0.01))
    assert model.predict_proba([[0], [1]])[:, 1] == pytest.approx([0.01, 0.1], rel=0.25)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_forest_with_pure_leaves_keeps_a_rare_class_s_rate(classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    rare = rng.random(len(x)) < 1 / (1 + np.exp(3 - x[:, 0]))
    y = np.where(rare, 0, rng.integers(1, classes, len(x)))
    with torch.inference_mode():
        model = RandomForestClassifier(n_estimators=20, max_depth=8, max_bin=32).fit(x[:2000], y[:2000], np.ones(2000))
    assert model.predict_proba(x[2000:])[:, 0].mean() == pytest.approx(rare.mean(), rel=0.2)


def test_a_forest_learns_targets_in_small_units():
    x, _ = table(200)
    assert RandomForestRegressor(n_estimators=5).fit(x, 1e-9 * x[:, 0]).score(x, 1e-9 * x[:, 0]) > 0.9


def test_one_row_in_a_million_gets_its_own_bin():
    x = np.zeros((10**6, 1), np.float32)
    x[12345] = 1
    model = GradientBoostingRegressor(**STUMP, reg_lambda=0).fit(x, x[:, 0])
    assert model.predict([[0], [1]]) == pytest.approx([0, 1], abs=1e-5)


def test_a_nan_of_either_sign_is_missing():
    x = np.where(np.arange(600) % 3, np.arange(600.0), np.nan)[:, None]
    plain, negative = (
        GradientBoostingRegressor(n_estimators=2).fit(each, np.arange(600), np.ones(600))
        for each in (x, np.where(np.isnan(x), np.copysign(x, -1), x))
    )
    assert all_trees(plain) == all_trees(negative)


def test_cuts_follow_the_weights():
    x = np.random.default_rng(0).random((5000, 1))
    y, weights = np.sin(2000 * x[:, 0].clip(max=0.01)), np.where(x[:, 0] < 0.01, 100, 1)
    assert GradientBoostingRegressor(n_estimators=20).fit(x, y, weights).score(x, y, weights) > 0.99


def test_mistakes_name_their_cause():
    x = pd.DataFrame({"size": pd.Categorical([10, 20, 30])})
    model = GradientBoostingClassifier(n_estimators=1).fit(x, [0, 1, 0], verbose=False)
    with pytest.raises(ValueError, match="pass a frame, or its codes from 0 to 2"):
        model.predict(torch.tensor([[10.0]]))
    with pytest.raises(ValueError, match="has '10', and in training had another type"):
        model.predict(x.astype(str))
    with pytest.raises(ValueError, match="column 'day' holds times"):
        model.fit(x.assign(day=pd.Timestamp(0)), [0, 1, 0])
    with pytest.raises(ValueError, match="y has missing labels"):
        model.fit(x, ["a", None, "b"])


def test_weights_too_small_to_split_get_a_warning():
    with pytest.warns(UserWarning, match="no node can split"):
        trees.RandomForestRegressor(n_estimators=1).fit(*table(50), np.full(50, 1 / 50))
