"""Ensembles of trees, against a walk that follows the specification one row at a time, and against onnxruntime."""

import operator

import numpy as np
import pytest

import mindrt
from tests.cpu.guarded import load_guarded
from tests.onnx.classical.making import one_node
from tests.onnx.making import assert_same, peer, run

TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne, lambda x, members: x in members]
SPLITS = [-np.inf, -1.5, -1e-45, -0.0, 0.0, 0.1, 1, 2, 3, np.inf]
FEATURES = 5


def random_trees(random, trees, targets, dtype):
    """Each branch leads to leaves or to later branches, which several may share."""
    count = 6 * trees
    modes = random.integers(0, len(TESTS), count).astype(np.uint8)
    sets = [random.choice(SPLITS, random.integers(0, 6)).astype(dtype) for _ in range((modes == 6).sum())]
    attributes = {
        "tree_roots": list(range(0, count, 6)),
        "nodes_modes": modes,
        "nodes_featureids": random.integers(0, FEATURES, count).tolist(),
        "nodes_splits": random.choice([*SPLITS, np.nan], count).astype(dtype),
        "nodes_missing_value_tracks_true": random.integers(0, 2, count).tolist(),
        "membership_values": np.concatenate([[], *(np.append(each, np.nan) for each in sets)]).astype(dtype),
        "leaf_targetids": random.integers(0, targets, count).tolist(),
        "leaf_weights": random.standard_normal(count).astype(dtype),
        "n_targets": targets,
    }
    for side in ("true", "false"):
        later = np.arange(count) + random.integers(1, 4, count)
        is_leaf = (later >= count) | (random.random(count) < 0.3)
        attributes[f"nodes_{side}leafs"] = is_leaf.astype(int).tolist()
        attributes[f"nodes_{side}nodeids"] = np.where(is_leaf, random.integers(0, count, count), later).tolist()
    return attributes, dict(zip(np.flatnonzero(modes == 6), sets, strict=True))


def walked(row, trees, sets, aggregate):
    votes = [[] for _ in range(trees["n_targets"])]
    for place in trees["tree_roots"]:
        is_leaf = False
        while not is_leaf:
            seen = row[trees["nodes_featureids"][place]]
            holds = TESTS[trees["nodes_modes"][place]](seen, sets.get(place, trees["nodes_splits"][place]))
            side = "true" if holds or (np.isnan(seen) and trees["nodes_missing_value_tracks_true"][place]) else "false"
            is_leaf, place = trees[f"nodes_{side}leafs"][place], trees[f"nodes_{side}nodeids"][place]
        votes[trees["leaf_targetids"][place]].append(float(trees["leaf_weights"][place]))
    combine = [lambda each: sum(each) / len(trees["tree_roots"]), sum, min, max][aggregate]
    return [combine(each) if each else 0 for each in votes]


def rows_on_the_splits(random, count, dtype):
    splits = np.array(SPLITS, dtype)
    beside = [np.nextafter(splits, dtype(way)) for way in (-np.inf, np.inf)]
    return random.choice(np.concatenate([splits, splits, *beside, np.full(4, np.nan, dtype)]), (count, FEATURES))


@pytest.mark.parametrize(
    ("trees", "targets", "aggregate", "dtype"),
    [(19, 1, 1, np.float32), (8, 3, 0, np.float64), (1, 2, 2, np.float32), (30, 11, 3, np.float32)],
)
def test_every_mode_on_and_beside_its_threshold(trees, targets, aggregate, dtype):
    random = np.random.default_rng(trees)
    attributes, sets = random_trees(random, trees, targets, dtype)
    x = rows_on_the_splits(random, 1100, dtype)
    source, _ = one_node("TreeEnsemble", x, version=5, aggregate_function=aggregate, **attributes)
    expected = np.array([walked(row, attributes, sets, aggregate) for row in x], dtype)
    native, plain = load_guarded(source), mindrt.load(source, device_options={"native": False})
    assert "native tree_votes" in native.explain() and "tree_votes" not in plain.explain()
    whole = native.run({"x0": x})["y0"]
    assert_same([whole, plain.run({"x0": x})["y0"]], [expected, expected], 1e-6)
    for count in (0, 1, 4, 5, 8, 9, 515):
        np.testing.assert_array_equal(native.run({"x0": x[:count]})["y0"], whole[:count], strict=True)


def listed(votes, prefix, weights):
    """Two trees of one branch each and a lone leaf, for the older operators. Each leaf votes for all of `votes`."""
    leaves = [(0, 1), (0, 2), (1, 1), (1, 2), (2, 0)]
    return {
        "nodes_treeids": [0, 0, 0, 1, 1, 1, 2],
        "nodes_nodeids": [0, 1, 2, 0, 1, 2, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0, 1, 0, 0, 0],
        "nodes_values": [1.0, 0, 0, 0.5, 0, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 0],
        "nodes_truenodeids": [1, 0, 0, 2, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 1, 0, 0, 0],
        f"{prefix}_treeids": [tree for tree, _ in leaves for _ in votes],
        f"{prefix}_nodeids": [node for _, node in leaves for _ in votes],
        f"{prefix}_ids": [*votes] * len(leaves),
        f"{prefix}_weights": np.random.default_rng(1).uniform(*weights, len(votes) * len(leaves)).tolist(),
    }


