"""The case for ensembles of trees."""

from collections.abc import Iterator

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array
from mindrt.ir.dtypes import FLOAT32, FLOAT64, INT32
from mindrt.testing.cases import Case, Draw, Sample, sample


def _forests(draw: Draw) -> Iterator[Sample]:
    """Three trees, of which one is a lone leaf and two share a branch."""
    thresholds = draw.of([0, 0.5, -1, 1.5])
    rows = np.concatenate([draw(13, 7), draw.edges().reshape(3, 7)])
    children = np.array([[1, 2], [-1, -2], [-3, -4], [2, -5]], INT32)
    branches = (np.array([0, 2, 1, 0], INT32), thresholds, np.array([True, False, True, False]), children)
    tables = (np.array([0, -6, 3], INT32), *branches, np.array([0, 1, 0, 1, 1, 0], INT32), draw(6, 2))
    for count, combine in ((16, "add"), (1, "minimum"), (11, "maximum")):
        yield sample(rows[-count:], *tables, targets=3, depth=2, combine=combine).fixed(*range(1, 8))


def _tallied(x: Array, roots: Array, *tables: Array, targets: int, depth: int, combine: op.Tally) -> Array:
    features, thresholds, missing_left, children, first_targets, votes = tables
    totals = np.full((len(x), targets), op.no_votes(combine, FLOAT64), FLOAT64)
    for row, total in zip(x, totals, strict=True):
        for place in roots:
            while place >= 0:
                seen = row[features[place]]
                goes_left = missing_left[place] if np.isnan(seen) else seen <= thresholds[place]
                place = children[place, 0 if goes_left else 1]
            own = total[first_targets[-1 - place] :][: votes.shape[1]]
            own[:] = getattr(np, combine)(own, votes[-1 - place])
    return totals


CASES = (Case(op.tree_votes, {FLOAT32, FLOAT64}, _forests, _tallied),)
