"""The straight code of a loop nest, evaluated at one point or at a vector of neighbouring points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mindrt.backend import DType, LoopNest, dtypes, loops
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    BOOL,
    INT64,
    TYPES,
    UINT8,
    UINT64,
    Index,
    Pointer,
    Type,
    Value,
    first_lanes,
    select,
    vector_of,
)
from mindrt_cpu.native.codegen.elementary import exp_of_negative
from mindrt_cpu.native.codegen.tables import TABLE_SIZE, look_up
from mindrt_cpu.native.loops.arithmetic import CHEAPER_BY_A_CONSTANT, ELEMENTWISE, FIXED_POWERS, converted
from mindrt_cpu.native.program import ConstantBuffer, KernelCode, Memory


@functools.cache
def element_of(dtype: DType) -> Type:
    """A number of 8 bits or fewer is just its byte."""
    return UINT8 if dtype in dtypes.SMALL else TYPES[dtype.name]


@dataclass(frozen=True)
class Body:
    """A nest, and the memory that its inputs and outputs stand for."""

    nest: LoopNest
    inputs: tuple[Memory, ...]
    outputs: tuple[Memory, ...]

    @staticmethod
    def of(nest: LoopNest, inputs: Mapping[int, Memory], outputs: Sequence[Memory]) -> Body:
        """Numbers the memory in order of use and moves constants into it, so that more nests share their code."""
        memories: list[Memory] = []

        def load(dtype: DType, memory: Memory, access: loops.Access) -> loops.Load:
            if memory not in memories:
                memories.append(memory)
            return loops.Load(dtype, memories.index(memory), access)

        steps, literal = list(nest.steps), _literals(nest)
        for number, step in enumerate(steps):
            if isinstance(step, loops.Load):
                steps[number] = load(step.dtype, inputs[step.input], step.access)
            elif isinstance(step, loops.Scalar) and number not in literal and step.value not in (0, 1):
                held = ConstantBuffer(np.frombuffer(step.data, step.dtype), element_of(step.dtype))
                steps[number] = load(step.dtype, held, loops.Access((0,) * len(nest.extents)))
        steps = [_unchecked(steps, it) if isinstance(it, loops.Load) else it for it in steps]
        written = list(dict.fromkeys(store.output for store in nest.stores))
        stores = tuple(replace(store, output=written.index(store.output)) for store in nest.stores)
        renumbered = LoopNest(nest.extents, tuple(steps), stores, nest.reduced)
        return Body(renumbered, tuple(memories), tuple(outputs[index] for index in written))

    def reordered(self, order: Sequence[int]) -> Body:
        """The same work with the axes nested in another order."""
        extents = tuple(self.nest.extents[axis] for axis in order)
        return replace(self, nest=self.nest.with_axes(extents, lambda strides: tuple(strides[axis] for axis in order)))


def _unchecked(steps: Sequence[loops.Step], load: loops.Load) -> loops.Load:
    """A look-up of bytes in a table of 256 bytes takes those bytes as its indices, since none is out of range."""
    access = load.access
    if load.dtype not in op.BYTES or [stride for _, stride in access.indirect] != [1] or set(access.strides) != {0}:
        return load
    index = steps[access.indirect[0][0]]
    widening = steps[index.operand] if isinstance(index, loops.CheckedIndex) and index.size == TABLE_SIZE else None
    if not isinstance(widening, loops.Compute) or widening.operator is not op.convert:
        return load
    (byte,) = widening.operands
    return replace(load, access=replace(access, indirect=((byte, 1),))) if steps[byte].dtype in op.BYTES else load


def _literals(nest: LoopNest) -> set[int]:
    """The steps that make for cheaper instructions if they are constants."""
    computed = (step for step in nest.steps if isinstance(step, loops.Compute))
    return {it.operands[-1] for it in computed if it.dtype in CHEAPER_BY_A_CONSTANT.get(it.operator, ())}


def needed_for(nest: LoopNest, wanted: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The steps, in order, that must be computed to get from those `known` to those `wanted`."""
    have = set(known)
    needed = set(wanted) - have
    for number in reversed(range(len(nest.steps))):
        if number in needed:
            needed.update(operand for operand in loops.operands_of(nest.steps[number]) if operand not in have)
    return sorted(needed)


