"""Generated programs agree with NumPy in eager mode, under both strategies, and with fusion on and off."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrt
from mindrt import ops


def branch(xp, a, b):
    choose = ops.cond if xp is ops else lambda flag, yes, no: yes() if flag else no()
    return choose(xp.sum(xp.astype(a > 0.123, xp.int32)) % 2 == 0, lambda: a * b, lambda: xp.tanh(b) - a)


# Every value has three axes, each of its symbolic size or of 1, so that any two broadcast.
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a * b,
    lambda xp, a, b: xp.maximum(a, b) - 0.5,
    lambda xp, a, b: a / (xp.abs(b) + 1),
    lambda xp, a, b: xp.where(xp.isnan(a), a, xp.tanh(b)),
    lambda xp, a, b: xp.exp(-xp.abs(a)),
    lambda xp, a, b: xp.flip(a, axis=1) + b,
    lambda xp, a, b: xp.sum(a, axis=2, keepdims=True),
    lambda xp, a, b: xp.sum(a * b, axis=(0, 1), keepdims=True),
    lambda xp, a, b: a - xp.sum(a, axis=1, keepdims=True) / (a.shape[1] + 1),
    lambda xp, a, b: xp.tanh((a + b) @ (a + b).mT) @ (a + b),
    lambda xp, a, b: xp.reshape(xp.reshape(a, (a.size,)) * 2, a.shape),
    lambda xp, a, b: xp.concat([a[:, 1:], a[:, :1]], axis=1),
    branch,
]
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3), st.integers(0, 9)), min_size=2, max_size=7)
SHAPES = st.lists(st.tuples(*[st.sampled_from([2, 3, 17, 1, 0])] * 3), min_size=2, max_size=2)
MASKS = st.tuples(*[st.booleans()] * 3)


def run(program, xp, *values):
    values = list(values)
    for step, first, second in program:
        values.append(step(xp, values[-1 - first % len(values)], values[second % len(values)]))
    return values[-1], values[len(values) // 2]


@settings(max_examples=25)
@given(PROGRAMS, SHAPES, MASKS)
def test_every_way_of_running_agrees_with_numpy(program, shapes, mask):
    def function(x, y):
        return run(program, ops, x, y)

    compiled = [
        mindrt.jit(function, strategy=name, fuse=on) for name in ("merged", "per-kernel") for on in (True, False)
    ]
    generator = np.random.default_rng(0)
    for shape in shapes:
        narrow = [1 if ones else size for size, ones in zip(shape, mask, strict=True)]
        x, y = (generator.uniform(-1, 1, each).astype(np.float32) for each in (shape, narrow))
        expected = run(program, np, x.astype(np.float64), y.astype(np.float64))
        for way in (function, *compiled):
            for result, right in zip(way(mindrt.tensor(x), mindrt.tensor(y)), expected, strict=True):
                assert (result.dtype, result.shape) == (np.float32, right.shape)
                np.testing.assert_allclose(result, right, atol=1e-4 * np.abs(right).max(initial=1))
