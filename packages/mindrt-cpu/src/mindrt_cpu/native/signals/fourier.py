"""Fourier transforms of any length.

A length with a large prime factor becomes a convolution, done by transforms of a power of two (Bluestein's method). A
real signal is taken as a complex one of half its length, whose spectrum is then untangled.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mindrt.backend import Dim, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import FLOAT64, Index, Type, Value, ceil_divide, maximum, minimum, select
from mindrt_cpu.native.codegen.elementary import from_library
from mindrt_cpu.native.products.panels import copy_transposed
from mindrt_cpu.native.program import ConstantBuffer, Description, KernelCode, Memory, Passed
from mindrt_cpu.native.signals.butterflies import CHECKPOINT_POINTS, RADICES, Complex, Points, transform
from mindrt_cpu.native.site import Recipe, Site

_LONGEST_IN_LANES = 4096
"""Points. Two buffers of so many vectors fill half of the scratch."""
_LONGEST_IN_SCRATCH = 32768
"""Points of a single signal."""
_CHUNK_POINTS = 8192


class _Tables(NamedTuple):
    roots: Points
    """Of unity, for the padded length."""
    half_roots: Points
    """`exp(-pi i j / length)`, for real signals."""
    chirp: Points
    """`exp(-pi i j² / length)`."""
    response: Points
    """The spectrum of the chirp's conjugate, over the padded length."""
    spare: Points


