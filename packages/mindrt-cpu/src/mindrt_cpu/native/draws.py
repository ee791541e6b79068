"""Random numbers, as a function of a key and of their position, so that threads share them like any other loop.

The function is Threefry-2x32 (Salmon and others, 2011). It only adds and shifts, which every target does to vectors.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import INT32, UINT32, UINT64, Value, ceil_divide, intrinsic, joined, minimum
from mindrt_cpu.native.codegen.elementary import cos, log, sin
from mindrt_cpu.native.program import Description, KernelCode, Memory, Passed
from mindrt_cpu.native.site import Recipe, Site

_CHUNK_ELEMENTS = 4096
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_INJECTIONS = 5
"""Of the key, each after four rounds."""


def threefry(key: Value, counters: Value) -> tuple[Value, Value]:
    """Two uint32 for each counter. The key and the counters are 64 bits wide, with their first word in the low half."""
    keys = [key.to(UINT32), (key >> 32).to(UINT32)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    first = counters.to(UINT32) + keys[0]
    second = (counters >> 32).to(UINT32) + keys[1]
    for injection in range(1, _INJECTIONS + 1):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            first += second
            second = intrinsic("fshl", second, second, rotation) ^ first
        first += keys[injection % 3]
        second += keys[(injection + 1) % 3] + injection
    return first, second


@dataclass(frozen=True)
class Draws:
    count: Dim
    is_normal: bool
    result: Memory

    def emit(self, k: KernelCode) -> None:
        count = k.size(self.count)
        key = k.fresh_key()
        (chunk,) = k.split(ceil_divide(count, _CHUNK_ELEMENTS))
        start = chunk * _CHUNK_ELEMENTS
        with k.blocks(start, minimum(start + _CHUNK_ELEMENTS, count), 2 * k.target.lanes) as (first, some):
            pair = self._uniform_pair(key, first + k.lane_numbers(k.target.lanes))
            (k.memory(self.result) + first).store(joined(_normal_pair(*pair) if self.is_normal else pair), count=some)

    def _uniform_pair(self, key: Value, counters: Value) -> list[Value]:
        """Two vectors of floats below 1, with as many random bits as their mantissa holds."""
        element = self.result.element
        if element.bits == 32:
            return [(word >> 8).to(INT32).to(element) * 2.0**-24 for word in threefry(key, counters)]
        words = (threefry(key, counters + shift) for shift in (0, counters.type.lanes))
        return [((high.to(UINT64) << 32 | low.to(UINT64)) >> 11).to(element) * 2.0**-53 for low, high in words]


def _normal_pair(first: Value, second: Value) -> list[Value]:
    """By Box and Muller's method."""
    radius = intrinsic("sqrt", -2 * log(1 - first))
    angle = second * (2 * math.pi)
    return [radius * cos(angle), radius * sin(angle)]


def _describe(site: Site) -> list[Description]:
    return [Draws(Passed(dims.product(site.shape)), site.operator is op.random_normal, site.output(0).memory)]


def _objection(site: Site) -> str | None:
    is_seeded = cast("op.Seeds", site.attributes["seeds"]).seed is not None
    return "a seed gives NumPy's series, whatever the kernels" if is_seeded else None


RECIPE = Recipe(_describe, _objection)
