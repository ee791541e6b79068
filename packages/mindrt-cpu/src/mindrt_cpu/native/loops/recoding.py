"""Kernels that see only bits: reading them as another type, and converting numbers of 8 bits or fewer by a table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mindrt.backend import Array, Dim, DType, Operator, dims, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import INT64, ceil_divide, minimum
from mindrt_cpu.native.loops.nests import describe_copy
from mindrt_cpu.native.loops.steps import element_of
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, Memory, Passed
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.numpy_kernels.elementwise import reinterpret
from mindrt_cpu.numpy_kernels.small_numbers import convert_small

_CHUNK_ELEMENTS = 8192
_INDEX_BITS = {1: 8, 2: 16, 4: 14, 8: 17}
"""By an element's bytes. A wide float keeps its sign, its exponent and five bits: three to hold and two to round by."""


@dataclass(frozen=True)
class Recoding:
    """An element's highest bits are its index in the table. The last of those is set if any below it is."""

    count: Dim
    source: Memory
    table: ConstantBuffer
    result: Memory

    def emit(self, k: KernelCode) -> None:
        count = k.size(self.count)
        dropped = self.source.element.bits - _INDEX_BITS[self.source.element.itemsize]
        (chunk,) = k.split(ceil_divide(count, _CHUNK_ELEMENTS))
        with k.loop(chunk * _CHUNK_ELEMENTS, minimum((chunk + 1) * _CHUNK_ELEMENTS, count)) as place:
            bits = k.memory(self.source)[place]
            is_inexact = (bits & (1 << dropped) - 1).differs(0)
            k.memory(self.result)[place] = k.memory(self.table)[(bits >> dropped).to(INT64) | is_inexact.to(INT64)]


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


@cache
@np.errstate(all="ignore")
def _table(operator: Operator, source: DType, result: DType) -> Array:
    """NumPy's own answers, so that the two kinds of kernel cannot differ."""
    kept = _INDEX_BITS[source.itemsize]
    numbers = (np.arange(1 << kept, dtype=_unsigned(source)) << 8 * source.itemsize - kept).view(source)
    return (reinterpret if operator is op.reinterpret else convert_small)(numbers, dtype=result).view(_unsigned(result))


def _result_dtype(site: Site) -> DType:
    dtype = site.attributes["dtype"]
    assert isinstance(dtype, np.dtype)
    return dtype


def _describe(site: Site) -> list[Description]:
    (x,) = site.operands
    count = dims.product(x.shape)
    source = replace(x.view.memory, element=element_of(_unsigned(x.dtype)))
    result = replace(site.output(0).memory, element=element_of(_unsigned(_result_dtype(site))))
    if site.operator is op.reinterpret and dtypes.bit_width(x.dtype) >= 8:
        return [describe_copy(_unsigned(x.dtype), count, source, result)]
    table = ConstantBuffer(_table(site.operator, x.dtype, _result_dtype(site)), result.element)
    return [Recoding(Passed(count), source, table, result)]


def _objection(site: Site) -> str | None:
    source = site.operands[0].dtype
    rounds = source in dtypes.FLOATS and _result_dtype(site) in dtypes.SMALL_FLOATS
    if site.operator is op.convert_small and source.itemsize > 2 and not rounds:
        return f"no table holds every {source}"
    return site.not_row_major()


RECIPE = Recipe(_describe, _objection)
