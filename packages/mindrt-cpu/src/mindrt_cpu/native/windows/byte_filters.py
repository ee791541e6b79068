"""Constant integer filters, in the form that a tile of bytes reads.

The instructions take whole bytes, so the zeros come off the sums afterwards, as `products/byte_dots.py` explains.

A target without a dot product multiplies bytes in pairs, whose sums saturate if both weights are large. Trained weights
have few such pairs. The second weight of each moves to an extra step of its vector, and so the sums stay exact.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, dtypes
from mindrt_cpu.native.codegen import INT16, INT32, INT64
from mindrt_cpu.native.codegen.dots import PAIR_BOUND
from mindrt_cpu.native.loops.steps import element_of
from mindrt_cpu.native.products.byte_dots import shifts_into_int8
from mindrt_cpu.native.products.packing import allocate_weights
from mindrt_cpu.native.products.tile import FOUR_BYTES
from mindrt_cpu.native.program import ConstantBuffer
from mindrt_cpu.runtime.target import Target

BYTES_IN_A_STEP = 4


@dataclass(frozen=True)
class ExtraSteps:
    """The weights that have left the panels, since their pairs could saturate."""

    firsts: ConstantBuffer
    """For each vector of columns, the number of its first extra step. One more marks the end."""
    places: ConstantBuffer
    """For each extra step, the run and the step within that run whose inputs it reads."""
    weights: ConstantBuffer
    """For each extra step and column, the int16 factors of the second and the fourth input."""


@dataclass(frozen=True)
class ByteFilters:
    """For each group, a matrix with a column for each filter. Its depth is runs, each padded to whole steps."""

    width: int
    """Of a panel."""
    panels: ConstantBuffer
    column_sums: ConstantBuffer
    shifts: ConstantBuffer | None
    """What each column lost so as to fit int8. If there are any, each group ends in a panel that sums the window."""
    extra_steps: ExtraSteps | None


def panel_width(filters: int, target: Target) -> int:
    """AVX-512 has the registers for a tile of twice the usual width, which needs a third fewer loads."""
    width = target.panel_width
    return 2 * width if target.lanes == 16 and -filters % (2 * width) < width else width


def pack_filters(weights: Array, target: Target) -> ByteFilters:
    """`weights` are [groups, filters, runs, length of a run], and have lost their zeros."""
    groups, filters, runs, length = weights.shape
    shifts, width = shifts_into_int8(weights, axis=(2, 3)), panel_width(filters, target)
    steps, columns = -(-length // BYTES_IN_A_STEP), filters + -filters % width

    narrow = np.zeros((groups, columns + width * shifts.any(), runs, steps * BYTES_IN_A_STEP), np.int8)
    narrow[:, :filters, :, :length] = weights - shifts[..., None, None] if shifts.any() else weights
    narrow[:, columns:, :, :length] = 1
    words = narrow.view(np.int32).reshape(-1, width, runs * steps)
    panels = allocate_weights((len(words), runs * steps, width), dtypes.INT32)
    panels[...] = words.swapaxes(1, 2)
    return ByteFilters(
        width,
        ConstantBuffer(panels, FOUR_BYTES),
        ConstantBuffer(narrow.sum((2, 3), np.int32), INT32),
        for_each_column(shifts.astype(np.int32), width) if shifts.any() else None,
        None if target.dot_dtype else _take_out_large_pairs(panels[..., None].view(np.int8), steps, target.lanes),
    )


def for_each_column(numbers: Array, width: int) -> ConstantBuffer:
    """Numbers [groups, filters], with each group padded to whole panels."""
    return ConstantBuffer(np.pad(numbers, ((0, 0), (0, -numbers.shape[1] % width))), element_of(numbers.dtype))


def _take_out_large_pairs(panels: Array, steps_in_a_run: int, lanes: int) -> ExtraSteps:
    """Changes `panels`, which are [panels, steps, columns, bytes]."""
    seconds = panels[..., 1::2]
    is_large = np.abs(np.add(panels[..., ::2], seconds, dtype=np.int16)) > PAIR_BOUND
    by_vector = (seconds * is_large).reshape(*panels.shape[:2], -1, 2 * lanes).swapaxes(1, 2)
    by_vector = by_vector.reshape(-1, *by_vector.shape[2:])
    vector, step = np.nonzero(by_vector.any(2))
    weights = by_vector[vector, step].astype(np.int16)
    seconds[is_large] = 0
    firsts = np.searchsorted(vector, np.arange(len(by_vector) + 1)).astype(np.int64)
    places = np.stack(np.divmod(step, steps_in_a_run), 1).astype(np.int32)
    return ExtraSteps(ConstantBuffer(firsts, INT64), ConstantBuffer(places, INT32), ConstantBuffer(weights, INT16))