X = np.array([[1, 0], [2, 0], [0, 1], [3, 3], [np.nan, np.nan], [1, 0.5]], np.float32)


@pytest.mark.parametrize(
    ("votes", "weights", "attributes"),
    [
        ([0], (0, 0.3), {"classlabels_int64s": [5, 7]}),
        ([0], (-1, 1), {"classlabels_strings": ["no", "yes"]}),
        ([0], (-1, 1), {"classlabels_int64s": [0, 1], "post_transform": "LOGISTIC", "base_values": [-0.4]}),
        (
            [0, 1, 2],
            (-1, 1),
            {"classlabels_int64s": [3, 2, 1], "post_transform": "SOFTMAX", "base_values": [1.0, 0, 1]},
        ),
        ([0, 9], (0.1, 1), {"classlabels_strings": list("abcdefghij"), "post_transform": "SOFTMAX_ZERO"}),
    ],
)
def test_a_classifier_agrees_with_onnxruntime(votes, weights, attributes):
    source, feeds = one_node("TreeEnsembleClassifier", X, outputs=2, **listed(votes, "class", weights), **attributes)
    assert_same(run(source, feeds), peer(source, feeds))


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (X, {"aggregate_function": "AVERAGE", "post_transform": "PROBIT"}),
        (X[:4].astype(np.int64), {"aggregate_function": "MIN", "base_values": [1.0, 0, 3]}),
        (X.astype(np.float64), {"aggregate_function": "MAX"}),
    ],
)
def test_a_regressor_agrees_with_onnxruntime(x, attributes):
    votes = [0, 1, 2] if "post_transform" in attributes else [0, 2]
    trees = listed(votes, "target", (0.1, 0.9))
    source, feeds = one_node("TreeEnsembleRegressor", x, n_targets=3, **trees, **attributes)
    results = run(source, feeds)
    if x.dtype == np.int64:  # onnxruntime has no regressor for integers
        source, feeds = one_node("TreeEnsembleRegressor", x.astype(np.float32), n_targets=3, **trees, **attributes)
    assert_same(results, peer(source, feeds), 1e-4)


def test_a_threshold_in_float64_is_not_rounded_up():
    trees = listed([0], "target", (0, 1))
    del trees["nodes_values"]
    splits = np.array([1 - 1e-12, 0, 0, 0.5, 0, 0, 0])
    source, feeds = one_node("TreeEnsembleRegressor", X, n_targets=1, nodes_values_as_tensor=splits, **trees)
    (y,) = run(source, feeds)
    assert y[0] == y[1] != y[4]


def test_trees_start_from_the_compiled_folder(tmp_path):
    trees = listed([0, 1, 2], "class", (0, 1))
    source, feeds = one_node("TreeEnsembleClassifier", X, outputs=2, classlabels_strings=["a", "b", "c"], **trees)
    expected = run(source, feeds, cache=tmp_path)
    model = mindrt.load(source, cache=tmp_path)
    assert model.report().from_cache
    assert_same(model.run(feeds).values(), expected, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0, 2, 0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [3, 0, 0, 2, 0, 0, 0]}, "a node that its tree lacks"),
        ({"nodes_nodeids": [0, 1, 1, 0, 1, 2, 0]}, "the same number"),
        ({"nodes_featureids": [2, 0, 0, 1, 0, 0, 0]}, "feature 2, but there are 2"),
        ({"nodes_featureids": [2**32, 0, 0, 1, 0, 0, 0]}, "out of range"),
        ({"nodes_featureids": ["a"] * 7}, "must hold numbers"),
        ({"nodes_values": [1.0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH_ODD", *["LEAF"] * 6]}, "a mode that ONNX does not define"),
        ({"target_ids": [0, 0, 0, 0, 1]}, "none of the 1 targets"),
        ({"n_targets": 2**40}, "the limit"),
    ],
)
def test_broken_trees_are_refused(changes, message):
    source, _ = one_node("TreeEnsembleRegressor", X, **{"n_targets": 1} | listed([0], "target", (0, 1)) | changes)
    with pytest.raises(mindrt.MindrtError, match=message):
        mindrt.load(source)


def test_too_few_features_in_a_run_are_refused():
    source, _ = one_node("TreeEnsembleRegressor", X, n_targets=1, **listed([0], "target", (0, 1)))
    source.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    with pytest.raises(mindrt.MindrtError, match="feature 1, but there are 1"):
        run(source, {"x0": X[:, :1].copy()})
