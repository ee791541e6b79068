"""Recurrent layers. These have decompositions, but a Python loop over the steps costs less than a graph's loop."""

import numpy as np

from mindrt.backend import Array
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


def _history(projected: Array, initial: Array) -> Array:
    return np.repeat(initial[None], len(projected) + 1, axis=0)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@kernel(op.lstm, widen=True)
def lstm(projected: Array, recurrence: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
    hiddens, cells, size = _history(projected, hidden), _history(projected, cell), len(recurrence)
    for step, x in enumerate(projected):
        gates = x + hiddens[step] @ recurrence
        entry, output, forget = _sigmoid(gates[:, : 3 * size]).reshape(len(x), 3, size).swapaxes(0, 1)
        cells[step + 1] = forget * cells[step] + entry * np.tanh(gates[:, 3 * size :])
        hiddens[step + 1] = output * np.tanh(cells[step + 1])
    return hiddens, cells


@kernel(op.gru, widen=True)
def gru(projected: Array, recurrence: Array, hidden: Array, bias: Array, *, reset_after: bool) -> Array:
    hiddens, size = _history(projected, hidden), len(recurrence)
    for_gates, for_candidate = recurrence[:, : 2 * size], recurrence[:, 2 * size :]
    for step, x in enumerate(projected):
        hidden = hiddens[step]
        update, reset = _sigmoid(x[:, : 2 * size] + hidden @ for_gates).reshape(len(x), 2, size).swapaxes(0, 1)
        recalled = reset * (hidden @ for_candidate + bias) if reset_after else (reset * hidden) @ for_candidate + bias
        hiddens[step + 1] = (1 - update) * np.tanh(x[:, 2 * size :] + recalled) + update * hidden
    return hiddens


@kernel(op.rnn, widen=True)
def rnn(projected: Array, recurrence: Array, hidden: Array, *, activation: str) -> Array:
    hiddens = _history(projected, hidden)
    for step, x in enumerate(projected):
        total = x + hiddens[step] @ recurrence
        hiddens[step + 1] = np.tanh(total) if activation == "tanh" else np.maximum(total, 0)
    return hiddens
