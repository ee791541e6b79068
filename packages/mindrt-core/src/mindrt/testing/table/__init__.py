"""The one table of operator cases, by family. References favour being plainly right over being fast."""

from mindrt.testing.table import elementwise, groups, layers, linear, movement, reductions, trees

CASES = (*elementwise.CASES, *movement.CASES, *reductions.CASES, *linear.CASES, *layers.CASES, *trees.CASES)
GROUPS = groups.GROUPS
