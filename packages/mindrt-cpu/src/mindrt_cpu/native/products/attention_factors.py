"""The forms in which attention's two products take their factors: float32, or pairs of bfloat16."""

from __future__ import annotations

from dataclasses import dataclass

from mindrt_cpu.native.codegen import BFLOAT16_PAIR, FLOAT32, Index, Pointer, Value
from mindrt_cpu.native.codegen.bfloat16 import paired
from mindrt_cpu.native.products import pairs
from mindrt_cpu.native.products.panels import copy_rows
from mindrt_cpu.native.products.tile import Rows, multiply_panel
from mindrt_cpu.native.program import KernelCode


@dataclass(frozen=True)
class FloatFactors:
    """Keys and values are copied. Where they lie, the rows of one head tend to share a few sets of the cache."""

    most_keys: int
    """In a block."""

    def prepare_queries(self, panel: Pointer, size: int) -> None:
        """Change a panel of float32 in place."""

    def keys(self, k: KernelCode, source: Rows, count: Value, size: int) -> Rows:
        return self._dense(k, source, count, size)

    def transposed_values(self, k: KernelCode, source: Rows, count: Value, size: int) -> Rows:
        values = self._dense(k, source, count, size)
        return Rows(values.start, 1, values.row_stride)

    def keep_weights(self, panel: Pointer, key: Value, weights: Value) -> None:
        """Store the weights of an even key and the next, which come as one vector."""
        (panel + key * panel.code.target.panel_width).store(weights)

    def multiply(self, sums: Pointer, left: Rows, panel: Pointer, shape: tuple[Index, Index], accumulate: int) -> None:
        """`shape` is that of `left` before it was prepared."""
        multiply_panel(sums, left, panel, *shape, accumulate=accumulate)

    def _dense(self, k: KernelCode, source: Rows, count: Value, size: int) -> Rows:
        pitch = _in_vectors(k, size)
        return copy_rows(k.scratch(FLOAT32, self.most_keys * pitch), pitch, source, count, size)


@dataclass(frozen=True)
class PairedFactors(FloatFactors):
    """Scores, softmax and sums stay float32."""

    def prepare_queries(self, panel: Pointer, size: int) -> None:
        pairs.pair_depths(panel, size, panel.code.target.panel_width)

    def keys(self, k: KernelCode, source: Rows, count: Value, size: int) -> Rows:
        pitch = _in_vectors(k, size + 1) // 2
        return pairs.copy_paired_rows(k.scratch(FLOAT32, self.most_keys * pitch), pitch, source, count, size)

    def transposed_values(self, k: KernelCode, source: Rows, count: Value, size: int) -> Rows:
        values = super().transposed_values(k, source, count, size)
        pairs.pair_depths(values.start, count, _in_vectors(k, size))
        return values

    def keep_weights(self, panel: Pointer, key: Value, weights: Value) -> None:
        width = panel.code.target.panel_width
        both = paired(weights.shuffle(range(width)), weights.shuffle(range(width, 2 * width)))
        (panel.cast(BFLOAT16_PAIR) + (key >> 1) * width).store(both)

    def multiply(self, sums: Pointer, left: Rows, panel: Pointer, shape: tuple[Index, Index], accumulate: int) -> None:
        rows, depth = shape
        steps = (depth + 1) >> 1
        multiply_panel(sums, left, panel.cast(BFLOAT16_PAIR), rows, steps, accumulate=accumulate)


def _in_vectors(k: KernelCode, size: int) -> int:
    return size + -size % k.target.lanes
