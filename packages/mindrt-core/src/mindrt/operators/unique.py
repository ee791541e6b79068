"""What every front end's Unique has in common, once it has sorted the elements and said which are equal."""

from typing import NamedTuple

from mindrt.ir import Value, dtypes
from mindrt.operators.elementwise import cast, subtract
from mindrt.operators.indexing import nonzero, scatter_along_axis, take
from mindrt.operators.movement import concat, expand_dims, narrow, scalar_of
from mindrt.operators.reductions import cumulative_sum


class Distinct(NamedTuple):
    firsts: Value
    """Where each distinct element first stands."""
    inverse: Value
    """For each element, which of those it is."""
    counts: Value


def distinct(order: Value, is_first: Value) -> Distinct:
    """From a stable sort's `order`, and for each sorted element whether it differs from the one before."""
    starts = nonzero(is_first)
    ends = narrow(concat(starts, expand_dims(scalar_of(order.shape[0]), 0), axis=0), 0, 1, starts.shape[0])
    groups = subtract(cumulative_sum(cast(is_first, dtypes.INT64), axis=0), 1)
    inverse = scatter_along_axis(groups, order, groups, axis=0)
    return Distinct(take(order, starts, axis=0), inverse, subtract(ends, starts))
