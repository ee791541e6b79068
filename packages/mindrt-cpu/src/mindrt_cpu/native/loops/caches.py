"""Writes new rows into a cache's room."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import INT64, UINT8, Pointer, Value, ceil_divide, clamp, maximum, minimum
from mindrt_cpu.native.program import Description, KernelCode, Memory, Passed, View
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class _KeepRoom:
    """Core gives the kernel one buffer as its input and its output. Whoever gives two gets a copy."""

    room: Memory
    result: Memory
    size: Dim
    """In bytes."""

    def emit(self, k: KernelCode) -> None:
        source = k.memory(self.room).cast(UINT8)
        target = k.memory(self.result).cast(UINT8)
        size = k.size(self.size) * source.address.differs(target.address).to(INT64)
        (chunk,) = k.split(ceil_divide(size, _CHUNK_BYTES))
        first = chunk * _CHUNK_BYTES
        _copy(target + first, source + first, minimum(size - first, _CHUNK_BYTES))


@dataclass(frozen=True)
class _WriteRows:
    """The tensors are `[lines, rows, row_bytes]`, and `lines_per_start` neighbouring lines have one start."""

    rows: Memory
    starts: View
    result: Memory
    lines: Dim
    lines_per_start: Dim
    capacity: Dim
    count: Dim
    row_bytes: Dim

    def emit(self, k: KernelCode) -> None:
        lines, capacity, count, row_bytes = map(k.size, (self.lines, self.capacity, self.count, self.row_bytes))
        line_bytes = count * row_bytes
        height = maximum(_CHUNK_BYTES // line_bytes, 1)
        chunk, part = k.split(ceil_divide(lines, height), ceil_divide(line_bytes, _CHUNK_BYTES))
        first = part * _CHUNK_BYTES
        with k.loop(chunk * height, minimum((chunk + 1) * height, lines)) as line:
            start = clamp(self.starts.at(k, line // k.size(self.lines_per_start)).load(), 0, capacity - count)
            source = k.memory(self.rows).cast(UINT8) + line * line_bytes
            target = k.memory(self.result).cast(UINT8) + (line * capacity + start) * row_bytes
            _copy(target + first, source + first, minimum(line_bytes - first, _CHUNK_BYTES))


def _copy(target: Pointer, source: Pointer, size: Value) -> None:
    k = target.code
    width = 4 * k.target.lanes
    whole = size & -width
    with k.loop(0, whole, width) as i:
        (target + i).store((source + i).load(width))
    with k.loop(whole, size) as i:
        target[i] = source[i]


def _describe(site: Site) -> list[Description]:
    room, rows, starts = site.operands
    axis = cast("int", site.attributes["axis"])
    result = site.output(0).memory
    row_bytes = dims.product(room.shape[axis + 1 :]) * room.dtype.itemsize
    lines = dims.product(room.shape[:axis])
    write = _WriteRows(
        rows=rows.view.memory,
        starts=starts.view,
        result=result,
        lines=Passed(lines),
        lines_per_start=Passed(dims.product(room.shape[1:axis])),
        capacity=room.shape[axis],
        count=rows.shape[axis],
        row_bytes=row_bytes,
    )
    return [_KeepRoom(room.view.memory, result, lines * room.shape[axis] * row_bytes), write]


RECIPE = Recipe(_describe, Site.not_row_major)
