"""The operators that have native kernels of their own. All others are loop nests, or are left to NumPy."""

from mindrt.backend import DType, Operator, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.native import recurrent, suppression, trees
from mindrt_cpu.native.loops import caches, lines, scatter
from mindrt_cpu.native.products import (
    byte_blocks,
    few_bits,
    floats,
    integers,
    packed_attention,
    paired,
    rotated,
    thin_attention,
)
from mindrt_cpu.native.signals import fourier
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.windows import methods, regions, rounded
from mindrt_cpu.native.windows import paired as paired_windows

RECIPES: dict[Operator, Recipe] = {
    op.matmul: floats.RECIPE,
    op.integer_matmul: integers.RECIPE,
    op.block_matmul: few_bits.RECIPE,
    op.rounded_block_matmul: byte_blocks.RECIPE,
    op.attention: thin_attention.RECIPE,
    op.banded_attention: thin_attention.RECIPE,
    op.packed_attention: packed_attention.RECIPE,
    op.write_rows: caches.RECIPE,
    op.scatter_along_axis: scatter.RECIPE,
    op.resample_regions: regions.RECIPE,
    op.fourier_transform: fourier.RECIPE,
    op.real_fourier_transform: fourier.RECIPE,
    op.suppress_overlaps: suppression.RECIPE,
    op.tree_votes: trees.RECIPE,
    **dict.fromkeys(lines.OPERATORS, lines.RECIPE),
    **dict.fromkeys(methods.OPERATORS, methods.RECIPE),
    **dict.fromkeys((op.lstm, op.gru, op.rnn), recurrent.RECIPE),
}

NARROWED: dict[tuple[Operator, DType], Recipe] = {
    (op.matmul, dtypes.INT8): rotated.RECIPE,
    (op.convolution, dtypes.INT8): rounded.RECIPE,
    (op.block_matmul, dtypes.INT8): byte_blocks.RECIPE,
    (op.matmul, dtypes.BFLOAT16): paired.RECIPE,
    (op.attention, dtypes.BFLOAT16): thin_attention.PAIRED_RECIPE,
    (op.banded_attention, dtypes.BFLOAT16): thin_attention.PAIRED_RECIPE,
    (op.packed_attention, dtypes.BFLOAT16): packed_attention.PAIRED_RECIPE,
    (op.convolution, dtypes.BFLOAT16): paired_windows.RECIPE,
    (op.transposed_convolution, dtypes.BFLOAT16): paired_windows.RECIPE,
}
"""Kernels for float32 nodes that compute in the dtype of `precision`. An objection keeps a node float32."""


def recipe_for(site: Site) -> Recipe:
    if site.compute_dtype is None:
        return RECIPES[site.operator]
    return NARROWED.get((site.operator, site.compute_dtype), RECIPES[site.operator])
