"""Cuts a program's rows into the parts that get an actor each, and has the device record what it can of a stretch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from mindrt.device.kernel import Declined
from mindrt.device.recording import Recording
from mindrt.ir import DEFAULT_LAYOUT, Fusion, KernelInfo, Node, Operator, Value, dims
from mindrt.program.rows import OpRuntimeInfo, RunKernel, Slot
from mindrt.program.table import Program, Stretch

Rows = Sequence[OpRuntimeInfo]
_SAVED = Operator("saved", lambda: (), Fusion.OPAQUE)


class GraphIndex(NamedTuple):
    """The way back from rows and slots to nodes and values, in which devices and plugins are spoken to."""

    nodes: Mapping[OpRuntimeInfo, Node]
    values: Sequence[Value]

    @staticmethod
    def outline(program: Program) -> GraphIndex:
        """For a program that was opened from a folder: nodes that know their tensors, but not their operators."""
        values = [Value(type, name) for name, type in program.slots]
        layouts = {slot: it for row in program.rows for slot, it in zip(row.outputs, row.output_formats, strict=True)}
        nodes = {}
        for row in program.rows:
            inputs = tuple(values[slot] for slot in row.inputs)
            outputs = tuple(values[slot] for slot in row.outputs)
            read = tuple(layouts.get(slot, DEFAULT_LAYOUT) for slot in row.inputs)
            info = KernelInfo(row.device, read, row.output_formats, row.compute_dtype)
            nodes[row] = Node(_SAVED, inputs, {}, outputs, row.origins, row.defines, info, row)
        return GraphIndex(nodes, values)


def cut(rows: Rows, merged: bool) -> Iterator[tuple[OpRuntimeInfo, ...]]:
    """A stretch ends at a change of device, after a data-dependent shape, and at a structural row."""
    stretch: list[OpRuntimeInfo] = []
    for row in rows:
        is_kernel = isinstance(row.action, RunKernel)
        if stretch and not (is_kernel and row.device == stretch[0].device):
            yield tuple(stretch)
            stretch = []
        stretch.append(row)
        if not (merged and is_kernel) or row.defines:
            yield tuple(stretch)
            stretch = []
    if stretch:
        yield tuple(stretch)


class Borders:
    """What crosses the border of some of a program's rows."""

    def __init__(self, program: Program, rows: Rows) -> None:
        self._weights = program.weights
        self._readers = _reads(rows) + Counter(program.outputs)

    def inputs_of(self, rows: Rows) -> tuple[Slot, ...]:
        """What `rows` read from outside, less the weights."""
        own = {slot for row in rows for slot in row.outputs}
        return tuple(slot for slot in _reads(rows) if slot not in own and slot not in self._weights)

    def outputs_of(self, rows: Rows) -> tuple[Slot, ...]:
        """What `rows` produce that is a result, or that another row reads."""
        inside = _reads(rows)
        return tuple(slot for row in rows for slot in row.outputs if self._readers[slot] > inside[slot])


def schedule(program: Program, rows: Rows, index: GraphIndex) -> Program:
    """`program` with these rows as its parts."""
    scheduler = _Scheduler(program, rows, index)
    parts = tuple(map(scheduler.part, cut(rows, program.merged)))
    return replace(program, parts=parts, kernels=scheduler.kernels)


def select_outputs(program: Program, positions: Sequence[int], index: GraphIndex) -> Program:
    """The program for some of the outputs, without the rows that no output, check or effect then depends on."""
    wanted = replace(program, outputs=tuple(program.outputs[position] for position in positions))
    slots = set(wanted.outputs)
    symbols = set(dims.symbols_of([*program.checks, *program.types_of(wanted.outputs)]))
    kept = []
    for row in reversed(list(program.rows)):
        if row.effects or not slots.isdisjoint(row.outputs) or not symbols.isdisjoint(row.defines):
            kept.append(row)
            slots.update(row.inputs)
            symbols |= row.symbols
    return schedule(wanted, kept[::-1], index)


