"""The steps of LSTM, GRU and plain recurrent layers. A chunk takes a few rows of the batch through all the steps."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mindrt.backend import Dim, dims
from mindrt.backend import operators as op
from mindrt_cpu.native.codegen import (
    FLOAT32,
    Code,
    Pointer,
    Type,
    Value,
    ceil_divide,
    maximum,
    minimum,
    multiply_add,
    select,
)
from mindrt_cpu.native.codegen.elementary import sigmoid, tanh
from mindrt_cpu.native.products.product import SUMMED_IN_FLOAT32
from mindrt_cpu.native.products.tile import Rows, Tile, multiply_panel
from mindrt_cpu.native.program import Held, KernelCode, Passed, View
from mindrt_cpu.native.site import Recipe, Site

_LARGEST_STATE = 2048
_BLOCK_ROWS = 36
_PANELS_AT_ONCE = 4


class Cell(enum.Enum):
    LSTM = enum.auto()
    GRU = enum.auto()
    GRU_RESET_AFTER = enum.auto()
    TANH = enum.auto()
    RELU = enum.auto()


@dataclass(frozen=True)
class Recurrence:
    cell: Cell
    steps: Dim
    batch: Dim
    size: Dim
    ragged: bool
    """Whether a state ends within a vector."""
    projected: View
    weights: Held
    """One packed matrix for each gate."""
    initial: tuple[View, ...]
    histories: tuple[View, ...]
    bias: View | None

    def emit(self, k: KernelCode) -> None:
        batch = k.size(self.batch)
        height = maximum(ceil_divide(batch, ceil_divide(batch, _BLOCK_ROWS * k.threads) * k.threads), 1)
        (block,) = k.split(ceil_divide(batch, height))
        layer = _Layer(k, self, block * height, minimum(batch - block * height, height))
        with layer.elements() as place:
            for number, initial in enumerate(self.initial):
                place.set_state(number, place.read(initial.at(k, place.batch_row)))
        with k.loop(0, k.size(self.steps)):
            layer.step += 1
            _CELLS[self.cell](layer)


class _Layer:
    """A chunk's states and sums. They are float32, whatever the tensors hold."""

    def __init__(self, k: KernelCode, description: Recurrence, first_row: Value, rows: Value) -> None:
        self.k, self.description, self.first_row, self.rows = k, description, first_row, rows
        self.size, width = k.size(description.size), k.target.panel_width
        self.panels = ceil_divide(self.size, width)
        self.pitch = (self.panels | 1) * width
        self.states = [k.scratch(FLOAT32, _BLOCK_ROWS * (_LARGEST_STATE + width)) for _ in range(2)]
        self.sums = k.scratch(FLOAT32, 4 * _BLOCK_ROWS * _LARGEST_STATE)
        self.step = k.variable(0)
        """The row of the histories that is being written."""

    def recall(self, state: int, gates: range) -> None:
        """Multiply a state by the recurrent weights of some gates."""
        k, width, weights = self.k, self.k.target.panel_width, self.k.memory(self.description.weights)
        first, count = self.panels * gates.start, self.panels * len(gates)
        # One row alone would wait on its own sums, so it takes several panels at once.
        together = select(self.rows.equals(1) & (count >= _PANELS_AT_ONCE), _PANELS_AT_ONCE, 1)
        with k.loop(0, count, together) as turn:
            # Every other step goes backwards, and so starts on the weights that are still in the cache.
            offset = minimum(turn, count - together)
            panel = first + select((self.step & 1).equals(0), offset, count - together - offset)
            sums, matrix = self.sums + panel * self.rows * width, weights + panel * self.size * width
            with k.when(together > 1):
                k.call(_MultiplyRow(weights.element), sums, self.states[state], matrix, self.size)
            with k.otherwise():
                multiply_panel(sums, Rows(self.states[state], self.pitch), matrix, self.rows, self.size)

    @contextmanager
    def elements(self) -> Iterator[_Place]:
        with self.k.loop(0, self.rows) as row, self.k.blocks(0, self.size, self.k.target.lanes) as (column, count):
            yield _Place(self, row, column, count if self.description.ragged else None)


