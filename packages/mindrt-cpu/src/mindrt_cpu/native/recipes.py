"""The operators that have native kernels of their own. All others are loop nests, or are left to NumPy."""

from mindrt.backend import Operator
from mindrt.backend import operators as op
from mindrt_cpu.native import recurrent, suppression
from mindrt_cpu.native.loops import lines, scatter
from mindrt_cpu.native.products import few_bits, floats, integers, thin_attention
from mindrt_cpu.native.site import Recipe
from mindrt_cpu.native.windows import methods

RECIPES: dict[Operator, Recipe] = {
    op.matmul: floats.RECIPE,
    op.integer_matmul: integers.RECIPE,
    op.block_matmul: few_bits.RECIPE,
    op.attention: thin_attention.RECIPE,
    op.banded_attention: thin_attention.RECIPE,
    op.scatter_along_axis: scatter.RECIPE,
    op.suppress_overlaps: suppression.RECIPE,
    **dict.fromkeys(lines.OPERATORS, lines.RECIPE),
    **dict.fromkeys(methods.OPERATORS, methods.RECIPE),
    **dict.fromkeys((op.lstm, op.gru, op.rnn), recurrent.RECIPE),
}
