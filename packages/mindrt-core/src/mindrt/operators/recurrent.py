"""Recurrent layers: the part of one that must run step by step.

`projected` is [steps, batch, gates * size]: each step's input times its weights, plus the bias. That is an ordinary
product, for all steps at once. `recurrence` is [size, gates * size], and each state is [batch, size].

Each result is the history of one state, [steps + 1, batch, size], and starts with the initial state. So front ends
express a layer's outputs, last states, directions and sequence lengths with slices and gathers.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from mindrt.ir import Value, ValueType, constant, dtypes, operator, require
from mindrt.operators.control import loop
from mindrt.operators.elementwise import add, cast, less, multiply, relu, sigmoid, subtract, tanh, where, widened
from mindrt.operators.indexing import pick, take, take_along_axis
from mindrt.operators.linear import matmul
from mindrt.operators.movement import (
    broadcast_to,
    concat,
    expand_dims,
    flip,
    iota,
    narrow,
    reshape,
    scalar_of,
    split,
    squeeze,
)
from mindrt.operators.rules import common_dtype, require_exact_shape

Activation: TypeAlias = Callable[[Value], Value]


def _history(gates: int, projected: Value, recurrence: Value, *states: Value) -> list[ValueType]:
    require(projected.rank == 3, "expected [steps, batch, features], not {}", projected.type)
    require(recurrence.rank == 2, "the recurrent weights must be a matrix, not {}", recurrence.type)
    (steps, batch, _), size = projected.shape, recurrence.shape[0]
    require_exact_shape(recurrence, (size, gates * size), "the recurrent weights")
    require_exact_shape(projected, (steps, batch, gates * size), "the weighted input")
    for state in states:
        require_exact_shape(state, (batch, size), "the initial state")
    dtype = common_dtype(projected, recurrence, *states, among=dtypes.FLOATS)
    return [ValueType(dtype, (steps + 1, batch, size))] * len(states)


def recur(step: Callable[..., Sequence[Value]], projected: Value, *initial: Value) -> list[Value]:
    """The histories of states that `step(input, *states)` advances. It works in float32 for 16-bit floats."""
    steps, inputs, starts = projected.shape[0], widened(projected), [widened(state) for state in initial]

    def trip(index: Value, going: Value, *states: Value) -> Sequence[Value]:
        advanced = step(take(inputs, index, axis=0), *states)
        shaped = [reshape(state, shape=start.shape) for state, start in zip(advanced, starts, strict=True)]
        return going, *shaped, *shaped

    if steps == 1:
        later = step(squeeze(inputs, 0), *starts)
    else:
        later = loop(scalar_of(steps), constant(True), starts, trip)[len(starts) :]
    return [
        cast(concat(expand_dims(start, 0), reshape(rest, shape=(steps, *start.shape)), axis=0), projected.dtype)
        for start, rest in zip(starts, later, strict=True)
    ]


@operator()
def lstm(projected: Value, recurrence: Value, hidden: Value, cell: Value) -> Sequence[ValueType]:
    """The histories of the hidden and cell states. The gates are in the order input, output, forget, candidate.

    A step splits `projected[step] + hidden @ recurrence` into the four. Then `cell = sigmoid(forget) * cell +
    sigmoid(input) * tanh(candidate)`, and `hidden = sigmoid(output) * tanh(cell)`.

    `projected` is [steps, batch, 4 * size]: each step's input times its weights, plus the bias. `recurrence` is [size,
    4 * size], and a state is [batch, size]. A history is [steps + 1, batch, size], and starts with the initial state.
    All have one float dtype, and 16 bits are computed in float32.
    """
    return _history(4, projected, recurrence, hidden, cell)


@lstm.decomposes
def lstm_by_steps(
    projected: Value,
    recurrence: Value,
    hidden: Value,
    cell: Value,
    *,
    gate: Activation = sigmoid,
    activation: Activation = tanh,
    squash: Activation = tanh,
    peepholes: Value | None = None,
    coupled: bool = False,
) -> Sequence[Value]:
    """Through `peepholes` the three gates also see the cell. If `coupled`, the cell forgets as much as it takes in."""
    weights, size = widened(recurrence), recurrence.shape[0]
    views = split(widened(peepholes), 0, (size,) * 3) if peepholes else []

    def step(x: Value, hidden: Value, cell: Value) -> Sequence[Value]:
        totals = split(add(x, matmul(hidden, weights)), 1, (size,) * 4)

        def opening(index: int, cell: Value) -> Value:
            return gate(add(totals[index], multiply(views[index], cell)) if views else totals[index])

        entry = opening(0, cell)
        kept = subtract(1, entry) if coupled else opening(2, cell)
        cell = add(multiply(kept, cell), multiply(entry, activation(totals[3])))
        return multiply(opening(1, cell), squash(cell)), cell

    return recur(step, projected, hidden, cell)


@operator()
def gru(projected: Value, recurrence: Value, hidden: Value, bias: Value, *, reset_after: bool) -> ValueType:
    """The history of the hidden state. The gates are in the order update, reset, candidate.

    With `R` the candidate's part of `recurrence`, the candidate's recurrent term is `reset * (hidden @ R + bias)` under
    `reset_after`, and otherwise `(reset * hidden) @ R + bias`.

    The other two gates are sigmoids of their parts of `projected[step] + hidden @ recurrence`. The candidate is the
    tanh of its part of `projected[step]` plus that term, and `hidden = update * hidden + (1 - update) * candidate`.
    `bias` is [size].

    `projected` is [steps, batch, 3 * size]: each step's input times its weights, plus the bias. `recurrence` is [size,
    3 * size], and a state is [batch, size]. A history is [steps + 1, batch, size], and starts with the initial state.
    All have one float dtype, and 16 bits are computed in float32.
    """
    (history,) = _history(3, projected, recurrence, hidden)
    common_dtype(projected, bias)
    require_exact_shape(bias, history.shape[2:], "the candidate's bias")
    return history


@gru.decomposes
def gru_by_steps(
    projected: Value,
    recurrence: Value,
    hidden: Value,
    bias: Value,
    *,
    reset_after: bool,
    gate: Activation = sigmoid,
    activation: Activation = tanh,
) -> Value:
    size, bias = recurrence.shape[0], widened(bias)
    for_gates, for_candidate = split(widened(recurrence), 1, (2 * size, size))

    def step(x: Value, hidden: Value) -> Sequence[Value]:
        update, reset = split(gate(add(narrow(x, 1, 0, 2 * size), matmul(hidden, for_gates))), 1, (size, size))
        if reset_after:
            recalled = multiply(reset, add(matmul(hidden, for_candidate), bias))
        else:
            recalled = add(matmul(multiply(reset, hidden), for_candidate), bias)
        candidate = activation(add(narrow(x, 1, 2 * size, size), recalled))
        return [add(multiply(subtract(1, update), candidate), multiply(update, hidden))]

    return recur(step, projected, hidden)[0]


@operator()
def rnn(projected: Value, recurrence: Value, hidden: Value, *, activation: Literal["tanh", "relu"]) -> ValueType:
    """The history of `hidden = activation(projected[step] + hidden @ recurrence)`.

    `activation` is "tanh" or "relu". `projected` is [steps, batch, size]: each step's input times its weights, plus the
    bias. `recurrence` is [size, size], and a state is [batch, size]. A history is [steps + 1, batch, size], and starts
    with the initial state. All have one float dtype, and 16 bits are computed in float32.
    """
    return _history(1, projected, recurrence, hidden)[0]


@rnn.decomposes
def _(projected: Value, recurrence: Value, hidden: Value, *, activation: str) -> Value:
    return rnn_by_steps(projected, recurrence, hidden, tanh if activation == "tanh" else relu)


def rnn_by_steps(projected: Value, recurrence: Value, hidden: Value, activation: Activation) -> Value:
    weights = widened(recurrence)
    return recur(lambda x, hidden: [activation(add(x, matmul(hidden, weights)))], projected, hidden)[0]


def run_recurrent(
    layer: Callable[[Value], Sequence[Value]], projected: Value, *, reverse: bool = False, lengths: Value | None = None
) -> list[Value]:
    """The output at each step, then each last state, of a `layer` that maps `projected` to its histories.

    With int64 `lengths`, one for each sequence of the batch, the outputs past a sequence's end are zero.
    """
    steps, batch = projected.shape[:2]
    if lengths is None:
        histories = layer(flip(projected, 0) if reverse else projected)
        outputs = narrow(histories[0], 0, 1, steps)
        return [flip(outputs, 0) if reverse else outputs, *(pick(history, 0, -1) for history in histories)]

    def at_steps(x: Value, chosen: Value) -> Value:
        return take_along_axis(x, broadcast_to(chosen, shape=(chosen.shape[0], batch, x.shape[2])), axis=0)

    require_exact_shape(lengths, (batch,), "the sequence lengths")
    ends, step = reshape(lengths, shape=(1, batch, 1)), reshape(iota(size=steps), shape=(steps, 1, 1))
    within = less(step, ends)
    mirrored = where(within, subtract(subtract(ends, 1), step), step)
    histories = layer(at_steps(projected, mirrored) if reverse else projected)
    outputs = where(within, narrow(histories[0], 0, 1, steps), 0)
    lasts = (squeeze(at_steps(history, ends), 0) for history in histories)
    return [at_steps(outputs, mirrored) if reverse else outputs, *lasts]