@dataclass(frozen=True, eq=False)
class _Place:
    """A vector of neighbouring elements in one row of the states."""

    layer: _Layer
    row: Value
    column: Value
    count: Value | None

    @property
    def batch_row(self) -> Value:
        return self.layer.first_row + self.row

    def read(self, row: Pointer) -> Value:
        return (row + self.column).load(self.layer.k.target.lanes, count=self.count)

    def input(self, gate: int) -> Value:
        layer = self.layer
        return self.read(layer.description.projected.at(layer.k, layer.step - 1, self.batch_row, layer.size * gate))

    def recalled(self, gate: int) -> Value:
        layer, target = self.layer, self.layer.k.target
        panel, within = divmod(self.column, target.panel_width)
        place = ((layer.panels * gate + panel) * layer.rows + self.row) * target.panel_width + within
        return (layer.sums + place).load(target.lanes)

    def gate(self, gate: int) -> Value:
        return self.input(gate) + self.recalled(gate)

    def bias(self) -> Value:
        assert self.layer.description.bias
        return self.read(self.layer.description.bias.at(self.layer.k))

    def state(self, number: int) -> Value:
        return self._home(number).load(self.layer.k.target.lanes)

    def set_state(self, number: int, value: Value) -> None:
        layer = self.layer
        self._home(number).store(value)
        for history in layer.description.histories[number : number + 1]:
            history.at(layer.k, layer.step, self.batch_row, self.column).store(value, count=self.count)

    def _home(self, number: int) -> Pointer:
        return self.layer.states[number] + self.row * self.layer.pitch + self.column


def _lstm(layer: _Layer) -> None:
    layer.recall(0, range(4))
    with layer.elements() as it:
        entry, output, forget = (sigmoid(it.gate(gate)) for gate in range(3))
        cell = multiply_add(forget, it.state(1), entry * tanh(it.gate(3)))
        it.set_state(1, cell)
        it.set_state(0, output * tanh(cell))


def _gru(layer: _Layer) -> None:
    layer.recall(0, range(2))
    with layer.elements() as it:
        it.set_state(1, sigmoid(it.gate(1)) * it.state(0))
    layer.recall(1, range(2, 3))
    with layer.elements() as it:
        _update(it, it.recalled(2) + it.bias())


def _gru_reset_after(layer: _Layer) -> None:
    layer.recall(0, range(3))
    with layer.elements() as it:
        _update(it, sigmoid(it.gate(1)) * (it.recalled(2) + it.bias()))


def _update(it: _Place, recalled: Value) -> None:
    update = sigmoid(it.gate(0))
    it.set_state(0, multiply_add(update, it.state(0), (1 - update) * tanh(it.input(2) + recalled)))


def _plain(activation: Callable[[Value], Value]) -> Callable[[_Layer], None]:
    def step(layer: _Layer) -> None:
        layer.recall(0, range(1))
        with layer.elements() as it:
            it.set_state(0, activation(it.gate(0)))

    return step


_CELLS = {
    Cell.LSTM: _lstm,
    Cell.GRU: _gru,
    Cell.GRU_RESET_AFTER: _gru_reset_after,
    Cell.TANH: _plain(tanh),
    Cell.RELU: _plain(lambda x: maximum(x, 0)),
}


@dataclass(frozen=True)
class _MultiplyRow:
    """`(sums, row, panels, depth)`: one row times `_PANELS_AT_ONCE` panels that follow each other."""

    element: Type

    def emit(self, k: Code) -> None:
        sums, row, panels, depth = k.parameters(4)
        tiles, width = [Tile(k, 1) for _ in range(_PANELS_AT_ONCE)], k.target.panel_width
        with k.loop(0, depth) as i:
            for number, tile in enumerate(tiles):
                tile.step([k.pointer(row, FLOAT32) + i], k.pointer(panels, self.element) + (depth * number + i) * width)
        for number, tile in enumerate(tiles):
            tile.store(k.pointer(sums, FLOAT32) + number * width)


def _cell(site: Site) -> Cell:
    if site.operator is op.gru:
        return Cell.GRU_RESET_AFTER if site.attributes["reset_after"] else Cell.GRU
    return Cell[str(site.attributes.get("activation", "lstm")).upper()]


def _describe(site: Site) -> list[Recurrence]:
    projected, recurrence, *rest = site.operands
    matrix, states = recurrence.constant(), 2 if site.operator is op.lstm else 1
    size = len(matrix)
    return [
        Recurrence(
            _cell(site),
            steps=Passed(projected.shape[0]),
            batch=Passed(projected.shape[1]),
            size=Passed(size),
            ragged=size % site.target.lanes != 0,
            projected=projected.view,
            weights=site.packer.pack(matrix.reshape(size, -1, size).swapaxes(0, 1)),
            initial=tuple(it.view for it in rest[:states]),
            histories=tuple(map(site.output, range(states))),
            bias=rest[1].view if site.operator is op.gru else None,
        )
    ]


def _objection(site: Site) -> str | None:
    recurrence = site.operands[1]
    if recurrence.dtype not in SUMMED_IN_FLOAT32:
        return "native recurrent layers work in float32"
    if not recurrence.is_constant:
        return "the recurrent weights are not constant"
    fits = dims.at_most(1, recurrence.shape[0]) and dims.at_most(recurrence.shape[0], _LARGEST_STATE)
    return None if fits else f"a native recurrent state has from 1 to {_LARGEST_STATE} elements"


RECIPE = Recipe(_describe, _objection, is_anchor=False)
