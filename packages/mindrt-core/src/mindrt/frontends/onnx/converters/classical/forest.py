"""Brings the trees of any of ONNX's three operators into the one form of `op.tree_votes`, whose only test is `<=`."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.classical.scores import are_within
from mindrt.ir import Array, DType, Value, dtypes, require

MOST_DEPTH = 2**16
_MOST_VOTES = 2**28


class Test(IntEnum):
    """Numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """As the file has them. A place is a branch's number, or `-1 - leaf`."""

    tests: Array
    features: Array
    splits: Array
    """In float64."""
    missing_is_true: Array
    if_true: Array
    if_false: Array
    members: Sequence[Array] = ()
    """A set for each branch that tests for membership."""


@dataclass(frozen=True)
class Votes:
    """One element for each vote, of which a leaf may have any number."""

    leaves: Array
    targets: Array
    weights: Array


def tally(
    rows: Value, roots: Array, branches: Branches, votes: Votes, *, leaves: int, targets: int, combine: op.Tally
) -> Value:
    """[rows, targets], with 0 for a target that gets no vote."""
    require(len(roots) > 0 and leaves > 0, "it has no trees")
    for places in (roots, branches.if_true, branches.if_false):
        require(are_within(places, -leaves, len(branches.tests)), "a tree leads to a node that it lacks")
    require(are_within(branches.features, 0, 2**31), "a feature's number is out of range")
    features, thresholds, missing_left, children = _comparisons(branches, rows.dtype)
    first_targets, table = _bands(votes, leaves, targets, combine)
    result = op.tree_votes(
        rows,
        roots.astype(dtypes.INT32),
        features.astype(dtypes.INT32),
        thresholds,
        missing_left,
        children.astype(dtypes.INT32),
        first_targets.astype(dtypes.INT32),
        table.astype(rows.dtype),
        targets=targets,
        depth=_depth(children),
        combine=combine,
    )
    return result if combine == "add" else op.where(op.equal(result, op.no_votes(combine, rows.dtype)), 0, result)


@np.errstate(over="ignore")
def _at_most(splits: Array, dtype: DType) -> Array:
    """The greatest numbers of `dtype` that are not above `splits`."""
    nearest = splits.astype(dtype)
    return np.where(nearest > splits, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


@np.errstate(over="ignore")
def _below(splits: Array, dtype: DType) -> Array:
    """The greatest numbers of `dtype` that are below `splits`. Nothing is below -inf, and nothing is at most NaN."""
    return _at_most(np.where(splits == -np.inf, np.nan, np.nextafter(splits, -np.inf)), dtype)


def _comparisons(branches: Branches, dtype: DType) -> tuple[Array, Array, Array, Array]:
    """The features, thresholds, ways of missing values and children. Each branch keeps its number."""
    tests, splits = branches.tests, branches.splits
    require(are_within(tests, 0, len(Test)), "a node has a mode that ONNX does not define")
    if not len(tests):  # each tree is a lone leaf
        return np.zeros(1, int), np.zeros(1, dtype), np.zeros(1, bool), np.full((1, 2), -1)
    true_is_left = tests <= Test.BRANCH_LT
    is_strict = (tests == Test.BRANCH_LT) | (tests == Test.BRANCH_GTE)
    thresholds = np.where(is_strict, _below(splits, dtype), _at_most(splits, dtype))
    thresholds[np.isnan(splits) & ~true_is_left] = np.inf
    outcomes = np.stack([branches.if_true, branches.if_false], axis=1)
    children = np.where(true_is_left[:, None], outcomes, outcomes[:, ::-1])
    tables = (branches.features.copy(), thresholds, branches.missing_is_true == true_is_left, children)

    searches = _Searches(len(tests), dtype)
    sets = dict(zip(np.flatnonzero(tests == Test.BRANCH_MEMBER).tolist(), branches.members, strict=True))
    for number in np.flatnonzero(tests >= Test.BRANCH_EQ).tolist():
        is_negated = tests[number] == Test.BRANCH_NEQ
        inside, outside = outcomes[number, ::-1] if is_negated else outcomes[number]
        missing_is_inside = branches.missing_is_true[number] and not is_negated
        members = sets.get(number, splits[number : number + 1])
        first = searches.add(branches.features[number], members, (outside, inside), missing_is_inside)
        for table, entry in zip(tables, first, strict=True):
            table[number] = entry
    if not searches.branches:
        return tables
    features, thresholds, missing_left, children = (
        np.concatenate([table, np.array(added, table.dtype)])
        for table, added in zip(tables, zip(*searches.branches, strict=True), strict=True)
    )
    return features, thresholds, missing_left, children


_Branch = tuple[int, float, bool, tuple[int, int]]


class _Searches:
    """A set cuts the numbers into ranges that are outside and inside it by turns, and bisection finds the range."""

    def __init__(self, first_number: int, dtype: DType) -> None:
        self._first_number = first_number
        self._dtype = dtype
        self.branches: list[_Branch] = []

    def add(self, feature: int, members: Array, places: tuple[int, int], missing_is_inside: bool) -> _Branch:
        """The search's first branch, which is not among `branches`. `places` are those for outside and inside."""
        members = np.unique(members[_at_most(members, self._dtype) == members])
        ends = np.stack([_below(members, self._dtype), members], axis=1).reshape(-1).tolist() or [np.inf]

        def branch(low: int, high: int) -> _Branch:
            middle = (low + high) // 2
            return feature, ends[middle], missing_is_inside <= middle, (place(low, middle), place(middle + 1, high))

        def place(low: int, high: int) -> int:
            if low == high:
                return places[low % 2]
            self.branches.append(branch(low, high))
            return self._first_number + len(self.branches) - 1

        return branch(0, len(ends))


def _depth(children: Array) -> int:
    """The most branches on any walk. It peels off those that nothing leads to, which leaves any cycle behind."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    depth = 0
    while level.size:
        depth += 1
        require(depth <= MOST_DEPTH, "a tree is more than {:,} levels deep", MOST_DEPTH)
        below = children[level]
        reached, counts = np.unique(below[below >= 0], return_counts=True)
        parents[reached] -= counts
        level = reached[parents[reached] == 0]
    require(not parents.any(), "a tree has a cycle")
    return depth


def _bands(votes: Votes, leaves: int, targets: int, combine: op.Tally) -> tuple[Array, Array]:
    """Each leaf's first target, and its votes from there on. A forest's span all classes, and a boosted tree's one."""
    require(are_within(votes.targets, 0, targets), "a vote is for none of the {} targets", targets)
    require(targets <= _MOST_VOTES, "it has {} targets, and the limit is {:,}", targets, _MOST_VOTES)
    firsts = np.full(leaves, targets)
    np.minimum.at(firsts, votes.leaves, votes.targets)
    width = int((votes.targets - firsts[votes.leaves]).max(initial=0)) + 1
    require(leaves * width <= _MOST_VOTES, "its leaves have room for more than {:,} votes", _MOST_VOTES)
    firsts = np.minimum(firsts, targets - width)
    table = np.full((leaves, width), op.no_votes(combine, dtypes.FLOAT64), dtypes.FLOAT64)
    getattr(np, combine).at(table, (votes.leaves, votes.targets - firsts[votes.leaves]), votes.weights)
    return firsts, table
