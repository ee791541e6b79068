"""The operators that have native kernels of their own. All others are loop nests, or are left to NumPy."""

from mindrt.backend import Operator
from mindrt.backend import operators as op
from mindrt_cpu.native import attention, block_product, integer_product, product, recurrent
from mindrt_cpu.native.site import Recipe
from mindrt_cpu.native.windows import methods

RECIPES: dict[Operator, Recipe] = {
    op.matmul: product.RECIPE,
    op.integer_matmul: integer_product.RECIPE,
    op.block_matmul: block_product.RECIPE,
    op.attention: attention.RECIPE,
    **dict.fromkeys(methods.OPERATORS, methods.RECIPE),
    **dict.fromkeys((op.lstm, op.gru, op.rnn), recurrent.RECIPE),
}