@dataclass(frozen=True)
class _Plan:
    """How complex signals of some length are transformed."""

    length: Dim
    most_padded: Dim
    radices: tuple[int, ...]
    """Those that the padded length may have."""
    may_be_padded: bool
    is_real: bool
    memory: Memory
    """For the tables."""

    def padded(self, k: KernelCode) -> Value:
        """The length itself if the radices divide it, and else a power of two that can hold the convolution."""
        length = k.size(self.length)
        if not self.may_be_padded:
            return length
        rest = k.variable(length)
        for radix in RADICES:
            with k.loop_while(lambda radix=radix: (rest > 1) & (rest % radix).equals(0)):  # type: ignore[misc]
                rest.set(rest // radix)
        power = k.variable(1)
        with k.loop_while(lambda: power < 2 * length - 1):
            power.set(power * 2)
        return select(rest > 1, power.get(), length)

    def tables(self, k: KernelCode) -> _Tables:
        """Only those that it needs have memory."""
        roots = Points(k.memory(self.memory))
        half_roots = roots.after(k.size(self.most_padded))
        chirp = half_roots.after(k.size(self.length) + 1 if self.is_real else 0)
        response = chirp.after(k.size(self.length))
        return _Tables(roots, half_roots, chirp, response, response.after(k.size(self.most_padded)))


@contextmanager
def _each(k: KernelCode, start: Index, stop: Value) -> Iterator[Value]:
    with k.loop(start, stop) as index:
        k.checkpoint_every(CHECKPOINT_POINTS, index)
        yield index


def _root(turns: Value, parts: Value, element: Type) -> Complex:
    """`exp(-2 pi i turns / parts)`. Those on the axes are exact, so a symmetric signal's zeros are too."""
    angle = turns.to(FLOAT64) / parts.to(FLOAT64) * -math.tau
    cosine, sine = (from_library(name, angle) for name in ("cos", "sin"))
    return Complex(*(select(abs(it) < 1e-15, 0, it).to(element) for it in (cosine, sine)))


@dataclass(frozen=True)
class _FillRoots:
    plan: _Plan

    def emit(self, k: KernelCode) -> None:
        plan = self.plan
        length = k.size(plan.length)
        padded = plan.padded(k)
        (chunk,) = k.split(ceil_divide(select(length > 0, padded + 1, 0), _CHUNK_POINTS))
        tables = plan.tables(k)
        element = plan.memory.element
        with k.loop(chunk * _CHUNK_POINTS, minimum((chunk + 1) * _CHUNK_POINTS, padded + 1)) as j:
            with k.when(j < padded):
                tables.roots[j] = _root(j, padded, element)
            if plan.is_real:
                with k.when(j <= length):
                    tables.half_roots[j] = _root(j, 2 * length, element)
            if plan.may_be_padded:
                with k.when((j < length) & (padded > length)):
                    tables.chirp[j] = _root(j * j % (2 * length), 2 * length, element)


@dataclass(frozen=True)
class _FillResponse:
    plan: _Plan

    def emit(self, k: KernelCode) -> None:
        length = k.size(self.plan.length)
        padded = self.plan.padded(k)
        k.split(select(padded > length, 1, 0))
        tables = self.plan.tables(k)
        element = self.plan.memory.element
        with _each(k, 0, padded) as j:
            distance = minimum(j, padded - j)
            is_within = (distance < length).to(element)
            tables.response[j] = tables.chirp[minimum(distance, length - 1)].conjugate().scaled(is_within)
        spectrum, _ = transform(k, tables.response, tables.spare, tables.roots, padded, (4, 2))
        with _each(k, 0, padded) as j:
            tables.response[j] = spectrum[j].scaled(1 / padded.to(element))


@dataclass(frozen=True)
class FourierTransform:
    """It takes short signals a vector of them at a time, or else it takes long ones each by itself."""

    plan: _Plan
    signals: Dim
    source: Memory
    result: Memory
    inverse: bool
    in_lanes: bool
    room: Memory | None
    """Two buffers for each signal, if they may be too long for the scratch."""

    def emit(self, k: KernelCode) -> None:
        plan = self.plan
        element = plan.memory.element
        lanes = k.target.lanes * 32 // element.bits if self.in_lanes else 1
        length = k.size(plan.length)
        padded = plan.padded(k)
        is_mine = (length > 0) & (padded <= _LONGEST_IN_LANES).equals(self.in_lanes)
        signals = select(is_mine, k.size(self.signals), 0)
        per_chunk = maximum(_CHUNK_POINTS // (padded * lanes), 1) * lanes
        (chunk,) = k.split(ceil_divide(signals, per_chunk))
        longest = _LONGEST_IN_LANES if self.in_lanes else _LONGEST_IN_SCRATCH
        first_buffer = Points(k.scratch(element, 4 * (longest + 1) * lanes), lanes)
        if self.room:
            own = Points(k.memory(self.room)).after(chunk * 2 * (padded + 1))
            first_buffer = own.moved_to(select(padded > longest, own.start.address, first_buffer.start.address))
        results = length + 1 if plan.is_real else length
        with k.blocks(chunk * per_chunk, minimum((chunk + 1) * per_chunk, signals), lanes) as (first, count):
            self._read(k, first_buffer, first, count)
            spectrum, spare = self._transform(k, first_buffer, first_buffer.after(padded + 1), padded)
            finished = self._finish(k, spectrum, spare)
            target = k.memory(self.result) + first * 2 * results
            if self.in_lanes:
                copy_transposed(target, 2 * results, finished.start, lanes, count, 2 * results)
            else:
                with _each(k, 0, results) as j:
                    Points(target)[j] = finished[j]

    def _read(self, k: KernelCode, buffer: Points, first: Value, count: Value) -> None:
        length = k.size(self.plan.length)
        source = k.memory(self.source) + first * 2 * length
        if not self.in_lanes:
            with _each(k, 0, length) as j:
                buffer[j] = Points(source)[j]
            return
        # Leftovers in the idle lanes could be subnormal, and so slow.
        with k.when(count < buffer.lanes), k.loop(0, length) as j:
            buffer[j] = self._zero(k)
        copy_transposed(buffer.start, buffer.lanes, source, 2 * length, 2 * length, count)

    def _zero(self, k: KernelCode) -> Complex:
        zero = k.constant(0, self.plan.memory.element)
        return Complex(zero, zero)

    def _transform(self, k: KernelCode, signal: Points, spare: Points, padded: Value) -> tuple[Points, Points]:
        plan = self.plan
        tables = plan.tables(k)
        if not plan.may_be_padded:
            return transform(k, signal, spare, tables.roots, padded, plan.radices)
        length = k.size(plan.length)
        with k.when(padded > length):
            with _each(k, 0, length) as j:
                signal[j] = signal[j] * tables.chirp[j]
            with _each(k, length, padded) as j:
                signal[j] = self._zero(k)
        spectrum, spare = transform(k, signal, spare, tables.roots, padded, plan.radices)
        result = k.variable(spectrum.start.address)
        other = k.variable(spare.start.address)
        with k.when(padded > length):
            with _each(k, 0, padded) as j:
                spectrum[j] = spectrum[j] * tables.response[j]
            # A second forward transform is the inverse one, backwards.
            backwards, forwards = transform(k, spectrum, spare, tables.roots, padded, (4, 2))
            with _each(k, 0, length) as j:
                forwards[j] = backwards[_opposite(j, padded)] * tables.chirp[j]
            result.set(forwards.start.address)
            other.set(backwards.start.address)
        return signal.moved_to(result.get()), signal.moved_to(other.get())

    def _finish(self, k: KernelCode, spectrum: Points, spare: Points) -> Points:
        length = k.size(self.plan.length)
        if self.inverse:
            factor = 1 / length.to(self.plan.memory.element)
            with _each(k, 0, length) as j:
                spare[j] = spectrum[_opposite(j, length)].scaled(factor)
            return spare
        if self.plan.is_real:
            half_roots = self.plan.tables(k).half_roots
            with _each(k, 0, length + 1) as j:
                own = spectrum[select(j < length, j, 0)]
                mirrored = spectrum[_opposite(j, length)].conjugate()
                spare[j] = (own + mirrored + (own - mirrored).turned() * half_roots[j]).scaled(0.5)
            return spare
        return spectrum


def _opposite(index: Value, length: Value) -> Value:
    return select(index > 0, length - index, 0)


def _radices_of(length: int) -> tuple[int, ...] | None:
    """None if it has another factor."""
    radices = []
    for radix in RADICES:
        while length > 1 and length % radix == 0:
            length //= radix
            radices.append(radix)
    return None if length > 1 else tuple(dict.fromkeys(radices))


def _describe(site: Site) -> list[Description]:
    (x,) = site.operands
    is_real = site.operator is op.real_fourier_transform
    length = x.shape[-1] // 2 if is_real else x.shape[-2]
    signals = dims.product(site.shape[:-2])
    element = x.view.element.computed
    most_padded = 4 * length
    radices: tuple[int, ...] = RADICES
    may_be_padded = True
    if isinstance(length, int):
        own = _radices_of(length)
        may_be_padded = own is None
        most_padded = 1 << (2 * length - 2).bit_length() if may_be_padded else length
        radices = (4, 2) if own is None else own
    numbers = 2 * (most_padded + (length + 1) * is_real + (length + 2 * most_padded) * may_be_padded)
    is_kept = isinstance(most_padded, int) and most_padded <= _LONGEST_IN_SCRATCH
    memory: Memory
    if is_kept and isinstance(numbers, int):
        memory = ConstantBuffer(np.zeros(numbers, f"f{element.itemsize}"), element)
    else:
        memory = site.workspace(element, (numbers,)).memory
    plan = _Plan(Passed(length), Passed(most_padded), radices, may_be_padded, is_real, memory)
    fills: list[Description] = [_FillRoots(plan), *[_FillResponse(plan)] * may_be_padded]
    while is_kept and fills:
        site.packer.run(fills.pop(0))
    inverse = bool(site.attributes.get("inverse"))
    short = FourierTransform(plan, Passed(signals), x.view.memory, site.output(0).memory, inverse, True, None)
    if dims.at_most(most_padded, _LONGEST_IN_LANES):
        return [*fills, short]
    points = dims.select(dims.less(_LONGEST_IN_SCRATCH, most_padded), 2 * signals * (most_padded + 1), 0)
    long = replace(short, in_lanes=False, room=site.workspace(element, (2 * points,)).memory)
    return [*fills, long] if isinstance(length, int) else [*fills, short, long]


def _objection(site: Site) -> str | None:
    length = site.operands[0].shape[-1]
    if site.operator is op.real_fourier_transform and not (isinstance(length, int) and length % 2 == 0):
        return "only a real signal of a fixed, even length has a kernel of its own"
    return site.not_row_major()


RECIPE = Recipe(_describe, _objection)
