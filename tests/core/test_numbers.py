"""Python's numbers behave under `jit` as they do outside it."""

import numpy as np
import pytest

import mindrt
from mindrt import ops

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def traced(function):
    return mindrt.jit(function, device_options={"native": False})


def power_series(x, terms):
    return ops.while_loop(lambda state: state[0] < terms, lambda state: (state[0] + 1, state[1] + x * state[0]), (0, 0))


@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x, n: power_series(x, n)[1], 4),
        (lambda x, n: x * power_series(x, n)[0], 4),
        (lambda x, n: x * ops.while_loop(lambda left: left > 1, lambda left: left / 2, n), 5),
        (lambda x, n: x * ops.cond(x.sum() > n, lambda: 0.5, lambda: 2.0), 3),
        (lambda x, n: x * {1: 2, 3: 4}[n], 3),
        (lambda x, n: x * round(n), 2.6),
        (lambda x, n: x * np.exp(n), 0.0),
        (lambda x, n: x if n == "auto" else x * n, 2),
        (lambda x, n: x.reshape(n, 2), -1),
        (lambda x, n: x * float(ops.sqrt(4.0)) if x.shape == x.shape else n, 0),
    ],
)
def test_a_number_gives_what_it_gives_in_eager_mode(function, number):
    expected = function(mindrt.tensor(X), number)
    np.testing.assert_array_equal(traced(function)(X, number).numpy(), expected.numpy(), strict=True)


def test_a_number_must_fit_the_integers_that_it_meets():
    add, small = traced(lambda x, n: x + n), np.uint8([1])
    assert (add(small, 254).tolist(), add(small, 3).tolist(), add.stats().compiles) == ([255], [4], 1)
    for number in (256, -1):
        with pytest.raises(mindrt.InputError, match=f"{number} does not fit uint8"):
            add(small, number)


def test_a_number_that_python_needed_fixes_no_other():
    total = traced(lambda x, axis=None, scale=1.0: x.sum(axis) * scale)
    assert total(X, axis=0).tolist() == [3, 5, 7]
    assert [float(total(X, scale=scale)) for scale in (2.0, 3.0, 4.0)] == [30, 45, 60]
    assert total.stats().compiles == 2
