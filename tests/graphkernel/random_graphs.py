"""Seeded graphs of every kind of node that can fuse, with symbolic, size-1 and broadcast axes."""

import numpy as np

from mindrt import operators as op
from mindrt.backend import Builder, Symbol, ValueType, constant, dims, dtypes, prune

ROWS, LENGTH, MAYBE = Symbol("rows"), Symbol("length"), Symbol("maybe")
"""`MAYBE` is 1 or `LENGTH`, so whether it broadcasts is known only at run time."""
BINDINGS = [
    {ROWS: 2, LENGTH: 3, MAYBE: 3},
    {ROWS: 3, LENGTH: 2, MAYBE: 1},
    {ROWS: 1, LENGTH: 1, MAYBE: 1},
    {ROWS: 0, LENGTH: 2, MAYBE: 2},
    {ROWS: 2, LENGTH: 0, MAYBE: 1},
]


def random_graph(seed, count=14):
    with Builder() as builder:
        maker = _Maker(builder, np.random.default_rng(seed))
        values = [builder.input(ValueType(dtypes.FLOAT32, (ROWS, LENGTH, 4)))]
        builder.input(ValueType(dtypes.FLOAT32, (MAYBE,)))
        for _ in range(count):
            x = maker.pick(values[-3:] if maker.random.random() < 0.8 else values)
            result = maker.pick(_MOVES)(maker, x, values)
            if result is not None and result.rank <= 5 and dims.Sizes(BINDINGS[0])[result.type.size] < 2000:
                values.append(result)
    return prune(builder.finish([values[-1], *(value for value in values[1:-1] if maker.random.random() < 0.15)]))


class _Maker:
    def __init__(self, builder, random):
        self.builder, self.random = builder, random

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def fresh(self, shape, dtype=dtypes.FLOAT32):
        return self.builder.input(ValueType(dtype, tuple(shape)), defines=())

    def axis(self, x):
        return int(self.random.integers(x.rank))

    def unary(self, x, values):
        return self.pick([op.negative, op.tanh, op.relu, op.sigmoid, op.gelu, op.absolute])(x)

    def binary(self, x, values):
        def fits(y):
            pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
            return all(a == b or 1 in (a, b) for a, b in pairs)

        narrower = [self.pick([size, size, 1, MAYBE if size == LENGTH else 1]) for size in x.shape]
        other = self.pick([self.pick([y for y in values if fits(y)])] * 3 + [self.fresh(narrower), 0.5])
        return self.pick([op.add, op.multiply, op.subtract, op.maximum])(x, other)

    def choose(self, x, values):
        return op.where(op.less(x, 0.1), x, op.cast(self.fresh(x.shape[1:], dtypes.INT8), x.dtype))

    def transpose(self, x, values):
        return op.transpose(x, permutation=tuple(self.random.permutation(x.rank).tolist()))

    def reshape(self, x, values):
        if x.rank == 0 or self.random.random() < 0.2:
            return op.expand_dims(x, int(self.random.integers(x.rank + 1)))
        axis, shape = self.axis(x), x.shape
        if shape[axis] // 2 * 2 == shape[axis] and self.random.random() < 0.6:
            halves = self.pick([(2, shape[axis] // 2), (shape[axis] // 2, 2)])
            return op.reshape(x, shape=(*shape[:axis], *halves, *shape[axis + 1 :]))
        return op.reshape(x, shape=(*shape[:axis], dims.product(shape[axis : axis + 2]), *shape[axis + 2 :]))

    def repeat(self, x, values):
        return op.broadcast_to(x, shape=tuple(self.pick([2, ROWS]) if size == 1 else size for size in x.shape))

    def slice(self, x, values):
        bounds = self.pick([(1, None, 1), (None, None, -1), (None, None, 2), (0, 2, 1), (0, 1, 1), (2, 4, 1)])
        return op.slice_axis(x, self.axis(x), *bounds) if x.rank else None

    def reduce(self, x, values):
        axes = tuple(axis for axis in range(x.rank) if self.random.random() < (0.7 if axis == x.rank - 1 else 0.2))
        return op.tanh(self.pick([op.reduce_sum, op.reduce_max, op.reduce_mean, op.softmax])(x, axes=axes))

    def twins(self, x, values):
        axes = (self.axis(x),) if x.rank else ()
        values.append(op.tanh(op.reduce_sum(x, axes=axes)))
        return op.tanh(op.reduce_min(x, axes=axes))

    def normalise(self, x, values):
        return op.layer_norm(x, self.fresh(x.shape[-1:]), 0.5, axes=(x.rank - 1,), epsilon=0.1) if x.rank else None

    def concat(self, x, values):
        others = [y for y in values if y.shape == x.shape]
        return op.concat(x, self.pick(others), axis=self.axis(x)) if x.rank else None

    def pad(self, x, values):
        before, after = (tuple(self.pick([0, 0, 1, ROWS]) for _ in x.shape) for _ in range(2))
        return op.pad(x, 2.0, before=before, after=after)

    def take(self, x, values):
        axes = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size > 1]
        if not axes:
            return None
        axis = self.pick(axes)
        if self.random.random() < 0.5:
            return op.take(x, op.negative(self.fresh(self.pick([(), (3,), (ROWS, 2)]), dtypes.INT64)), axis=axis)
        return op.take_along_axis(x, self.fresh(op.with_size(x.shape, axis, 3), dtypes.INT32), axis=axis)

    def count(self, x, values):
        return op.add(x, op.cast(op.arange(LENGTH, x.shape[-1]), x.dtype)) if x.rank else None

    def matmul(self, x, values):
        if x.rank < 2:
            return None
        depth = x.shape[-1]
        if isinstance(depth, int) and self.random.random() < 0.5:
            return op.matmul(x, constant(self.random.standard_normal((depth, 4)), x.dtype))
        return op.matmul(x, op.matrix_transpose(self.pick([x, self.fresh((4, depth))])))


_MOVES = [
    *[_Maker.unary, _Maker.binary, _Maker.binary, _Maker.reshape] * 2,
    *[_Maker.choose, _Maker.transpose, _Maker.transpose, _Maker.repeat, _Maker.slice, _Maker.reduce, _Maker.normalise],
    *[_Maker.concat, _Maker.pad, _Maker.take, _Maker.count, _Maker.matmul, _Maker.twins],
]
