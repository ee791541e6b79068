"""Native recurrent layers against NumPy's, on guarded buffers and with every target's tile."""

from functools import partial

import numpy as np
import pytest

from mindrt import operators as op
from tests.cpu.guarded import check, compare, load_both
from tests.cpu.test_windows import TILES, weights

CELLS = {
    "lstm": (4, lambda x, matrix, state: op.lstm.many(x, matrix, state, op.negative(state))),
    "gru": (3, lambda x, matrix, state: op.gru(x, matrix, state, matrix[0, : len(matrix)], reset_after=False)),
    "gru, reset after": (3, lambda x, matrix, state: op.gru(x, matrix, state, matrix[:, 0], reset_after=True)),
    "tanh": (1, partial(op.rnn, activation="tanh")),
    "relu": (1, partial(op.rnn, activation="relu")),
}
SIZES = {"steps": (0, 1, 2, 9), "batch": (0, 1, 2, 5, 77)}


def check_cell(name, size, dtype="float32", **options):
    gates, cell = CELLS[name]
    matrix = (weights(size, gates * size) / np.sqrt(size)).astype(dtype)
    types = f"{dtype}[steps, batch, {gates * size}]", f"{dtype}[batch, {size}]"
    check(lambda x, state: cell(x, matrix, state), *types, sizes=SIZES, examples=12, **options)


@pytest.mark.parametrize("tiles", TILES)
@pytest.mark.parametrize("name", CELLS)
def test_cells(name, tiles):
    check_cell(name, 83, tiles=tiles)


@pytest.mark.parametrize("size", [1, 32])
def test_states_of_one_element_and_of_whole_vectors(size):
    check_cell("lstm", size)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_threads_share_the_steps_of_one_long_sequence(name):
    gates, cell = CELLS[name]
    matrix = weights(250, gates * 250) / 16
    _, native, plain = load_both(
        lambda x, state: cell(x, matrix, state), f"float32[steps, 1, {gates * 250}]", "float32[1, 250]"
    )
    compare(native, plain, [weights(300, 1, gates * 250), weights(1, 250)])


def test_16_bit_tensors():
    check_cell("gru, reset after", 20, "float16")


@pytest.mark.parametrize(("name", "size"), [("lstm", 83), ("gru, reset after", 32), ("tanh", "size")])
def test_weights_that_come_at_run_time(name, size):
    gates, _ = CELLS[name]
    cells = {**CELLS, "gru, reset after": (3, lambda x, w, h: op.gru(x, w, h, op.pick(h, 0, 0), reset_after=True))}
    wide = size if gates == 1 else gates * size
    types = f"float32[steps, batch, {wide}]", f"float32[{size}, {wide}]", f"float32[batch, {size}]"
    sizes = {**SIZES, "batch": (1, 5, 77), "size": (0, 1, 31, 70)}
    check(cells[name][1], *types, sizes=sizes, adjust=lambda x, matrix, state: (x, matrix / 9, state), examples=12)
