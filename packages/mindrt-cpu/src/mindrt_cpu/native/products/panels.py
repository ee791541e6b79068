"""Copies blocks of tensors into the forms that the tile reads: dense rows, and panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import INT64, Code, Index, Pointer, Type, Value, is_number, minimum, select
from mindrt_cpu.native.products.tile import Rows

_GATHERED_DEPTHS = 32
"""At a time: few enough that a panel's lines stay in the nearest cache until all their parts are written."""


def copy_rows(staged: Pointer, pitch: Index, source: Rows, rows: Index, length: Index) -> Rows:
    """`source` as dense rows, `pitch` apart. Whole vectors are written, so `pitch` is a multiple of one."""
    k = staged.code
    if is_number(source.row_stride, 1) and not is_number(source.depth_stride, 1):
        copy_transposed(staged, pitch, source.start, source.depth_stride, rows, length)
        return Rows(staged, pitch)
    with k.loop(0, rows) as row, k.blocks(0, length, k.target.lanes) as (first, count):
        element = source.after(row).start + first * source.depth_stride
        (staged + row * pitch + first).store(element.load(k.target.lanes, source.depth_stride, count))
    return Rows(staged, pitch)


def copy_transposed(target: Pointer, pitch: Index, source: Pointer, stride: Index, rows: Index, columns: Index) -> None:
    """`target[row * pitch + column] = source[column * stride + row]`."""
    target.code.call(_CopyTransposed(target.element, source.element), target, pitch, source, stride, rows, columns)


@dataclass(frozen=True)
class _CopyTransposed:
    target: Type
    source: Type

    def emit(self, k: Code) -> None:
        target_address, pitch, source_address, stride, rows, columns = k.parameters(6)
        target, source = k.pointer(target_address, self.target), k.pointer(source_address, self.source)
        lanes = min(k.target.lanes, 8)
        whole_rows, whole_columns = rows & -4, columns & -lanes
        with k.loop(0, whole_columns, lanes) as first:
            starts = [(source + (first + lane) * stride).pinned() for lane in range(lanes)]
            with k.loop(0, whole_rows, 4) as row:
                for offset, vector in enumerate(transpose_fours([(it + row).load(4) for it in starts])):
                    (target + (row + offset) * pitch + first).store(vector.to(self.target.computed))
        with k.loop(0, rows) as row, k.loop(select(row < whole_rows, whole_columns, 0), columns) as column:
            target[row * pitch + column] = source[column * stride + row].to(self.target.computed)


def gather_panel(
    panel: Pointer, source: Pointer, start_of: Callable[[Value], Value], columns: Value, stride: Index, depth: Index
) -> None:
    """Fill a panel whose column `j` runs from `source + start_of(j)` in steps of `stride`.

    Past `columns`, of which there is at least one, the last is repeated.
    """
    k = panel.code
    starts = k.stack(INT64, k.target.panel_width)
    with k.loop(0, k.target.panel_width) as column:
        starts[column] = start_of(minimum(column, columns - 1))
    k.call(_GatherPanel(panel.element, source.element), panel, source, starts, stride, depth)


@dataclass(frozen=True)
class _GatherPanel:
    target: Type
    source: Type

    def emit(self, k: Code) -> None:
        panel_address, source_address, starts_address, stride, depth = k.parameters(5)
        panel, source = k.pointer(panel_address, self.target), k.pointer(source_address, self.source)
        starts, lanes, width = k.pointer(starts_address, INT64), k.target.lanes, k.target.panel_width
        whole = (depth & -4) * stride.equals(1).to(INT64)
        with k.blocks(0, whole, _GATHERED_DEPTHS) as (start, length), k.loop(0, width, lanes) as first:
            columns = [(source + starts[first + lane]).pinned() for lane in range(lanes)]
            with k.loop(start, start + length, 4) as i:
                for offset, vector in enumerate(transpose_fours([(it + i).load(4).to(self.target) for it in columns])):
                    (panel + (i + offset) * width + first).store(vector)
        with k.loop(whole, depth) as i, k.loop(0, width) as column:
            panel[i * width + column] = source[starts[column] + i * stride].to(self.target)


def transpose_fours(fours: Sequence[Value]) -> list[Value]:
    """Four vectors, of which number `i` has lane `i` of each of `fours`.

    Every fourth is joined first, which loads do for nothing. The shuffles then stay within 128 bits, and are cheap.
    """
    lanes = len(fours)

    def pick(first: Value, second: Value, pattern: tuple[int, ...]) -> Value:
        return first.shuffle([base + it % 4 + it // 4 * lanes for base in range(0, lanes, 4) for it in pattern], second)

    a, b, c, d = (_joined(fours[start::4]) for start in range(4))
    pairs = [(pick(a, b, half), pick(c, d, half)) for half in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [pick(*pair, half) for pair in pairs for half in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _joined(parts[: len(parts) // 2]), _joined(parts[len(parts) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


def swap_blocks(first: Value, second: Value, block: int) -> tuple[Value, Value]:
    """Exchange the odd runs of `block` lanes in the first vector with the even runs in the second."""
    size = first.type.lanes
    upper = [size + lane - block if lane & block else lane for lane in range(size)]
    lower = [size + lane if lane & block else lane + block for lane in range(size)]
    return first.shuffle(upper, second), first.shuffle(lower, second)
