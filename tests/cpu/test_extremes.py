"""Random graphs of every dtype, on the values at its edges, against NumPy.

Their operators are all exact, so the results must be equal whatever was fused.
"""

from contextlib import suppress

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Builder, Sizes, ValueType, constant, dims, dtypes, prune
from mindrt_cpu.runtime import tape
from tests.cpu.guarded import WIDTHS, load_guarded
from tests.cpu.test_generated import LARGE, SEVEN_THREADS
from tests.graphkernel.random_graphs import BINDINGS, LENGTH, MAYBE, ROWS, _Maker

DTYPES = sorted(dtypes.ALL, key=str)
BINARY = {
    **dict.fromkeys((op.maximum, op.minimum, op.equal, op.less, op.less_equal), dtypes.ALL),
    **dict.fromkeys((op.add, op.subtract, op.multiply, op.divide), dtypes.NUMBERS - dtypes.HALVES),
    **dict.fromkeys((op.remainder, op.fmod), dtypes.NUMBERS - dtypes.HALVES),
    **dict.fromkeys((op.power, op.shift_left, op.shift_right, op.bitwise_xor, op.bitwise_and), dtypes.INTEGERS),
    **dict.fromkeys((op.logical_and, op.logical_or), (dtypes.BOOL,)),
}
UNARY = {
    **dict.fromkeys((op.negative, op.absolute, op.sign), dtypes.NUMBERS),
    **dict.fromkeys((op.floor, op.ceil, op.rint), dtypes.FLOATS),
    op.logical_not: {dtypes.BOOL},
}