@dataclass(frozen=True, eq=False)
class Point:
    """A place in the loops, with the values found so far. A step that is alike in all lanes stays a scalar."""

    k: KernelCode
    body: Body
    position: Mapping[int, Index] = field(default_factory=dict)
    """The index along each axis whose loop has been entered."""
    known: dict[int, Value] = field(default_factory=dict)
    lane_axis: int | None = None
    lanes: int = 1
    count: Value | None = None
    """How many of the lanes exist, if perhaps not all."""

    def at(self, axis: int, index: Index) -> Point:
        return replace(self, position={**self.position, axis: index}, known=dict(self.known))

    def across(self, axis: int, first: Index, lanes: int, count: Value | None = None) -> Point:
        return replace(self.at(axis, first), lane_axis=axis, lanes=lanes, count=count)

    def hoist(self, wanted: Iterable[int]) -> None:
        """Compute as much of what leads to `wanted` as no inner loop changes."""
        nest = self.body.nest
        for number in needed_for(nest, wanted, self.known):
            step = nest.steps[number]
            ready = all(operand in self.known for operand in loops.operands_of(step))
            if ready and not isinstance(step, loops.Reduce) and nest.varying[number] <= self.position.keys():
                self.known[number] = self._compute(number, step)

    def value(self, number: int) -> Value:
        self.hoist([number])
        return self.known[number]

    def store(self, stores: Sequence[loops.Store]) -> None:
        # All loads go first: the compiler cannot tell that a store leaves them alone.
        for store, value in [(store, self.value(store.step)) for store in stores]:
            self.write(store, value)

    def write(self, store: loops.Store, value: Value) -> None:
        target = self.address(self.body.outputs[store.output], store.access)
        target.store(value.broadcast(self.lanes), self._lane_stride(store.access), self.count)

    def read_back(self, store: loops.Store) -> Value:
        source = self.address(self.body.outputs[store.output], store.access)
        return source.load(self.lanes, self._lane_stride(store.access), self.count)

    def address(self, memory: Memory, access: loops.Access) -> Pointer:
        """Where the first lane lies, before any indirect terms."""
        pointer = self.k.memory(memory) + self.k.stride(access.offset)
        for axis, index in self.position.items():
            if access.strides[axis] != 0:
                pointer += index * self.k.stride(access.strides[axis])
        return pointer

    def _lane_stride(self, access: loops.Access) -> Index:
        return 0 if self.lane_axis is None else self.k.stride(access.strides[self.lane_axis])

    def _compute(self, number: int, step: loops.Step) -> Value:
        match step:
            case loops.Scalar():
                return self.k.constant(step.value, element_of(step.dtype).computed)
            case loops.Position():
                return self._count(step.access).to(element_of(step.dtype).computed)
            case loops.Load():
                return self._load(step)
            case loops.CheckedIndex():
                return self._checked(number, self.known[step.operand].to(INT64), self.k.size(step.size))
            case loops.Compute():
                return self._apply(step)
        raise AssertionError(f"{step} comes from the loops around the steps")

    def _apply(self, step: loops.Compute) -> Value:
        operands = [self.known[operand] for operand in step.operands]
        if step.operator is op.convert:
            return converted(operands[0], element_of(step.dtype))
        if step.operator is op.exp and step.dtype != dtypes.FLOAT64 and self._is_less_its_maximum(step.operands[0]):
            return exp_of_negative(operands[0])
        last = self.body.nest.steps[step.operands[-1]]
        if step.operator is op.power and isinstance(last, loops.Scalar) and last.dtype in dtypes.FLOATS:
            return FIXED_POWERS.get(last.value, lambda x: ELEMENTWISE[op.power](x, operands[1]))(operands[0])
        return ELEMENTWISE[step.operator](*operands, **dict(step.attributes))

    def _is_less_its_maximum(self, number: int) -> bool:
        """As in a softmax. Such a step is never positive."""
        steps = self.body.nest.steps
        if not isinstance(step := steps[number], loops.Compute) or step.operator is not op.subtract:
            return False
        return steps[step.operands[1]] == loops.Reduce(step.dtype, op.reduce_max, step.operands[0])

    def _count(self, access: loops.Access) -> Value:
        k = self.k
        total = k.size(access.offset)
        for axis, index in self.position.items():
            total += index * k.stride(access.strides[axis])
        for step, stride in access.indirect:
            total += self.known[step] * k.stride(stride)
        if self.lane_axis is not None and access.strides[self.lane_axis] != 0:
            total += k.lane_numbers(self.lanes) * self._lane_stride(access)
        return total

    def _load(self, load: loops.Load) -> Value:
        memory, access = self.body.inputs[load.input], load.access
        if access.indirect and (index := self.known[access.indirect[0][0]]).type.bits == 8:
            return look_up(self.k.memory(memory) + self.k.stride(access.offset), index)
        if any(self.known[step].type.lanes > 1 for step, _ in access.indirect):
            places = self._count(access)
            places = select(self.existing(), places, places.lane(0))
            return vector_of([self.k.memory(memory)[places.lane(lane)] for lane in range(self.lanes)])
        source = self.address(memory, access)
        for step, stride in access.indirect:
            source += self.known[step] * self.k.stride(stride)
        if self.lane_axis is None or access.strides[self.lane_axis] == 0:
            return source.load()
        return source.load(self.lanes, self._lane_stride(access), self.count)

    def existing(self) -> Value:
        return self.k.constant(True, BOOL) if self.count is None else first_lanes(self.count, self.lanes)

    def _checked(self, site: int, index: Value, size: Value) -> Value:
        k, lanes = self.k, index.type.lanes
        wrapped = select(index < 0, index + size, index)
        outside = wrapped.to(UINT64) >= size.to(UINT64)
        if lanes > 1:
            outside &= self.existing()
        with k.when(outside.any(), likely=False):
            culprit = index.lane(0)
            for lane in reversed(range(lanes)):
                culprit = select(outside.lane(lane), index.lane(lane), culprit)
            k.fail(site, culprit)
        return wrapped