def joined(rows: Rows, inputs: Iterable[Slot], outputs: Iterable[Slot]) -> OpRuntimeInfo:
    """One row that stands for several. It has no action yet."""
    defines = tuple(symbol for row in rows for symbol in row.defines)
    outputs = tuple(outputs)
    return replace(
        rows[0],
        action=None,
        inputs=tuple(inputs),
        outputs=outputs,
        output_types=(),
        output_formats=(DEFAULT_LAYOUT,) * len(outputs),
        output_sizes=(),
        workspace_sizes=(),
        symbols=frozenset().union(*(row.symbols for row in rows)).difference(defines),
        defines=defines,
        effects=any(row.effects for row in rows),
        origins=tuple(dict.fromkeys(origin for row in rows for origin in row.origins)),
    )


def _reads(rows: Rows) -> Counter[Slot]:
    return Counter(slot for row in rows for slot in row.inputs)


class _Scheduler:
    def __init__(self, program: Program, rows: Rows, index: GraphIndex) -> None:
        self._program = program
        self._index = index
        self._borders = Borders(program, rows)
        self.kernels = list(program.kernels)

    def part(self, rows: tuple[OpRuntimeInfo, ...]) -> Stretch | OpRuntimeInfo:
        if not isinstance(rows[0].action, RunKernel):
            return rows[0]
        launches: list[OpRuntimeInfo] = []
        for recordable, group in groupby(rows, lambda row: self._program.kernel_of(row).recordable and not row.defines):
            members = list(group)
            launches.extend((self._record_all(members) if recordable else None) or members)
        return Stretch(rows, tuple(launches), self._borders.inputs_of(rows), self._borders.outputs_of(rows))

    def _is_alias(self, row: OpRuntimeInfo) -> bool:
        return self._program.kernel_of(row).aliases_input

    def _record_all(self, rows: Rows) -> Rows | None:
        # An alias has no bytes of its own to return. So one that is needed later is made again after the recording.
        needed = set(self._borders.outputs_of(rows))
        after: list[OpRuntimeInfo] = []
        inside: list[OpRuntimeInfo] = []
        read_inside: set[Slot] = set()
        for row in reversed(rows):
            if self._is_alias(row) and row.outputs[0] in needed:
                after.append(row)
                needed.add(row.inputs[0])
            if not self._is_alias(row) or row.outputs[0] in read_inside:
                inside.append(row)
                read_inside.update(row.inputs)
        recorded = self._record(inside[::-1], needed) if len(inside) > 1 else None
        return [recorded, *reversed(after)] if recorded else None

    def _record(self, rows: Rows, needed: set[Slot]) -> OpRuntimeInfo | None:
        program = self._program
        values = self._index.values
        made = (zip(row.outputs, row.output_formats, strict=True) for row in rows if not self._is_alias(row))
        layouts = {slot: layout for results in made for slot, layout in results if slot in needed}
        whole = joined(rows, self._borders.inputs_of(rows), layouts)
        weights = {values[slot]: program.weights[slot].array for slot in _reads(rows) if slot in program.weights}
        recording = Recording(
            tuple(values[slot] for slot in whole.inputs),
            tuple(values[slot] for slot in whole.outputs),
            tuple((self._index.nodes[row], program.kernel_of(row)) for row in rows),
            {value: array for value, array in weights.items() if array is not None},
        )
        kernel = program.devices[whole.device].record(recording)
        if isinstance(kernel, Declined):
            return None
        kernel.prepare()
        self.kernels.append(kernel)
        types = tuple(value.type for value in recording.outputs)
        return replace(
            whole,
            action=RunKernel(len(self.kernels) - 1),
            output_types=types,
            output_formats=tuple(layouts.values()),
            output_sizes=tuple(type.byte_size for type in types),
            workspace_sizes=kernel.workspaces,
            members=tuple(rows),
        )
