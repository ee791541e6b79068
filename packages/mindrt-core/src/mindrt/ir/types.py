"""The type of a value, and the ways in which its elements can lie in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from mindrt.ir import dims, dtypes
from mindrt.ir.dims import Shape, Sizes
from mindrt.ir.dtypes import DType
from mindrt.ir.expressions import Dim, Symbol


def format_type(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtypes.name(dtype)}[{', '.join(map(str, shape))}]"


@dataclass(frozen=True, slots=True)
class ValueType:
    """A dtype and a shape of known rank."""

    dtype: DType
    shape: Shape

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def byte_size(self) -> Dim:
        return self.size * self.dtype.itemsize

    @property
    def symbols(self) -> frozenset[Symbol]:
        return dims.symbols_of(self.shape)

    def resolve(self, sizes: Sizes) -> ValueType:
        return ValueType(self.dtype, sizes.of(self.shape))

    def __str__(self) -> str:
        return format_type(self.dtype, self.shape)


@dataclass(frozen=True, slots=True)
class Layout:
    """The order of a dense tensor's axes in memory, outermost first. Shapes always stay in logical order."""

    order: tuple[int, ...] = ()
    """Empty for the default layout, row-major, at any rank."""

    def __post_init__(self) -> None:
        if self.order == tuple(range(len(self.order))):
            object.__setattr__(self, "order", ())

    @staticmethod
    def channels_last(rank: int) -> Layout:
        return Layout((0, *range(2, rank), 1))

    def axes(self, rank: int) -> tuple[int, ...]:
        return self.order or tuple(range(rank))

    def physical_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes(len(shape)))

    def strides(self, shape: Shape) -> Shape:
        """The step in elements along each logical axis."""
        strides: list[Dim] = [1] * len(shape)
        step: Dim = 1
        for axis in reversed(self.axes(len(shape))):
            strides[axis], step = step, step * shape[axis]
        return tuple(strides)

    def __str__(self) -> str:
        if not self.order:
            return "default"
        return "channels-last" if self == Layout.channels_last(len(self.order)) else f"axes {self.order}"


DEFAULT_LAYOUT = Layout()


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on a buffer: the element at `index` is at `offset + sum(index * strides)`."""

    shape: Shape
    strides: Shape
    offset: Dim = 0

    @staticmethod
    def dense(shape: Shape, layout: Layout = DEFAULT_LAYOUT) -> View:
        return View(shape, layout.strides(shape))

    @property
    def symbols(self) -> frozenset[Symbol]:
        return dims.symbols_of((self.shape, self.strides, self.offset))

    def broadcast_to(self, shape: Shape) -> View:
        """This view repeated to `shape`. Where a size may or may not be 1, the stride is chosen at run time."""
        missing = len(shape) - len(self.shape)
        strides = (
            stride if size == target else dims.select(dims.equal(size, 1), 0, stride)
            for size, stride, target in zip(self.shape, self.strides, shape[missing:], strict=True)
        )
        return View(shape, (*[0] * missing, *strides), self.offset)

    def reshape(self, shape: Shape) -> View | None:
        """This view under another shape of the same size, or None where strides cannot express that."""
        # Axes that follow each other in memory form a run, and a run may be split in any way.
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        strides: list[Dim] = []
        covered: Dim = 1
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            strides.append(runs[-1][1] * covered)
            covered *= size
            # The last run takes all that is left: the two shapes are known to have one size.
            if covered == runs[-1][0] and len(runs) > 1:
                runs.pop()
                covered = 1
        return View(shape, tuple(reversed(strides)), self.offset) if len(runs) <= 1 else None
