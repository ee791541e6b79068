"""The operators that have native kernels of their own. All others are loop nests, or are left to NumPy.

A row names the module of its `Recipe`. That is imported when a model has the operator, since importing all the
generators takes longer than loading a small model.
"""

from functools import cache
from pkgutil import resolve_name

from mindrt.backend import DType, Operator, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.native.site import Recipe, Site

ANCHORS: dict[Operator, str] = {
    op.matmul: "products.floats:RECIPE",
    op.integer_matmul: "products.integers:RECIPE",
    op.block_matmul: "products.few_bits:RECIPE",
    op.rounded_block_matmul: "products.byte_blocks:RECIPE",
    op.attention: "products.thin_attention:RECIPE",
    op.banded_attention: "products.thin_attention:RECIPE",
    op.packed_attention: "products.packed_attention:RECIPE",
    op.convolution: "windows.methods:RECIPE",
    op.transposed_convolution: "windows.methods:RECIPE",
    op.integer_convolution: "windows.methods:RECIPE",
    op.max_pool: "windows.methods:RECIPE",
    op.sum_pool: "windows.methods:RECIPE",
}
"""Kernels whose one result goes through `Site.epilogue`."""

UNFUSED: dict[Operator, str] = {
    op.write_rows: "loops.caches:RECIPE",
    op.scatter_along_axis: "loops.scatter:RECIPE",
    op.cumulative_sum: "loops.lines:RECIPE",
    op.cumulative_product: "loops.lines:RECIPE",
    op.argmax: "loops.lines:RECIPE",
    op.argmin: "loops.lines:RECIPE",
    op.top_k: "loops.lines:RECIPE",
    op.sort: "loops.lines:RECIPE",
    op.nonzero: "loops.nonzero:RECIPE",
    op.reinterpret: "loops.recoding:RECIPE",
    op.convert_small: "loops.recoding:RECIPE",
    op.random_uniform: "draws:RECIPE",
    op.random_normal: "draws:RECIPE",
    op.resample_regions: "windows.regions:RECIPE",
    op.fourier_transform: "signals.fourier:RECIPE",
    op.real_fourier_transform: "signals.fourier:RECIPE",
    op.suppress_overlaps: "suppression:RECIPE",
    op.tree_votes: "trees:RECIPE",
    op.lstm: "recurrent:RECIPE",
    op.gru: "recurrent:RECIPE",
    op.rnn: "recurrent:RECIPE",
}
"""Kernels that write to each `Site.output` themselves."""

NARROWED: dict[tuple[Operator, DType], str] = {
    (op.matmul, dtypes.INT8): "products.rotated:RECIPE",
    (op.convolution, dtypes.INT8): "windows.rounded:RECIPE",
    (op.block_matmul, dtypes.INT8): "products.byte_blocks:RECIPE",
    (op.matmul, dtypes.BFLOAT16): "products.paired:RECIPE",
    (op.attention, dtypes.BFLOAT16): "products.thin_attention:PAIRED_RECIPE",
    (op.banded_attention, dtypes.BFLOAT16): "products.thin_attention:PAIRED_RECIPE",
    (op.packed_attention, dtypes.BFLOAT16): "products.packed_attention:PAIRED_RECIPE",
    (op.convolution, dtypes.BFLOAT16): "windows.paired:RECIPE",
    (op.transposed_convolution, dtypes.BFLOAT16): "windows.paired:RECIPE",
}
"""Anchors for float32 nodes that compute in the dtype of `precision`. An objection keeps a node float32."""


@cache
def recipe_of(operator: Operator, compute_dtype: DType | None = None) -> Recipe:
    row = None if compute_dtype is None else NARROWED.get((operator, compute_dtype))
    recipe: Recipe = resolve_name(f"{__package__}.{row or ANCHORS.get(operator) or UNFUSED[operator]}")
    return recipe


def recipe_for(site: Site) -> Recipe:
    return recipe_of(site.operator, site.compute_dtype)