def edges(random, dtype, shape):
    """Mostly small numbers. There is no -0.0, since a maximum may give either zero."""
    if dtype == dtypes.BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if dtype in dtypes.FLOATS:
        rare = np.array([np.nan, np.inf, -np.inf, 0, 0.5, -2.5, 1e-7, 6e4, -6e4]).astype(dtype)
    else:
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        rare = np.array([least, least + 1, greatest, greatest - 1, greatest // 2 + 1, 8 * dtype.itemsize], dtype)
    small = np.asarray(random.integers(-9, 10, shape)).astype(dtype)
    return np.where(random.random(shape) < 0.1, random.choice(rare, shape), small).astype(dtype)


class Maker(_Maker):
    def fitting(self, table, x):
        return self.pick([operator for operator, among in table.items() if x.dtype in among])

    def unary(self, x, values):
        return self.fitting(UNARY, x)(x)

    def binary(self, x, values):
        narrower = [self.pick([size, size, 1, MAYBE if size == LENGTH else 1]) for size in x.shape]
        alike = self.pick([y for y in values if y.type == x.type])
        other = self.pick([alike, self.fresh(narrower, x.dtype), constant(edges(self.random, x.dtype, ()))])
        operator = self.fitting(BINARY, x)
        if operator is op.divide and x.dtype in dtypes.FLOATS:
            other = self.fresh(narrower, x.dtype)
        return operator(x, other)

    def convert(self, x, values):
        dtype = self.pick(DTYPES)
        if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
            x = op.where(op.less(op.absolute(x), 100), op.absolute(x), 3)
        return op.cast(x, dtype)

    def choose(self, x, values):
        return op.where(self.fresh(x.shape[1:], dtypes.BOOL), x, self.fresh(x.shape[-1:], x.dtype))

    def reduce(self, x, values):
        axes = tuple(axis for axis in range(x.rank) if self.random.random() < 0.4)
        wrapping = [op.reduce_sum, op.reduce_product] * (x.dtype in dtypes.INTEGERS)
        return self.pick([op.reduce_max, op.reduce_min, *wrapping])(x, axes=axes)

    def concat(self, x, values):
        return super().concat(x, [y for y in values if y.dtype == x.dtype])

    def pad(self, x, values):
        before, after = (tuple(self.pick([0, 0, 1, ROWS]) for _ in x.shape) for _ in range(2))
        return op.pad(x, constant(edges(self.random, x.dtype, ())), before=before, after=after)

    def take(self, x, values):
        if not x.rank:
            return None
        axis, dtype = self.axis(x), self.pick([dtypes.INT32, dtypes.INT64])
        shape = op.with_size(x.shape, axis, self.pick([3, LENGTH]))
        indices = self.fresh(self.pick([shape, shape, (), (ROWS, 2)]), dtype)
        self.limits[indices] = x.shape[axis]
        if indices.shape != shape:
            return op.take(x, indices, axis=axis)
        if self.random.random() < 0.5 or x.dtype in dtypes.HALVES:
            return op.take_along_axis(x, indices, axis=axis)
        combine = self.pick(["replace", "maximum"])
        return op.scatter_along_axis(x, indices, self.fresh(shape, x.dtype), axis=axis, combine=combine)

    def walk(self, x, values):
        if not x.rank or not dims.at_most(1, x.shape[axis := self.axis(x)]):
            return None
        if x.dtype in dtypes.INTEGERS and self.random.random() < 0.5:
            return op.cumulative_sum(x, axis=axis)
        return self.pick([op.argmax, op.argmin])(x, axis=axis)


MOVES = [
    *[Maker.binary, Maker.binary, Maker.convert, Maker.transpose, Maker.slice, Maker.reshape] * 2,
    *[Maker.unary, Maker.choose, Maker.reduce, Maker.reduce, Maker.repeat, Maker.concat, Maker.pad, Maker.take],
    Maker.walk,
]


def random_graph(random):
    """A graph, and the size of the axis that each input of indices points into."""
    with Builder() as builder:
        maker = Maker(builder, random)
        maker.limits = {}
        values = [builder.input(ValueType(maker.pick(DTYPES), (ROWS, LENGTH, maker.pick([1, 4, 9, 32]))))]
        builder.input(ValueType(dtypes.FLOAT32, (MAYBE,)))
        for _ in range(12):
            result = maker.pick(MOVES)(maker, maker.pick(values[-2:]), values)
            if result is not None and result.rank <= 5 and Sizes(BINDINGS[0])[result.type.size] < 2000:
                values.append(result)
    outputs = [values[-1], *(value for value in values[1:-1] if random.random() < 0.3)]
    return prune(builder.finish(outputs)), maker.limits


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(it, marks=pytest.mark.slow) for it in range(6, 50))])
def test_exact_operators_agree_with_numpy(seed, monkeypatch):
    random = np.random.default_rng(seed)
    graph, limits = random_graph(random)
    monkeypatch.setattr(tape, "process_pool", lambda: SEVEN_THREADS)
    options = {
        "fuse": seed % 4 != 0,
        "threads": (1, 2, 5)[seed % 3],
        "strategy": "merged" if seed % 7 else "per-kernel",
    }
    native = load_guarded(graph, tiles=WIDTHS[seed % 5 % len(WIDTHS)], **options)
    plain = mindrt.load(graph, fuse=False, device_options={"native": False})
    assert "native" in native.explain() and "failed" not in native.explain()
    for sizes in map(Sizes, (*BINDINGS, *LARGE)):
        if any(sizes[it.type.size] > 1e6 for node in graph.nodes for it in node.outputs):
            continue
        feeds = {
            name: edges(random, it.dtype, sizes.of(it.shape))
            for name, it in zip(native.inputs, graph.inputs, strict=True)
        }
        for name, value in zip(native.inputs, graph.inputs, strict=True):
            if value in limits and (size := sizes[limits[value]]) and random.random() < 0.9:
                feeds[name] = np.asarray(feeds[name] % (2 * size) - size)
        try:
            expected = plain.run(feeds)
        except mindrt.InputError:
            # A fused gather need not check an index whose element nothing uses. It must only not read through it.
            with suppress(mindrt.InputError):
                native.run(feeds)
            continue
        for actual, wanted in zip(native.run(feeds).values(), expected.values(), strict=True):
            assert actual.dtype == wanted.dtype
            wide = np.float64 if actual.dtype in dtypes.FLOATS else actual.dtype
            np.testing.assert_array_equal(actual.astype(wide), wanted.astype(wide), strict=True)
