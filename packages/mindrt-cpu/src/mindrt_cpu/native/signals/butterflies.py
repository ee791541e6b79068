"""The passes of a fast Fourier transform in Stockham's order, which needs two buffers and no reordering.

Each lane of a vector belongs to another signal, so no pass shuffles anything.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mindrt_cpu.native.codegen import Code, Index, Operand, Pointer, Type, Value, maximum, multiply_add
from mindrt_cpu.native.program import KernelCode

RADICES = (7, 5, 3, 4, 2)
"""The even ones go last. The highest frequency then meets no twiddle, and is exactly real for a real signal."""
CHECKPOINT_POINTS = 1 << 16


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imaginary: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex) -> Complex:
        return Complex(
            multiply_add(self.real, other.real, -(self.imaginary * other.imaginary)),
            multiply_add(self.real, other.imaginary, self.imaginary * other.real),
        )

    def scaled(self, factor: Operand) -> Complex:
        return Complex(self.real * factor, self.imaginary * factor)

    def plus_scaled(self, other: Complex, factor: float) -> Complex:
        return Complex(
            multiply_add(other.real, factor, self.real), multiply_add(other.imaginary, factor, self.imaginary)
        )

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imaginary)

    def turned(self) -> Complex:
        """Times -i."""
        return Complex(self.imaginary, -self.real)


@dataclass(frozen=True, eq=False)
class Points:
    """Complex vectors in memory: `lanes` real parts, then as many imaginary ones."""

    start: Pointer
    lanes: int = 1

    def __getitem__(self, index: Index) -> Complex:
        first = self.start + index * (2 * self.lanes)
        return Complex(first.load(self.lanes), (first + self.lanes).load(self.lanes))

    def __setitem__(self, index: Index, number: Complex) -> None:
        first = self.start + index * (2 * self.lanes)
        first.store(number.real.broadcast(self.lanes))
        (first + self.lanes).store(number.imaginary.broadcast(self.lanes))

    def after(self, count: Index) -> Points:
        return Points(self.start + count * (2 * self.lanes), self.lanes)

    def moved_to(self, address: Value) -> Points:
        return Points(self.start.code.pointer(address, self.start.element), self.lanes)


def transform(
    k: KernelCode, signal: Points, spare: Points, roots: Points, length: Value, radices: Sequence[int]
) -> tuple[Points, Points]:
    """The buffer that holds the spectrum in the end, and the other. `roots[j]` is `exp(-2 pi i j / length)`.

    `length` is a product of `radices`.
    """
    source = k.variable(signal.start.address)
    target = k.variable(spare.start.address)
    groups = k.variable(length)
    span = k.variable(1)
    for radix in radices:
        routine = _Pass(signal.start.element, signal.lanes, radix)
        with k.loop_while(lambda radix=radix: (groups > 1) & (groups % radix).equals(0)):  # type: ignore[misc]
            groups.set(groups // radix)
            with (
                k.blocks(0, groups.get(), maximum(CHECKPOINT_POINTS // span, 1)) as (group, group_count),
                k.blocks(0, span.get(), CHECKPOINT_POINTS) as (first, count),
            ):
                with k.when(length > CHECKPOINT_POINTS, likely=False):
                    k.checkpoint()
                k.call(routine, source, target, roots.start, groups, span, group, group_count, first, count)
            span.set(span * radix)
            written = target.get()
            target.set(source)
            source.set(written)
    return signal.moved_to(source.get()), signal.moved_to(target.get())


@dataclass(frozen=True)
class _Pass:
    """A part of one pass, from `[radix, groups, span]` to `[groups, radix, span]`."""

    element: Type
    lanes: int
    radix: int

    def emit(self, k: Code) -> None:
        source_address, target_address, roots_address, groups, span = k.parameters(5)
        first_group, group_count, first, count = k.parameters(4)
        source = Points(k.pointer(source_address, self.element), self.lanes)
        target = Points(k.pointer(target_address, self.element), self.lanes)
        roots = Points(k.pointer(roots_address, self.element))
        with k.loop(first_group, first_group + group_count) as group:
            twiddles = [roots[group * span * j] for j in range(1, self.radix)]
            with k.loop(first, first + count) as i:
                head, *others = _butterfly([source[(groups * j + group) * span + i] for j in range(self.radix)])
                for j, point in enumerate([head, *map(Complex.__mul__, others, twiddles)]):
                    target[(group * self.radix + j) * span + i] = point


def _butterfly(points: Sequence[Complex]) -> list[Complex]:
    """The transform of two, four or an odd number of points."""
    radix = len(points)
    if radix == 2:
        return [points[0] + points[1], points[0] - points[1]]
    if radix == 4:
        even = _butterfly(points[::2])
        odd = _butterfly(points[1::2])
        return [even[0] + odd[0], even[1] + odd[1].turned(), even[0] - odd[0], even[1] - odd[1].turned()]
    # Opposite points share their cosines, and their sines differ only in sign.
    half = range(1, radix // 2 + 1)
    sums = {j: points[j] + points[-j] for j in half}
    differences = {j: (points[j] - points[-j]).turned() for j in half}
    results = [sum(sums.values(), points[0])] * radix
    for frequency in half:
        angle = math.tau * frequency / radix
        cosines = points[0]
        sines = differences[1].scaled(math.sin(angle))
        for j in half:
            cosines = cosines.plus_scaled(sums[j], math.cos(angle * j))
            sines = sines.plus_scaled(differences[j], math.sin(angle * j)) if j > 1 else sines
        results[frequency] = cosines + sines
        results[-frequency] = cosines - sines
    return results
