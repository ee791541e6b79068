"""The steps of LSTM, GRU and plain recurrent layers.

Chunks may run in any order, and steps may not. So a chunk is only a turn of work: it claims the next tasks from a
shared count, and each task waits for the stage before its own. What it waits for is under way on another thread.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from mindrt.backend import Dim, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    FLOAT32,
    INT64,
    Pointer,
    Value,
    ceil_divide,
    clamp,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.elementary import sigmoid, tanh
from mindrt_cpu.native.pool import wait_for
from mindrt_cpu.native.products.product import SUMMED_IN_FLOAT32
from mindrt_cpu.native.products.tile import Rows, multiply_panel
from mindrt_cpu.native.program import Description, KernelCode, Passed, View
from mindrt_cpu.native.site import Recipe, Site
from mindrt_cpu.native.windows.problem import passed_view

_BLOCK_ROWS = 36
_LEAST_WORK = 25_000
"""Multiply-adds of one gate that repay a wait for another thread."""
_TURN_WORK = 2_000_000
"""Those of a chunk: about half a millisecond's."""
_CHECKPOINT_WORK = 1 << 23
"""Those between two checkpoints, where a single task is larger."""
_GATES = {op.lstm: 4, op.gru: 3, op.rnn: 1}
_HIDDEN = 0
_SIDE = 2
"""Rows of the states. Steps take turns at two for the hidden state. The third is an LSTM's cell or a GRU's term."""


class Cell(enum.Enum):
    LSTM = enum.auto()
    GRU = enum.auto()
    GRU_RESET_AFTER = enum.auto()
    TANH = enum.auto()
    RELU = enum.auto()


class _Count(enum.IntEnum):
    """Words of the progress record, on a cache line each."""

    CLAIMED = 0
    FINISHED = 8
    WORDS = 16


@dataclass(frozen=True)
class _Reset:
    progress: View

    def emit(self, k: KernelCode) -> None:
        k.split(1)
        self.progress.at(k)[_Count.CLAIMED] = self.progress.at(k)[_Count.FINISHED] = 0


@dataclass(frozen=True)
class _PackGates:
    """Lays weights that come at run time out as constant ones are, once for all the steps."""

    size: Dim
    gates: int
    source: View
    packed: View

    def emit(self, k: KernelCode) -> None:
        size = k.size(self.size)
        width = k.target.panel_width
        panel, gate = k.split(ceil_divide(size, width), self.gates)
        count = minimum(size - panel * width, width)
        with k.loop(0, size) as row:
            weights = self.source.at(k, row, gate * size + panel * width).load(width, count=count)
            self.packed.at(k, panel, gate, row).store(weights)


