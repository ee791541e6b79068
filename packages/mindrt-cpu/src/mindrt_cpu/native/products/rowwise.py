"""One row times a matrix that is read where it lies. With so little to reuse, packing it first would cost more."""

from __future__ import annotations

from dataclasses import dataclass

from mindrt_cpu.native.codegen import (
    CACHE_LINE,
    Code,
    Index,
    Pointer,
    Type,
    Value,
    is_number,
    minimum,
    multiply_add,
)
from mindrt_cpu.native.products.panels import swap_blocks

_STREAMS = 8
"""Rows of the matrix that are read side by side: enough sums to hide their latency, few enough for the registers."""


def multiply_row(
    sums: Pointer, row: Pointer, matrix: Pointer, strides: tuple[Index, Index], shape: tuple[Index, Index]
) -> None:
    """`sums += row @ matrix`, where one of the matrix's strides is the number 1. `sums` has room for whole vectors."""
    down, across = strides
    is_transposed = is_number(down, 1)
    routine = _Dots(matrix.element) if is_transposed else _Combination(matrix.element)
    sums.code.call(routine, sums, row, matrix, across if is_transposed else down, *shape)


@dataclass(frozen=True)
class _Dots:
    """For a matrix whose columns are dense: each sum is a dot product."""

    element: Type

    def emit(self, k: Code) -> None:
        sums_address, row_address, matrix_address, stride, depth, columns = k.parameters(6)
        sums, row = (k.pointer(it, self.element.computed) for it in (sums_address, row_address))
        lanes = k.target.lanes * 32 // sums.element.bits
        matrix = k.pointer(matrix_address, self.element)
        streams = min(_STREAMS, lanes)
        whole = depth & -lanes
        with k.loop(0, columns, streams) as first:
            starts = [(matrix + minimum(first + it, columns - 1) * stride).pinned() for it in range(streams)]
            totals = [k.variable(k.constant(0, sums.element.times(lanes))) for _ in starts]
            upcoming = matrix + (first + 2 * streams) * stride
            with k.loop(0, whole, lanes) as i:
                for offset in range(0, streams * lanes, CACHE_LINE // self.element.itemsize):
                    (upcoming + i * streams + offset).prefetch(level=2)
                factors = (row + i).load(lanes)
                for total, start in zip(totals, starts, strict=True):
                    total.set(multiply_add(factors, (start + i).load(lanes), total))
            (sums + first).store((sums + first).load(streams) + _sum_each([total.get() for total in totals]))
        with k.loop(whole, depth) as i, k.loop(0, columns) as column:
            sums[column] = multiply_add(row[i], matrix[column * stride + i], sums[column])


def _sum_each(vectors: list[Value]) -> Value:
    """A vector whose lanes are the sums of the lanes of each of `vectors`."""
    while (lanes := vectors[0].type.lanes) > len(vectors):
        vectors = [it.shuffle(range(lanes // 2)) + it.shuffle(range(lanes // 2, lanes)) for it in vectors]
    block = 1
    while len(vectors) > 1:
        pairs = (swap_blocks(first, second, block) for first, second in zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [upper + lower for upper, lower in pairs]
        block = block * 2
    return vectors[0]


@dataclass(frozen=True)
class _Combination:
    """For a matrix whose rows are dense: the sums are a weighted sum of them."""

    element: Type

    def emit(self, k: Code) -> None:
        sums_address, row_address, matrix_address, stride, depth, columns = k.parameters(6)
        sums, row = (k.pointer(it, self.element.computed) for it in (sums_address, row_address))
        lanes = k.target.lanes * 32 // sums.element.bits
        matrix = k.pointer(matrix_address, self.element)
        whole_depth = depth & -_STREAMS
        whole_columns = columns & -lanes
        for streams, start, stop in ((_STREAMS, k.index(0), whole_depth), (1, whole_depth, depth)):
            with k.loop(start, stop, streams) as first:
                factors = [row[first + it].broadcast(lanes) for it in range(streams)]
                starts = [(matrix + (first + it) * stride).pinned() for it in range(streams)]
                with k.loop(0, whole_columns, lanes) as column:
                    total = (sums + column).load(lanes)
                    for factor, source in zip(factors, starts, strict=True):
                        total = multiply_add(factor, (source + column).load(lanes), total)
                    (sums + column).store(total)
        with k.loop(whole_columns, columns) as column, k.loop(0, depth) as i:
            sums[column] = multiply_add(row[i], matrix[i * stride + column], sums[column])
