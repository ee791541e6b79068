"""The device-neutral description of a generated kernel, which each backend prints in its own language.

A kernel is a tuple of `LoopNest`s. They read only the node's inputs and write different elements of its outputs, so
they may run in any order, or at once. Most kernels have one; a concatenation has one for each part.

A nest computes its `steps` at every point of its `extents`, and `stores` some of them. A step names an earlier one by
its position. Inputs and outputs are numbered as on the node, and each is dense in its selected layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np

from mindrt.ir import Dim, DType, Operator, Origin, Shape, View, dtypes

Attributes: TypeAlias = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Access:
    """A count of elements: `offset`, plus each loop index times its stride, plus each indirect step times its stride.

    A stride may be negative, and a symbolic one may turn out to be 0, as for a size that may or may not broadcast.
    """

    strides: Shape
    offset: Dim = 0
    indirect: tuple[tuple[int, Dim], ...] = ()
    """Pairs of a `CheckedIndex` step and its stride."""

    def __str__(self) -> str:
        terms = [(f"i{axis}", stride) for axis, stride in enumerate(self.strides)]
        terms += [(f"%{step}", stride) for step, stride in self.indirect]
        words = [name if stride == 1 else f"{name}*({stride})" for name, stride in terms if stride != 0]
        return " + ".join([*words, str(self.offset)] if self.offset != 0 or not words else words)


@dataclass(frozen=True)
class Load:
    """An element of an input."""

    dtype: DType
    input: int
    access: Access

    def __str__(self) -> str:
        return f"input{self.input}[{self.access}]"


@dataclass(frozen=True)
class Position:
    """The count that `access` gives, as a number. With no strides it is a size that is known at run time."""

    access: Access
    dtype: DType = dtypes.INT64

    def __str__(self) -> str:
        return str(self.access)


@dataclass(frozen=True)
class Scalar:
    """A constant. It is kept as bytes, so that NaN equals itself and -0.0 differs from 0.0."""

    dtype: DType
    data: bytes

    @property
    def value(self) -> float:
        number: float = np.frombuffer(self.data, self.dtype).item()
        return number

    def __str__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class CheckedIndex:
    """An int32 or int64 step as an index into `size` elements, with `size` added if it is negative.

    One outside `[-size, size)` must fail the launch with `KernelError.bad_index`, and nothing may be loaded through it.
    """

    operand: int
    size: Dim
    origins: tuple[Origin, ...] = field(default=(), compare=False)
    dtype: DType = dtypes.INT64

    def __str__(self) -> str:
        return f"checked(%{self.operand}, {self.size})"


@dataclass(frozen=True)
class Compute:
    """An elementwise operator. A 16-bit float result may be kept in float32, except that of `convert`."""

    dtype: DType
    operator: Operator
    operands: tuple[int, ...]
    attributes: Attributes = ()

    def __str__(self) -> str:
        words = [*(f"%{step}" for step in self.operands), *(f"{name}={value}" for name, value in self.attributes)]
        return f"{self.operator.name}({', '.join(words)})"


@dataclass(frozen=True)
class Reduce:
    """A step combined over all the reduced axes, by an operator such as `reduce_sum`. Later steps may read it."""

    dtype: DType
    operator: Operator
    operand: int

    def __str__(self) -> str:
        return f"{self.operator.name}(%{self.operand})"


@dataclass(frozen=True)
class AnchorResult:
    """The element of the anchor's result at the loop's own position."""

    dtype: DType

    def __str__(self) -> str:
        return "anchor"


Step: TypeAlias = Load | Position | Scalar | CheckedIndex | Compute | Reduce | AnchorResult


@dataclass(frozen=True)
class Store:
    """Writes a step to an output. In a nest that reduces, one with no stride along the reduced axes is `per_row`."""

    output: int
    access: Access
    step: int
    per_row: bool = False
    """It is written once for each row, even where rows are empty."""


@dataclass(frozen=True)
class Window:
    """An input seen through strides, so that transposing, slicing or repeating it costs nothing."""

    dtype: DType
    input: int
    view: View


@dataclass(frozen=True)
class Anchor:
    """Heavy work, such as a product, to which the nest is the epilogue. The extents are the shape of its result.

    The operands of a `matmul` have the rank and the batch sizes of the result, and batch axes are folded into the rows
    wherever all strides allow. If they do not, the last batch axis and the rows may change places.
    """

    operator: Operator
    operands: tuple[Window, ...]
    attributes: Attributes = ()
    compute_dtype: DType | None = None
    """What selection chose for this anchor under `precision`. Others in its group may differ."""

    def __str__(self) -> str:
        words = [f"input{x.input}{list(x.view.shape)}[{Access(x.view.strides, x.view.offset)}]" for x in self.operands]
        return f"{self.operator.name}({', '.join([*words, *(f'{name}={value}' for name, value in self.attributes)])})"


@dataclass(frozen=True)
class LoopNest:
    """Loops around straight code. Nests that compute the same thing compare equal, whatever their origins.

    Without an anchor, the axes follow an output's order in memory, neighbours are merged where all strides allow, and
    there is always at least one axis that is not reduced. The reduced axes need not be those of least stride.
    """

    extents: Shape
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    reduced: int = 0
    """How many axes at the end form the row that `Reduce` steps combine. A nest with an anchor has none."""
    anchor: Anchor | None = None

    @cached_property
    def varying(self) -> tuple[frozenset[int], ...]:
        """For each step, the axes along which it may change. It can be computed outside the loops of the others."""
        found: list[frozenset[int]] = []
        for step in self.steps:
            axes = frozenset[int]().union(*(found[operand] for operand in operands_of(step)))
            if isinstance(step, Load | Position):
                axes |= {axis for axis, stride in enumerate(step.access.strides) if stride != 0}
            elif isinstance(step, Reduce):
                axes &= set(range(len(self.extents) - self.reduced))
            elif isinstance(step, AnchorResult):
                axes = frozenset(range(len(self.extents)))
            found.append(axes)
        return tuple(found)

    def accesses(self) -> Iterator[Access]:
        yield from (step.access for step in self.steps if isinstance(step, Load | Position))
        yield from (store.access for store in self.stores)

    def with_axes(self, extents: Shape, strides: Callable[[Shape], Shape]) -> LoopNest:
        """The same steps in other loops: `strides` maps those of each access. The anchor stays as it is."""

        def moved(access: Access) -> Access:
            return Access(strides(access.strides), access.offset, access.indirect)

        steps = (replace(s, access=moved(s.access)) if isinstance(s, Load | Position) else s for s in self.steps)
        stores = (replace(store, access=moved(store.access)) for store in self.stores)
        return replace(self, extents=extents, steps=tuple(steps), stores=tuple(stores))

    def __str__(self) -> str:
        outer = len(self.extents) - self.reduced
        loops = (f"i{axis} < {size}{' reduced' * (axis >= outer)}" for axis, size in enumerate(self.extents))
        lines = [f"for {', '.join(loops)}:", *([f"  anchor = {self.anchor}"] if self.anchor else [])]
        lines += [f"  %{index}: {step.dtype} = {step}" for index, step in enumerate(self.steps)]
        lines += [f"  output{store.output}[{store.access}] = %{store.step}" for store in self.stores]
        return "\n".join(lines)


def operands_of(step: Step) -> tuple[int, ...]:
    """The earlier steps that a step reads."""
    if isinstance(step, Load | Position):
        return tuple(index for index, _ in step.access.indirect)
    if isinstance(step, CheckedIndex | Reduce):
        return (step.operand,)
    return step.operands if isinstance(step, Compute) else ()


@dataclass(frozen=True, eq=False)
class FusionSupport:
    """What a backend can compile. It may still decline any fused node, whose group is then split or left unfused."""

    operators: Set[Operator] = frozenset()
    """Those of `Compute` and `Reduce` steps. A composite that is not among them is expanded."""
    dtypes: Set[DType] = dtypes.ALL
    anchors: Set[Operator] = frozenset()
    bare_anchors: Set[Operator] = frozenset()
    """Those anchors that read and write through strides, but compute no epilogue."""
    bias_anchors: Set[Operator] = frozenset()
    """Those whose epilogue can only be the addition of a vector along the last axis, and which write densely."""
    gathers: bool = True
    """Whether it has `CheckedIndex` steps."""
    most_nodes: int = 64
    """In one group, before composites are expanded."""
    most_buffers: int = 24
    """Inputs and outputs of one group together."""
    most_nests: int = 64
    whole_graphs: bool = False
    """It compiles a fused node's `body` and reads no loops. Groups are then formed before kernel selection, as large as
    `most_nodes` allows, from the nodes whose operator is among `operators`."""
    joins_in_place: bool = False
    """Its recordings give the result of `leave_room` the bytes of the concatenation that it is copied to."""