@dataclass(frozen=True)
class Recurrence:
    cell: Cell
    steps: Dim
    batch: Dim
    size: Dim
    ragged: bool
    """Whether a state ends within a panel."""
    projected: View
    weights: View
    """For each panel of the states, one for each gate."""
    initial: tuple[View, ...]
    histories: tuple[View, ...]
    bias: View | None
    states: View
    """[3, batch, size] in float32, whatever the tensors hold, with room for whole panels."""
    progress: View

    def emit(self, k: KernelCode) -> None:
        stages = _STAGES[self.cell]
        steps, batch, size = map(k.size, (self.steps, self.batch, self.size))
        blocks = ceil_divide(batch, _BLOCK_ROWS)
        panels = ceil_divide(size, k.target.panel_width)
        height = ceil_divide(batch, blocks)
        work = height * size * size
        panel_work = height * size * k.target.panel_width
        parts = clamp(work // _LEAST_WORK, 1, minimum(ceil_divide(k.threads, maximum(blocks, 1)), panels))
        each_stage = blocks * parts
        tasks = each_stage * (steps * len(stages) + 1)
        turn = clamp(_TURN_WORK * parts // work, 1, ceil_divide(tasks, minimum(each_stage, k.threads)))
        k.split(ceil_divide(tasks, maximum(turn, 1)))

        with self._claim(k, turn, tasks, each_stage) as (stage, task):
            block, part = divmod(task, parts)
            step, within = divmod(stage - 1, len(stages))
            first_row = block * height
            first = panels * part // parts
            last = panels * (part + 1) // parts
            with k.loop(first, last) as number:
                k.checkpoint_every(_CHECKPOINT_WORK, (number - first) * panel_work, panel_work)
                # Every other step goes backwards, and so starts on the weights that are still in the cache.
                panel = select((step & 1).equals(0), number, first + last - 1 - number)
                columns = _Columns(k, self, step, first_row, minimum(batch - first_row, height), panel)
                with k.when(step < 0):
                    _begin(columns)
                for place, run in enumerate(stages):
                    with k.when((step >= 0) & within.equals(place)):
                        run(columns)

    @contextmanager
    def _claim(self, k: KernelCode, turn: Value, tasks: Value, each_stage: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over up to `turn` tasks that nobody else has. It gives each one's stage and its number in that."""
        claimed, finished = (self.progress.at(k) + word for word in (_Count.CLAIMED, _Count.FINISHED))
        left = k.variable(turn)
        with k.loop_while(lambda: left > 0):
            task = claimed.atomic_load()
            with k.when(task >= tasks):
                k.give()
            with k.when(claimed.atomic_replace(task, task + 1)):
                stage, number = divmod(task, each_stage)
                wait_for(finished, stage * each_stage, now_and_then=k.checkpoint)
                yield stage, number
                finished.atomic_add(1)
                left += -1


@dataclass(frozen=True, eq=False)
class _Columns:
    """One panel of the states, for some rows of the batch at one step. Step -1 gives the initial states."""

    k: KernelCode
    layer: Recurrence
    step: Value
    first_row: Value
    rows: Value
    panel: Value

    def recall(self, gates: Sequence[int], state: Value | None = None) -> dict[int, Pointer]:
        """The products of the hidden state, or of another row of the states, with the weights of some gates."""
        k = self.k
        layer = self.layer
        width = k.target.panel_width
        size = k.size(layer.size)
        sums = {gate: k.scratch(FLOAT32, _BLOCK_ROWS * width) for gate in gates}
        start = layer.states.at(k, self.step & 1 if state is None else state, self.first_row)
        left = Rows(start, k.stride(layer.states.strides[1]))
        for gate, room in sums.items():
            multiply_panel(room, left, layer.weights.at(k, self.panel, gate), self.rows, size)
        return sums

    @contextmanager
    def each_row(self) -> Iterator[_Vector]:
        column = self.panel * self.k.target.panel_width
        count = minimum(self.k.size(self.layer.size) - column, self.k.target.panel_width) if self.layer.ragged else None
        with self.k.loop(0, self.rows) as row:
            yield _Vector(self.k, self.layer, self.step, row, self.first_row + row, column, count)


@dataclass(frozen=True, eq=False)
class _Vector:
    """One row of `_Columns`."""

    k: KernelCode
    layer: Recurrence
    step: Value
    row: Value
    batch_row: Value
    column: Value
    count: Value | None

    def read(self, view: View, *position: Value) -> Value:
        return (view.at(self.k, *position) + self.column).load(self.k.target.panel_width, count=self.count)

    def input(self, gate: int) -> Value:
        return self.read(self.layer.projected, self.step, self.batch_row, self.k.size(self.layer.size) * gate)

    def recalled(self, sums: Pointer) -> Value:
        return (sums + self.row * self.k.target.panel_width).load(self.k.target.panel_width)

    def gate(self, sums: dict[int, Pointer], gate: int) -> Value:
        return self.input(gate) + self.recalled(sums[gate])

    def with_bias(self, sums: Pointer) -> Value:
        assert self.layer.bias
        return self.recalled(sums) + self.read(self.layer.bias)

    def state(self, number: int) -> Value:
        return self._home(number, self.step).load(self.k.target.panel_width)

    def set_state(self, number: int, value: Value) -> None:
        self._home(number, self.step + 1).store(value)
        for history in self.layer.histories[:1] if number == _HIDDEN else self.layer.histories[1:]:
            history.at(self.k, self.step + 1, self.batch_row, self.column).store(value, count=self.count)

    def _home(self, number: int, step: Value) -> Pointer:
        return self.layer.states.at(self.k, step & 1 if number == _HIDDEN else number, self.batch_row, self.column)


def _begin(columns: _Columns) -> None:
    with columns.each_row() as it:
        for number, initial in zip((_HIDDEN, _SIDE), columns.layer.initial, strict=False):
            it.set_state(number, it.read(initial, it.batch_row))


def _lstm(columns: _Columns) -> None:
    sums = columns.recall(range(4))
    with columns.each_row() as it:
        entry, output, forget = (sigmoid(it.gate(sums, gate)) for gate in range(3))
        cell = multiply_add(forget, it.state(_SIDE), entry * tanh(it.gate(sums, 3)))
        it.set_state(_SIDE, cell)
        it.set_state(_HIDDEN, output * tanh(cell))


def _gru_reset(columns: _Columns) -> None:
    sums = columns.recall([1])
    with columns.each_row() as it:
        it.set_state(_SIDE, sigmoid(it.gate(sums, 1)) * it.state(_HIDDEN))


def _gru_update(columns: _Columns) -> None:
    sums = columns.recall([0]) | columns.recall([2], columns.k.index(_SIDE))
    with columns.each_row() as it:
        _update(it, sums, it.with_bias(sums[2]))


def _gru_reset_after(columns: _Columns) -> None:
    sums = columns.recall(range(3))
    with columns.each_row() as it:
        _update(it, sums, sigmoid(it.gate(sums, 1)) * it.with_bias(sums[2]))


def _update(it: _Vector, sums: dict[int, Pointer], recalled: Value) -> None:
    update = sigmoid(it.gate(sums, 0))
    it.set_state(_HIDDEN, multiply_add(update, it.state(_HIDDEN), (1 - update) * tanh(it.input(2) + recalled)))


def _plain(activation: Callable[[Value], Value]) -> Callable[[_Columns], None]:
    def stage(columns: _Columns) -> None:
        sums = columns.recall([0])
        with columns.each_row() as it:
            it.set_state(_HIDDEN, activation(it.gate(sums, 0)))

    return stage


_STAGES: dict[Cell, list[Callable[[_Columns], None]]] = {
    Cell.LSTM: [_lstm],
    Cell.GRU: [_gru_reset, _gru_update],
    Cell.GRU_RESET_AFTER: [_gru_reset_after],
    Cell.TANH: [_plain(tanh)],
    Cell.RELU: [_plain(lambda x: maximum(x, 0))],
}
"""Of one step. Each needs all the columns of the one before."""


def _cell(site: Site) -> Cell:
    if site.operator is op.gru:
        return Cell.GRU_RESET_AFTER if site.attributes["reset_after"] else Cell.GRU
    return Cell[str(site.attributes.get("activation", "lstm")).upper()]


def _packed_weights(site: Site) -> tuple[View, list[Description]]:
    """The panels of the recurrent weights, and the kernel that makes them, if they are not constant."""
    recurrence = site.operands[1]
    size = recurrence.shape[0]
    gates = _GATES[site.operator]
    width = site.target.panel_width
    if recurrence.is_constant and isinstance(size, int):
        by_gate = np.pad(recurrence.constant().reshape(size, gates, size), ((0, 0), (0, 0), (0, -size % width)))
        return site.packer.view(by_gate.reshape(size, gates, -1, width).transpose(2, 1, 0, 3)), []
    packed = site.workspace(FLOAT32, (dims.ceil_divide(size, width), gates, size, width))
    packing = _PackGates(Passed(size), gates, passed_view(recurrence.view), passed_view(packed))
    return replace(packed, strides=packed.strides[:2]), [packing]


def _describe(site: Site) -> list[Description]:
    projected, recurrence, *rest = site.operands
    states = 2 if site.operator is op.lstm else 1
    steps, batch, _ = projected.shape
    size = recurrence.shape[0]
    width = site.target.panel_width
    weights, packing = _packed_weights(site)
    layer = Recurrence(
        _cell(site),
        steps=Passed(steps),
        batch=Passed(batch),
        size=Passed(size),
        ragged=size % width != 0,
        projected=projected.view,
        weights=passed_view(weights),
        initial=tuple(it.view for it in rest[:states]),
        histories=tuple(map(site.output, range(states))),
        bias=rest[1].view if site.operator is op.gru else None,
        # An odd number of panels in a row spreads the rows over the cache's sets.
        states=site.workspace(FLOAT32, (3, batch, (dims.ceil_divide(size, width) // 2 * 2 + 1) * width)),
        progress=site.workspace(INT64, (int(_Count.WORDS),)),
    )
    return [*packing, _Reset(layer.progress), layer]


def _objection(site: Site) -> str | None:
    recurrence = site.operands[1]
    if recurrence.dtype not in SUMMED_IN_FLOAT32:
        return "native recurrent layers work in float32"
    return "the state is empty" if recurrence.shape[0] == 0 else None


RECIPE = Recipe(_describe, _objection)
