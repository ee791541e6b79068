"""Lays constant matrices out as panels, once, in the narrowest dtype that changes none of their elements."""

from __future__ import annotations

import math
import mmap
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import numpy as np

from mindrt.backend import Array, Dim, DType, dtypes
from mindrt_cpu.native.codegen import CACHE_LINE, FLOAT32, Value, ceil_divide, minimum
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.loops.arithmetic import converted
from mindrt_cpu.native.loops.steps import element_of
from mindrt_cpu.native.products.panels import gather_panel
from mindrt_cpu.native.products.tile import depths_per_step
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, Passed, View, compile_call
from mindrt_cpu.native.walker import machinery
from mindrt_cpu.runtime.host import can_run, host_target
from mindrt_cpu.runtime.tape import Tape, TapeFault

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 16 << 20
_SAMPLE = 256
_WORTH_A_KERNEL = 1 << 16
"""Elements. NumPy packs fewer in less time than it takes to find the kernel."""
_WORTH_SHARING = 1 << 16
"""Bytes."""
_CHUNK_COLUMNS = 256
_BLOCK_DEPTH = 64
T = TypeVar("T")


class Packer:
    """Packs one Model's weights."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self.target = compiler.target
        self.compiler, self._threads = compiler, threads
        self._made: dict[int, dict[Hashable, object]] = {}
        self._sources: dict[int, weakref.ref[Array]] = {}
        """Each forgets what was made of it when it goes, since its identity may then pass to another array."""
        self._held: dict[Hashable, weakref.ref[Array]] = {}
        """What kernels keep, by its type and a few of its bytes."""

    def shared(self, weights: Array) -> Array:
        """`weights`, or an equal array that a kernel keeps already. A Model's second program then needs no more."""
        if weights.nbytes < _WORTH_SHARING or not weights.flags.c_contiguous:
            return weights
        contents = weights.reshape(-1).view(np.uint8)
        key = (weights.shape, weights.dtype, contents[:_SAMPLE].tobytes(), contents[-_SAMPLE:].tobytes())
        known = self._held[key]() if key in self._held else None
        if known is None:
            self._held[key] = weakref.ref(weights)
            return weights
        return known if _have_same_bytes(known.reshape(-1).view(np.uint8), contents) else weights

    def once(self, source: Array, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` makes of `source`, made only once, so that layers which share their weights go on doing so."""
        if id(source) not in self._made:
            self._sources[id(source)] = weakref.ref(source, partial(self._made.pop, id(source)))
        made = self._made.setdefault(id(source), {})
        return cast("T", made[key] if key in made else made.setdefault(key, make()))

    def view(self, matrices: Array) -> View:
        return batch_view(matrices, self.pack)

    def pack(self, matrices: Array) -> ConstantBuffer:
        """Matrices `[..., depth, columns]` as panels `[..., panel, depth, width]`, padded with zeros.

        Float32 is kept in 16 bits if that changes no element. Integers must fit int16.
        """
        if matrices.dtype in dtypes.INTEGERS:
            fits_a_byte = matrices.min(initial=0) >= -128 and matrices.max(initial=0) < 128
            dtype = dtypes.INT8 if fits_a_byte else dtypes.INT16
            return self.as_panels(matrices, dtype, depths_per_step(element_of(dtype)))
        if matrices.dtype == dtypes.FLOAT64:
            return self.as_panels(matrices, dtypes.FLOAT64)
        if matrices.size < _WORTH_A_KERNEL:
            return self.as_panels(matrices, narrowest(matrices))
        sample = matrices.flat[:: matrices.size // _SAMPLE | 1]
        attempts = (self._pack_natively(matrices, it) for it in _candidates(matrices.dtype) if _holds(it, sample))
        return next(filter(None, attempts))

    def as_panels(self, matrices: Array, dtype: DType, paired: int = 1) -> ConstantBuffer:
        """Matrices as panels of `dtype`, in which `paired` depths of a column lie side by side."""
        held, width = self._room_for(matrices, dtype, paired), self.target.panel_width
        for panel, first in enumerate(range(0, matrices.shape[-1], width)):
            for part in range(paired):
                piece = matrices[..., part::paired, first : first + width]
                held.array[..., panel, : piece.shape[-2], : piece.shape[-1], part] = piece
        return held

    def run(self, description: Description) -> None:
        """Run a kernel now. It holds all its memory, and its sizes are known."""
        compiler = self.compiler if can_run(self.target) else Compiler(host_target(self.target.name))
        tape = Tape([compile_call(description, compiler)], machinery(compiler))
        tape.run(array("q", [0]), (), self._threads, check=lambda: None)

    def _room_for(self, matrices: Array, dtype: DType, paired: int = 1) -> ConstantBuffer:
        (*batch, depth, columns), width = matrices.shape, self.target.panel_width
        shape = (*batch, -(-columns // width), -(-depth // paired), width, paired)
        return ConstantBuffer(allocate_weights(shape, dtype), element_of(dtype))

    def _pack_natively(self, matrices: Array, dtype: DType) -> ConstantBuffer | None:
        """None if `dtype` turns out to change an element."""
        held, stacked = self._room_for(matrices, dtype), matrices.reshape(-1, *matrices.shape[-2:])
        try:
            self.run(_Pack(tuple(map(Passed, stacked.shape)), view_of(stacked), held))
        except TapeFault:
            return None
        return held


def batch_view(matrices: Array, pack: Callable[[Array], ConstantBuffer]) -> View:
    """The packed matrices, with the strides of their batch axes. One that is only repeated is packed once."""
    distinct = matrices[tuple(slice(None) if stride else slice(1) for stride in matrices.strides[:-2])]
    held = pack(distinct)
    axes = zip(distinct.shape[:-2], held.array.strides, strict=False)
    return View(held, 0, tuple(stride // held.array.itemsize if size > 1 else 0 for size, stride in axes))


def _have_same_bytes(a: Array, b: Array) -> bool:
    """A piece at a time, so that the comparison's own result stays small."""
    pieces = (slice(first, first + _HUGE_PAGE) for first in range(0, a.size, _HUGE_PAGE))
    return a.ctypes.data == b.ctypes.data or all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def view_of(matrices: Array) -> View:
    """Weights where they lie. All that a kernel knows of their strides is whether the rows are dense."""
    *outer, across = (stride // matrices.itemsize for stride in matrices.strides)
    strides = (*map(Passed, outer), 1 if across == 1 else Passed(across))
    return View(ConstantBuffer(matrices, element_of(matrices.dtype)), 0, strides)


def narrowest(floats: Array) -> DType:
    """The narrowest dtype that changes none of them."""
    return next(dtype for dtype in _candidates(floats.dtype) if _holds(dtype, floats))


def _candidates(dtype: DType) -> tuple[DType, ...]:
    return (dtype,) if dtype in dtypes.HALVES else (dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32)


def _holds(dtype: DType, numbers: Array) -> bool:
    with np.errstate(all="ignore"):
        return dtype == numbers.dtype or np.array_equal(numbers.astype(dtype).astype(numbers.dtype), numbers)


@dataclass(frozen=True)
class _Pack:
    """Fails if narrowing changes an element."""

    shape: tuple[Dim, ...]
    source: View
    packed: ConstantBuffer

    def emit(self, k: KernelCode) -> None:
        (matrices, depth, columns), width = map(k.size, self.shape), k.target.panel_width
        matrix, block = k.split(matrices, ceil_divide(columns, _CHUNK_COLUMNS))
        first, (_, down, across) = block * _CHUNK_COLUMNS, map(k.stride, self.source.strides)
        panels = k.memory(self.packed) + matrix * ceil_divide(columns, width) * width * depth
        with (
            k.blocks(0, depth, _BLOCK_DEPTH) as (start, length),
            k.blocks(first, minimum(first + _CHUNK_COLUMNS, columns), width) as (column, count),
        ):
            corner, pitch = self.source.at(k, matrix, start, column), down
            if self.source.strides[2] != 1:
                staged, pitch = k.scratch(FLOAT32, _BLOCK_DEPTH * width), width
                gather_panel(staged, corner, lambda j: j * across, count, down, length)
                corner = staged
            with k.loop(0, length) as i:
                numbers = (corner + i * pitch).load(width, count=count)
                self._require_exact(k, numbers)
                (panels + column * depth + (start + i) * width).store(numbers, count=count)

    def _require_exact(self, k: KernelCode, numbers: Value) -> None:
        if self.packed.element != self.source.element:
            with k.when(converted(numbers, self.packed.element).differs(numbers).any(), likely=False):
                k.fail(0, k.index(0))


_spare: deque[Array] = deque(maxlen=1)
"""The unused end of the latest slab. A deque, because taking from it is atomic."""


def allocate_weights(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros on huge pages, which spare a stream of weights its TLB misses. Small arrays share their pages."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(0, np.uint8)
    with suppress(IndexError):
        room = _spare.pop()
    if room.size < size:
        pages = mmap.mmap(-1, max(size, _SLAB_BYTES) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # Only Linux has them, and only if it was built so.
            pages.madvise(mmap.MADV_HUGEPAGE)
        room = np.frombuffer(pages, np.uint8)
        room = room[-room.ctypes.data % _HUGE_PAGE :]
    if size <= _SLAB_BYTES:
        _spare.append(room[size + -size % CACHE_LINE :])
    return room[:size].view(dtype).reshape(shape)
