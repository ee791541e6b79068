"""Converters for ensembles of trees."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict, Unpack, get_args

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.classical import scores
from mindrt.frontends.onnx.converters.classical.forest import Branches, Test, Votes, tally
from mindrt.frontends.onnx.converters.classical.scores import Long, Transform, are_within, numbers
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import ML, Floats, Ints, Strings, converter
from mindrt.ir import Array, Value, constant, require
from mindrt.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]
"""In the order of TreeEnsemble's numbers, as `Transform` is."""

_COMBINE: Mapping[Aggregate, op.Tally] = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
_LEAF = -1
_MODES: Mapping[object, int] = {"LEAF": _LEAF, **{test.name: test for test in Test if test != Test.BRANCH_MEMBER}}


def _rows(x: Value) -> Value:
    return scores.as_rows(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)


def _require_one_length(what: str, *columns: Array) -> None:
    lengths = sorted({len(column) for column in columns})
    require(len(lengths) == 1, "the attributes of its {} differ in length: {}", what, lengths)


def _aggregated(
    x: Value, roots: Array, branches: Branches, votes: Votes, leaves: int, targets: int, aggregate: Aggregate
) -> Value:
    total = tally(_rows(x), roots, branches, votes, leaves=leaves, targets=targets, combine=_COMBINE[aggregate])
    return op.divide(total, len(roots)) if aggregate == "AVERAGE" else total


@converter("TreeEnsemble", domain=ML, since=5)
def ensemble(
    x: Value,
    *,
    tree_roots: Long,
    nodes_modes: Array,
    nodes_featureids: Long,
    nodes_splits: Array,
    nodes_truenodeids: Long,
    nodes_trueleafs: Long,
    nodes_falsenodeids: Long,
    nodes_falseleafs: Long,
    leaf_targetids: Long,
    leaf_weights: Array,
    n_targets: PositiveInt,
    nodes_missing_value_tracks_true: Long = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    def places(ids: Long, is_leaf: Long) -> Array:
        found, flags = numbers(ids, INT64, "nodes_*nodeids"), numbers(is_leaf, BOOL, "nodes_*leafs")
        _require_one_length("nodes", found, flags)
        require(are_within(found, 0, 2**31), "a node's number is out of range")
        return np.where(flags, -1 - found, found)

    tests = numbers(nodes_modes, INT64, "nodes_modes")
    listed = numbers(() if membership_values is None else membership_values, FLOAT64, "membership_values")
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)))
    wanted = int((tests == Test.BRANCH_MEMBER).sum())
    require(len(sets) >= wanted, "it has {} sets of members for {} nodes", len(sets), wanted)
    columns = (
        tests,
        numbers(nodes_featureids, INT64, "nodes_featureids"),
        numbers(nodes_splits, FLOAT64, "nodes_splits"),
        numbers(nodes_missing_value_tracks_true or np.zeros_like(tests), BOOL, "nodes_missing_value_tracks_true"),
        places(nodes_truenodeids, nodes_trueleafs),
        places(nodes_falsenodeids, nodes_falseleafs),
    )
    _require_one_length("nodes", *columns)
    targets, weights = numbers(leaf_targetids, INT64, "leaf_targetids"), numbers(leaf_weights, FLOAT64, "leaf_weights")
    _require_one_length("leaves", targets, weights)
    votes = Votes(np.arange(len(targets)), targets, weights)
    roots = numbers(tree_roots, INT64, "tree_roots")
    require(are_within(roots, 0, 2**31), "a root's number is out of range")
    aggregate = get_args(Aggregate)[aggregate_function]
    total = _aggregated(x, roots, Branches(*columns, sets[:wanted]), votes, len(targets), n_targets, aggregate)
    return op.cast(scores.transformed(total, get_args(Transform)[post_transform]), x.dtype)


class _Nodes(TypedDict, total=False):
    """The older operators list branches and leaves together, each with the numbers of its tree and of itself."""

    nodes_treeids: Long
    nodes_nodeids: Long
    nodes_modes: Long
    nodes_featureids: Long
    nodes_values: Long
    nodes_values_as_tensor: Array
    nodes_missing_value_tracks_true: Long
    nodes_truenodeids: Long
    nodes_falsenodeids: Long
    nodes_hitrates: Long
    nodes_hitrates_as_tensor: Array


