"""Brings operands into the form that the tile reads: weights once at load, and other tensors block by block."""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array, DType, dtypes
from mindrt_cpu.native.codegen import CACHE_LINE, FLOAT32, INT64, TYPES, Code, Index, Pointer, Type, Value, minimum
from mindrt_cpu.native.program import Held, View
from mindrt_cpu.native.target import Target
from mindrt_cpu.native.tile import Rows, depths_per_step

_GATHERED_DEPTHS = 32
"""At a time: few enough that a panel's lines stay in the nearest cache until all their parts are written."""
_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20
_ELEMENTS_AT_A_TIME = 1 << 18
"""Weights are examined in pieces, so that loading needs no second copy of them."""


def pack_weights(matrices: Array, target: Target) -> Held:
    """Matrices `[..., depth, columns]` as panels `[..., panel, depth, width]`, padded with zeros.

    Floats are kept in 16 bits if that changes none of them. Integers must fit int16.
    """
    dtype = _narrowest(matrices)
    return as_panels(matrices, dtype, target, depths_per_step(TYPES[dtype.name]))


def as_panels(matrices: Array, dtype: DType, target: Target, paired: int = 1) -> Held:
    """Matrices as panels of `dtype`, in which `paired` depths of a column lie side by side."""
    element, width = TYPES[dtype.name], target.panel_width
    *batch, depth, columns = matrices.shape
    packed = allocate_weights((*batch, -(-columns // width), -(-depth // paired), width, paired), dtype)
    for panel, first in enumerate(range(0, columns, width)):
        for part in range(paired):
            piece = matrices[..., part::paired, first : first + width]
            packed[..., panel, : piece.shape[-2], : piece.shape[-1], part] = piece
    return Held(packed, element)


def packed_view(matrices: Array, target: Target) -> View:
    """The packed matrices, with the strides of their batch axes. One that is only repeated is packed once."""
    distinct = matrices[tuple(slice(None) if stride else slice(1) for stride in matrices.strides[:-2])]
    held = pack_weights(distinct, target)
    axes = zip(distinct.shape[:-2], held.array.strides, strict=False)
    return View(held, 0, tuple(stride // held.array.itemsize if size > 1 else 0 for size, stride in axes))


def _narrowest(weights: Array) -> DType:
    if weights.dtype in dtypes.HALVES:
        return weights.dtype
    candidates = (dtypes.INT8, dtypes.INT16) if weights.dtype in dtypes.INTEGERS else (dtypes.BFLOAT16, dtypes.FLOAT16)

    def holds(dtype: DType) -> bool:
        pieces = np.nditer(weights, ("external_loop", "buffered", "zerosize_ok"), buffersize=_ELEMENTS_AT_A_TIME)
        with np.errstate(all="ignore"):
            return all(np.array_equal(np.asarray(piece, dtype).astype(weights.dtype), piece) for piece in pieces)

    return next(filter(holds, candidates), dtypes.FLOAT32)


_spare: deque[Array] = deque(maxlen=1)
"""The unused end of the latest slab. A deque, because taking from it is atomic."""


def allocate_weights(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros on huge pages, which spare a stream of weights its TLB misses. Small arrays share their pages."""
    size = int(np.prod(shape)) * dtype.itemsize
    room = np.empty(0, np.uint8)
    with suppress(IndexError):
        room = _spare.pop()
    if room.size < size:
        pages = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # Only Linux has them, and only if it was built so.
            pages.madvise(mmap.MADV_HUGEPAGE)
        room = np.frombuffer(pages, np.uint8)
        room = room[-room.ctypes.data % _HUGE_PAGE :]
    if size <= _SLAB_BYTES:
        _spare.append(room[size + -size % CACHE_LINE :])
    return room[:size].view(dtype).reshape(shape)


def copy_rows(staged: Pointer, pitch: int, source: Rows, rows: Index, length: Index) -> Rows:
    """`source` as dense float32 rows, `pitch` apart. Whole vectors are written, so `pitch` is a multiple of one."""
    k = staged.code
    with k.loop(0, rows) as row, k.blocks(0, length, k.target.lanes) as (first, count):
        element = source.after(row).start + first * source.depth_stride
        (staged + row * pitch + first).store(element.load(k.target.lanes, source.depth_stride, count))
    return Rows(staged, pitch)


def gather_panel(
    panel: Pointer, source: Pointer, start_of: Callable[[Value], Value], columns: Value, stride: Index, depth: Index
) -> None:
    """Fill a float32 panel whose column `j` runs from `source + start_of(j)` in steps of `stride`.

    Past `columns`, of which there is at least one, the last is repeated.
    """
    k = panel.code
    starts = k.stack(INT64, k.target.panel_width)
    with k.loop(0, k.target.panel_width) as column:
        starts[column] = start_of(minimum(column, columns - 1))
    k.call(_GatherPanel(source.element), panel, source, starts, stride, depth)


@dataclass(frozen=True)
class _GatherPanel:
    element: Type

    def emit(self, k: Code) -> None:
        panel_address, source_address, starts_address, stride, depth = k.parameters(5)
        panel, source = k.pointer(panel_address, FLOAT32), k.pointer(source_address, self.element)
        starts, lanes, width = k.pointer(starts_address, INT64), k.target.lanes, k.target.panel_width
        whole = (depth & -4) * stride.equals(1).to(INT64)
        with k.blocks(0, whole, _GATHERED_DEPTHS) as (start, length), k.loop(0, width, lanes) as first:
            columns = [(source + starts[first + lane]).pinned() for lane in range(lanes)]
            with k.loop(start, start + length, 4) as i:
                for offset, vector in enumerate(transpose_fours([(it + i).load(4).to(FLOAT32) for it in columns])):
                    (panel + (i + offset) * width + first).store(vector)
        with k.loop(whole, depth) as i, k.loop(0, width) as column:
            panel[i * width + column] = source[starts[column] + i * stride].to(FLOAT32)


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
