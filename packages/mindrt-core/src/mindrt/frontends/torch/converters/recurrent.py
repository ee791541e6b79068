"""Recurrent layers, which stay whole in an exported program."""

from collections.abc import Callable, Sequence
from functools import partial

from mindrt import operators as op
from mindrt.frontends.torch.converters.linear import linear
from mindrt.frontends.torch.converters.movement import swap_axes
from mindrt.frontends.torch.registry import Unconvertible, converter
from mindrt.ir import Value, ValueType

Cell = Callable[[Value, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Maps the inputs, one direction's weights and the initial states to the history of each state."""


def _regated(weights: Sequence[Value], order: Sequence[int]) -> list[Value]:
    """Both matrices and both biases, which are zeros where a layer has none, with their gates in the IR's order."""
    rows = weights[0].shape[0]
    complete = [*weights, *[op.full((rows,), 0, weights[0].dtype)] * (4 - len(weights))]
    gates = [op.split(weight, 0, (rows // len(order),) * len(order)) for weight in complete]
    return [op.concat(*(parts[gate] for gate in order), axis=0) for parts in gates]


def _lstm(x: Value, weights: Sequence[Value], states: Sequence[Value]) -> Sequence[Value]:
    if len(weights) % 2:
        return _projecting_lstm(x, weights, states)
    entry, recurrence, *biases = _regated(weights, (0, 3, 1, 2))
    return op.lstm.many(linear(x, entry, op.add(*biases)), op.matrix_transpose(recurrence), *states)


def _projecting_lstm(x: Value, weights: Sequence[Value], states: Sequence[Value]) -> Sequence[Value]:
    entry, recurrence, *biases = _regated(weights[:-1], (0, 1, 2, 3))

    def step(projected: Value, hidden: Value, cell: Value) -> Sequence[Value]:
        gates = op.add(projected, linear(hidden, op.widened(recurrence)))
        admit, forget, candidate, emit = op.split(gates, 1, (cell.shape[1],) * 4)
        cell = op.add(op.multiply(op.sigmoid(forget), cell), op.multiply(op.sigmoid(admit), op.tanh(candidate)))
        return linear(op.multiply(op.sigmoid(emit), op.tanh(cell)), op.widened(weights[-1])), cell

    return op.recur(step, linear(x, entry, op.add(*biases)), *states)


def _gru(x: Value, weights: Sequence[Value], states: Sequence[Value]) -> Sequence[Value]:
    entry, recurrence, entry_bias, recurrent_bias = _regated(weights, (1, 0, 2))
    size = recurrence.shape[1]
    of_gates, of_candidate = op.split(recurrent_bias, 0, (2 * size, size))
    projected = linear(x, entry, op.add(entry_bias, op.pad(of_gates, 0, before=(0,), after=(size,))))
    return [op.gru(projected, op.matrix_transpose(recurrence), *states, of_candidate, reset_after=True)]


def _rnn(x: Value, weights: Sequence[Value], states: Sequence[Value], activation: str) -> Sequence[Value]:
    entry, recurrence, *biases = _regated(weights, (0,))
    return [op.rnn(linear(x, entry, op.add(*biases)), op.matrix_transpose(recurrence), *states, activation=activation)]


def _one_direction(
    cell: Cell, x: Value, weights: Sequence[Value], states: Sequence[Value], backward: bool
) -> list[Value]:
    """The outputs of all steps, then each last state."""
    histories, steps = cell(op.flip(x, 0) if backward else x, weights, states), x.shape[0]
    outputs = op.narrow(histories[0], 0, steps, steps, -1) if backward else op.narrow(histories[0], 0, 1, steps)
    return [outputs, *(op.narrow(history, 0, steps, 1) for history in histories)]


def _layers(
    cell: Cell,
    out: ValueType,
    x: Value,
    initial: Value | Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if dropout and train and layers > 1:
        raise Unconvertible("it draws random numbers")
    directions, states = 1 + bidirectional, [initial] if isinstance(initial, Value) else initial
    each = len(weights) // (layers * directions)
    x, last = swap_axes(None, x, 0, 1) if batch_first else x, []
    for layer in range(layers):
        outputs: list[Value] = []
        for index in range(layer * directions, (layer + 1) * directions):
            own, starts = weights[index * each :][:each], [op.pick(state, 0, index) for state in states]
            output, *ends = _one_direction(cell, x, own, starts, backward=bool(outputs))
            outputs.append(output)
            last.append(ends)
        x = op.concat(*outputs, axis=2) if bidirectional else outputs[0]
    return [
        swap_axes(None, x, 0, 1) if batch_first else x,
        *(op.concat(*ends, axis=0) for ends in zip(*last, strict=True)),
    ]


converter("lstm.input")(partial(_layers, _lstm))
converter("gru.input")(partial(_layers, _gru))
converter("rnn_tanh.input")(partial(_layers, partial(_rnn, activation="tanh")))
converter("rnn_relu.input")(partial(_layers, partial(_rnn, activation="relu")))


@converter("mkldnn_rnn_layer")
def lstm_layer(
    out: ValueType,
    x: Value,
    entry: Value,
    recurrence: Value,
    entry_bias: Value,
    recurrent_bias: Value,
    hidden: Value,
    cell: Value,
    backward: bool,
    batch_sizes: object,
    mode: int,
    size: int,
    layers: int,
    has_biases: bool,
    *settings: bool,
) -> list[Value]:
    """One direction of one layer, as Torch traces an LSTM on the CPU when no gradient is needed."""
    weights = [entry, recurrence, entry_bias, recurrent_bias][: 4 if has_biases else 2]
    states = [op.reshape(state, shape=(x.shape[1], size)) for state in (hidden, cell)]
    return _one_direction(_lstm, x, weights, states, backward)
