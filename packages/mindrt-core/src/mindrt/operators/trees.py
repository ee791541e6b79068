"""Ensembles of decision trees."""

from collections.abc import Sequence
from typing import Literal

from mindrt.ir import DType, Value, ValueType, constant, dims, dtypes, operator, require
from mindrt.operators.control import loop
from mindrt.operators.elementwise import (
    add,
    cast,
    greater_equal,
    is_nan,
    less_equal,
    logical_and,
    logical_or,
    maximum,
    subtract,
    where,
)
from mindrt.operators.indexing import pick, scatter_along_axis, take, take_along_axis
from mindrt.operators.movement import broadcast_to, expand_dims, full, iota, reshape, scalar_of
from mindrt.operators.reductions import reduce_max
from mindrt.operators.rules import common_dtype, require_exact_shape

Tally = Literal["add", "minimum", "maximum"]


def no_votes(combine: Tally, dtype: DType) -> float:
    """What a target of `tree_votes` has before any vote, and what stands for no vote among a leaf's."""
    return {"add": 0, "minimum": dtypes.highest(dtype), "maximum": dtypes.lowest(dtype)}[combine]


@operator()
def tree_votes(
    x: Value,
    roots: Value,
    features: Value,
    thresholds: Value,
    missing_left: Value,
    children: Value,
    first_targets: Value,
    votes: Value,
    *,
    targets: int,
    depth: int,
    combine: Tally,
) -> ValueType:
    """Walks each row of `x` down every tree, and combines the votes of the leaves that it reaches into [rows, targets].

    A place is a branch's number, or `-1 - leaf`. `roots` has each tree's first place, and `children` is [branches, 2]:
    the left place and the right one. A row goes left if its value in the column `features[branch]` is at most
    `thresholds[branch]`, or if that value is NaN and the bool `missing_left[branch]` holds. Branches may share
    children. No walk passes more than `depth` branches, and there is at least one branch and one leaf.

    `votes` is [leaves, width], and a leaf's go to the targets from `first_targets[leaf]` on. `combine` is "add",
    "minimum" or "maximum". Sums are made in float64, tree by tree.

    `x`, `thresholds` and `votes` are all float32 or all float64, and the other numbers are int32.
    """
    require(x.rank == votes.rank == 2, "the rows {} and the votes {} must be matrices", x.type, votes.type)
    require(roots.rank == features.rank == 1, "{} and {} must be vectors", roots.type, features.type)
    (branches,), (leaves, width) = features.shape, votes.shape
    require_exact_shape(thresholds, (branches,), "the thresholds")
    require_exact_shape(missing_left, (branches,), "the ways of missing values")
    require_exact_shape(children, (branches, 2), "the children")
    require_exact_shape(first_targets, (leaves,), "the first targets")
    common_dtype(roots, features, children, first_targets, among={dtypes.INT32})
    common_dtype(missing_left, among={dtypes.BOOL})
    require(dims.both(dims.less(0, branches), dims.less(0, leaves)), "there must be a branch and a leaf")
    # A kernel that is given constant tables need not check them again for each row.
    for table, least, stop, what in (
        (features, 0, x.shape[1], "feature"),
        (roots, -leaves, branches, "place"),
        (children, -leaves, branches, "place"),
        (first_targets, 0, targets - width + 1, "first target"),
    ):
        if table.constant is not None and table.constant.size:
            for end in (int(table.constant.min()), int(table.constant.max())):
                inside = dims.both(dims.less_equal(least, end), dims.less(end, stop))
                require(inside, "the trees use {} {}, but there are {}", what, end, stop)
    dtype = common_dtype(x, thresholds, votes, among={dtypes.FLOAT32, dtypes.FLOAT64})
    return ValueType(dtype, (x.shape[0], targets))


@tree_votes.decomposes
def _(
    x: Value,
    roots: Value,
    features: Value,
    thresholds: Value,
    missing_left: Value,
    children: Value,
    first_targets: Value,
    votes: Value,
    *,
    targets: int,
    depth: int,
    combine: Tally,
) -> Value:
    def descend(trip: Value, going: Value, places: Value) -> Sequence[Value]:
        branches = maximum(places, 0)
        seen = take_along_axis(x, take(features, branches, axis=0), axis=1)
        is_low = less_equal(seen, take(thresholds, branches, axis=0))
        goes_left = logical_or(is_low, logical_and(is_nan(seen), take(missing_left, branches, axis=0)))
        left, right = (take(pick(children, 1, side), branches, axis=0) for side in (0, 1))
        reached = where(greater_equal(places, 0), where(goes_left, left, right), places)
        return [reshape(greater_equal(reduce_max(reached, axes=(0, 1)), 0), shape=()), reached]

    (rows, _), (trees,), (_, width) = x.shape, roots.shape, votes.shape
    (places,) = loop(scalar_of(depth), constant(True), [broadcast_to(roots, shape=(rows, trees))], descend)
    leaves = subtract(-1, places)
    columns = add(expand_dims(cast(take(first_targets, leaves, axis=0), dtypes.INT64), 2), iota(size=width))
    cast_votes = cast(take(votes, leaves, axis=0), dtypes.FLOAT64)
    totals = full((rows, targets), no_votes(combine, dtypes.FLOAT64), dtypes.FLOAT64)
    by_row = (reshape(each, shape=(rows, trees * width)) for each in (columns, cast_votes))
    return cast(scatter_along_axis(totals, *by_row, axis=1, combine=combine), x.dtype)