class _ListedTrees:
    def __init__(self, nodes: _Nodes) -> None:
        modes = np.array([_MODES.get(mode, len(Test)) for mode in nodes.get("nodes_modes", ())], INT64)
        trees = numbers(nodes.get("nodes_treeids", ()), INT64, "nodes_treeids")
        ids = numbers(nodes.get("nodes_nodeids", ()), INT64, "nodes_nodeids")
        features = numbers(nodes.get("nodes_featureids", ()), INT64, "nodes_featureids")
        splits = _either(nodes.get("nodes_values", ()), nodes.get("nodes_values_as_tensor"), "nodes_values")
        tracks = nodes.get("nodes_missing_value_tracks_true") or np.zeros_like(modes)
        missing_is_true = numbers(tracks, BOOL, "nodes_missing_value_tracks_true")
        true_ids = numbers(nodes.get("nodes_truenodeids", ()), INT64, "nodes_truenodeids")
        false_ids = numbers(nodes.get("nodes_falsenodeids", ()), INT64, "nodes_falsenodeids")
        _require_one_length("nodes", modes, trees, ids, features, splits, missing_is_true, true_ids, false_ids)
        require(len(modes) > 0, "it has no trees")

        self._keys, firsts = np.unique(_keys(trees, ids), return_index=True)
        require(len(firsts) == len(ids), "two nodes of one tree have the same number")
        is_branch = modes != _LEAF
        places = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
        self._places = places[firsts]
        self.leaves = int((~is_branch).sum())
        children = [self._find(trees[is_branch], each[is_branch]) for each in (true_ids, false_ids)]
        self.branches = Branches(*(each[is_branch] for each in (modes, features, splits, missing_is_true)), *children)
        orphans = np.flatnonzero(~np.isin(places, children))
        self.roots = places[orphans[np.unique(trees[orphans], return_index=True)[1]]]
        require(len(self.roots) == len(np.unique(trees)), "a tree has a cycle")

    def _find(self, trees: Array, ids: Array) -> Array:
        keys = _keys(trees, ids)
        positions = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        require((self._keys[positions] == keys).all(), "it refers to a node that its tree lacks")
        return np.asarray(self._places[positions])

    def votes(self, trees: Long, ids: Long, targets: Long, weights: Array) -> Votes:
        """Those that are given to branches count for nothing."""
        columns = [numbers(each, INT64, "*_ids") for each in (trees, ids, targets)]
        _require_one_length("votes", *columns, weights)
        places = self._find(columns[0], columns[1])
        return Votes(-1 - places[places < 0], columns[2][places < 0], weights[places < 0])

    def aggregated(self, x: Value, votes: Votes, targets: int, aggregate: Aggregate, base: Array) -> Value:
        require(len(base) in (0, 1, targets), "it has {} base values for {} targets", len(base), targets)
        total = _aggregated(x, self.roots, self.branches, votes, self.leaves, targets, aggregate)
        return op.add(total, constant(base, total.dtype)) if base.any() else total


def _keys(trees: Array, ids: Array) -> Array:
    require(are_within(trees, 0, 2**31) and are_within(ids, 0, 2**31), "a node's number is out of range")
    return np.asarray(trees << 32 | ids)


def _either(floats: Long, tensor: Array | None, what: str) -> Array:
    return numbers(floats if tensor is None else tensor, FLOAT64, what)


@converter("TreeEnsembleRegressor", domain=ML)
def regress(
    x: Value,
    *,
    n_targets: PositiveInt,
    target_treeids: Long = (),
    target_nodeids: Long = (),
    target_ids: Long = (),
    target_weights: Long = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: Aggregate = "SUM",
    post_transform: Transform = "NONE",
    **nodes: Unpack[_Nodes],
) -> Value:
    trees = _ListedTrees(nodes)
    weights = _either(target_weights, target_weights_as_tensor, "target_weights")
    votes = trees.votes(target_treeids, target_nodeids, target_ids, weights)
    base = _either(base_values, base_values_as_tensor, "base_values")
    total = trees.aggregated(x, votes, n_targets, aggregate_function, base)
    return op.cast(scores.transformed(total, post_transform), FLOAT32)


@converter("TreeEnsembleClassifier", domain=ML)
def classify(
    x: Value,
    *,
    class_treeids: Long = (),
    class_nodeids: Long = (),
    class_ids: Long = (),
    class_weights: Long = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    **nodes: Unpack[_Nodes],
) -> Sequence[Value]:
    """With two classes, exporters give votes for one only. Whatever its number, they are the second's."""
    trees = _ListedTrees(nodes)
    labels = scores.class_labels(classlabels_int64s, classlabels_strings)
    weights = _either(class_weights, class_weights_as_tensor, "class_weights")
    votes = trees.votes(class_treeids, class_nodeids, class_ids, weights)
    base = _either(base_values, base_values_as_tensor, "base_values")
    if len(labels) == 2 and (voted := np.unique(votes.targets).tolist()) in ([0], [1]):
        own_base = base[voted] if len(base) == 2 else base
        score = trees.aggregated(x, Votes(votes.leaves, 0 * votes.targets, votes.weights), 1, "SUM", own_base)
        is_probability = post_transform != "LOGISTIC" and bool((weights >= 0).all())
        label = scores.label_of_side(score, 0.5 if is_probability else 0, labels)
        raw = scores.both_classes(score, is_probability=is_probability)
    else:
        raw = trees.aggregated(x, votes, len(labels), "SUM", base)
        label = scores.label_of_best(raw, labels)
    return label, op.cast(scores.transformed(raw, post_transform), FLOAT32)
