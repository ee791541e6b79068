"""What a row of the operator table holds: samples, error cases and a reference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from mindrt.ir import Array, DType, Operator, Value, dtypes

Reference: TypeAlias = Callable[..., object]
Axes: TypeAlias = tuple[tuple[int, int], ...]
"""Each is the index of an input, and an axis of it."""


@dataclass(frozen=True)
class Sample:
    """The inputs and attributes of one node."""

    inputs: tuple[Array, ...]
    attributes: Mapping[str, object] = field(default_factory=dict)
    constants: frozenset[int] = frozenset()
    """The inputs that the graph holds as weights."""
    symbolic: bool = True
    """Whether each size of the other inputs is a symbol of its own."""
    error: str = ""
    """For a sample that must be refused, part of the message."""
    tied: bool = False
    """Whether symbolic axes of one size share a symbol, and those of size 1 have none, as in a model."""

    def fixed(self, *constants: int) -> Sample:
        """This sample as a model would hold it: with known sizes, and some inputs as weights."""
        return replace(self, constants=frozenset(constants), symbolic=False)

    def refused(self, error: str) -> Sample:
        return replace(self, error=error)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs)

    @property
    def shapes(self) -> tuple[tuple[int | str, ...], ...]:
        """Those that the graph declares, with a name for each symbol."""
        first: dict[int, str] = {}

        def declared(index: int, axis: int, size: int) -> int | str:
            if not self.symbolic or (self.tied and size == 1):
                return size
            name = f"size_{index}_{axis}"
            return first.setdefault(size, name) if self.tied else name

        return tuple(
            tuple(declared(index, axis, size) for axis, size in enumerate(x.shape))
            for index, x in enumerate(self.inputs)
        )

    def axis_groups(self) -> Iterator[tuple[int, Axes]]:
        """Axes that might change their size together, and that size: first all of one size, then each alone."""
        sizes = {(index, axis): size for index, x in enumerate(self.inputs) for axis, size in enumerate(x.shape)}
        alike = [
            tuple(key for key in sizes if sizes[key] == size) for size in sorted(set(sizes.values()), reverse=True)
        ]
        for axes in dict.fromkeys([*alike, *((key,) for key in sizes)]):
            yield sizes[axes[0]], axes

    def along(self, axes: Axes, positions: Array) -> Sample:
        """This sample with the elements at `positions` along each of `axes`."""
        inputs = list(self.inputs)
        for index, axis in axes:
            inputs[index] = inputs[index].take(positions, axis)
        return replace(self, inputs=tuple(inputs))

    def cuts(self, parts: Callable[[int], Iterable[slice]]) -> Iterator[Sample]:
        """Smaller samples, not all valid."""
        for size, axes in self.axis_groups():
            for part in parts(size) if size > 1 else ():
                yield self.along(axes, np.arange(size)[part])

    def __str__(self) -> str:
        inputs = [show(array) for array in self.inputs]
        return ", ".join([*inputs, *(f"{name}={attribute}" for name, attribute in self.attributes.items())])


def sample(*inputs: Array, **attributes: object) -> Sample:
    return Sample(inputs, attributes)


def show(array: Array) -> str:
    """The dtype, and the elements if they are few or otherwise the shape."""
    if not 0 < array.size <= 12:
        return f"{array.dtype}{list(array.shape)}"
    elements = array.astype(np.float64).round(6) if array.dtype in dtypes.FLOATS else array
    return f"{array.dtype}({elements.tolist()})"


class Draw:
    """Makes seeded arrays of one dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self._generator = np.random.default_rng(0)

    def __call__(self, *shape: int) -> Array:
        """Everyday numbers, small enough for short sums to be exact or nearly so."""
        if self.dtype in dtypes.FLOATS:
            return np.asarray(self._generator.standard_normal(shape), self.dtype)
        low, high = int(max(dtypes.lowest(self.dtype), -5)), int(min(dtypes.highest(self.dtype), 5))
        return np.asarray(self._generator.integers(low, high + 1, shape), self.dtype)

    def of(self, data: object) -> Array:
        return np.asarray(data).astype(self.dtype)

    def edges(self) -> Array:
        """The values at which kernels go wrong."""
        if self.dtype in dtypes.FLOATS:
            magnitudes = np.array([0, 2**-10, 0.5, 1, 1.5, 2.5, 3, 20, 100, np.inf])
            return self.of([*magnitudes, *-magnitudes, np.nan])
        low, high = int(dtypes.lowest(self.dtype)), int(dtypes.highest(self.dtype))
        wanted = {low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8 * self.dtype.itemsize, high - 1, high}
        return np.array(sorted(number for number in wanted if low <= number <= high), self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: DType = dtypes.INT64) -> Array:
        return np.asarray(self._generator.integers(low, high, shape), dtype)


@dataclass(frozen=True)
class Case:
    """How to test one operator."""

    operator: Operator
    dtypes: Set[DType]
    samples: Callable[[Draw], Iterable[Sample]]
    reference: Reference
    """Takes what the operator takes, with floats as float64. Its results are rounded or wrapped to their dtypes."""
    exact: bool = False
    """Whether floats must match to the last bit."""
    build: Callable[..., Value | Sequence[Value]] | None = None
    """Stands in for the operator, where attributes must follow the inputs' sizes."""
    summary: Callable[[Array], object] | None = None
    """Maps a result to what the reference gives, where results are random."""
    title: str = ""
    """What a report calls a case that is a group of operators."""

    @property
    def name(self) -> str:
        return self.title or self.operator.name
