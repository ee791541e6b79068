"""Winograd's minimal filtering along one axis: several results of a short filter from fewer multiplications.

Inputs and taps are taken to the values of polynomials at some points, multiplied there, and taken back. The points are
0, infinity and pairs `p`, `-p`. The two of a pair share their even and odd parts, which halves the transforms' work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Array
from mindrt_cpu.native.codegen import Value, multiply_add

_PAIRS = {4: (1.0,), 6: (0.75, 1.375), 8: (0.5, 1.0, 2.0), 10: (0.375, 0.875, 1.25, 2.0)}
"""By the number of points: the eighths that magnify rounding least. Their coefficients are exact in float32."""
POINT_COUNTS = tuple(_PAIRS)


@dataclass(frozen=True)
class Tiling:
    """`results` neighbouring results of a filter with `window` taps. With one of each, it changes nothing."""

    results: int
    window: int

    @property
    def points(self) -> int:
        return self.results + self.window - 1

    @property
    def _finite(self) -> list[float]:
        return [0.0, *(sign * point for point in _PAIRS[self.points] for sign in (1, -1))]

    def _vanishing(self, but: float | None = None) -> list[float]:
        """The polynomial that is 0 at the finite points, all `but` one. The lowest power comes first."""
        return list(np.poly([point for point in self._finite if point != but])[::-1])

    def filter_matrix(self) -> Array:
        """[points, window], in float64."""
        if self.points == 1:
            return np.ones((1, 1))
        rows = [it ** np.arange(self.window) / np.polyval(self._vanishing(it)[::-1], it) for it in self._finite]
        return np.array([*rows, np.eye(self.window)[-1]])

    def to_points(self, inputs: Sequence[Value]) -> list[Value]:
        if self.points == 1:
            return list(inputs)
        values = [_combination(self._vanishing(0.0), inputs)]
        for point in _PAIRS[self.points]:
            coefficients = self._vanishing(point)
            even = _combination(coefficients[::2], inputs[::2])
            odd = _combination([it / point for it in coefficients[1::2]], inputs[1::2])
            values += [multiply_add(odd, point, even), multiply_add(odd, -point, even)]
        return [*values, _combination(self._vanishing(), inputs)]

    def from_points(self, products: Sequence[Value]) -> list[Value]:
        if self.points == 1:
            return list(products)
        at_zero, *paired, at_infinity = products
        pairs = list(zip(paired[::2], paired[1::2], strict=True))
        by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _combination(
                [power == 0, power == self.results - 1, *(point**power for point in _PAIRS[self.points])],
                [at_zero, at_infinity, *by_parity[power % 2]],
            )
            for power in range(self.results)
        ]


def _combination(coefficients: Iterable[float], values: Iterable[Value]) -> Value:
    """The weighted sum. It starts from a term of weight 1 if there is one, which saves a multiplication."""
    terms = [(float(weight), value) for weight, value in zip(coefficients, values, strict=False) if weight]
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in others:
        total = total + value if weight == 1 else multiply_add(value, weight, total)
    return total