@dataclass(frozen=True)
class Epilogue:
    """What a kernel does with its results before they leave the cache. A position has an index for each axis."""

    body: Body

    def roughened(self) -> Epilogue:
        """With a cheaper GELU, for results whose own error is far larger than that one's."""

        def rough(step: loops.Step) -> loops.Step:
            if isinstance(step, loops.Compute) and step.operator is op.gelu and step.dtype == dtypes.FLOAT32:
                return replace(step, attributes=(*step.attributes, ("rough", True)))
            return step

        nest = self.body.nest
        return Epilogue(replace(self.body, nest=replace(nest, steps=tuple(map(rough, nest.steps)))))

    def prefetch(self, k: KernelCode, position: Sequence[Value]) -> None:
        """Ask for the memory that `finish` will stream through. What every row reads is in the cache already."""
        body, point = self.body, Point(k, self.body, dict(enumerate(position)))
        touched = [(body.inputs[it.input], it.access) for it in body.nest.steps if isinstance(it, loops.Load)]
        for memory, access in (*touched, *((body.outputs[it.output], it.access) for it in body.nest.stores)):
            if access.strides[-1] != 0 and any(stride != 0 for stride in access.strides[:-1]):
                point.address(memory, access).prefetch()

    def finish(self, k: KernelCode, position: Sequence[Value], results: Value, count: Value | None) -> None:
        """Take the first `count` lanes of `results`, or all. They lie from `position` on along the last axis."""
        nest = self.body.nest
        known = {number: results for number, step in enumerate(nest.steps) if isinstance(step, loops.AnchorResult)}
        point = Point(k, self.body, dict(enumerate(position)), known, len(position) - 1, results.type.lanes, count)
        point.store(nest.stores)

    def for_columns(
        self, k: KernelCode, first: Value, lanes: int, count: Value | None
    ) -> Callable[[Sequence[Value], Value], None]:
        """`finish` for many rows, given their positions along the other axes. What they share is computed here."""
        nest = self.body.nest
        shared = Point(k, self.body).across(len(nest.extents) - 1, first, lanes, count)
        shared.hoist(store.step for store in nest.stores)

        def finish(row: Sequence[Value], results: Value) -> None:
            known = {number: results for number, step in enumerate(nest.steps) if isinstance(step, loops.AnchorResult)}
            position = {**shared.position, **dict(enumerate(row))}
            replace(shared, position=position, known=shared.known | known).store(nest.stores)

        return finish
