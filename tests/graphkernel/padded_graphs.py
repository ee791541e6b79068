"""Random graphs over a padded batch, which keep its rows apart or mix them in every way, and masks of every kind."""

from dataclasses import dataclass

import numpy as np

from mindrt import operators as op
from mindrt.backend import Builder, Graph, Symbol, ValueType, constant, dtypes, prune

FLOAT = dtypes.FLOAT32
LOWEST = float(np.finfo(FLOAT).min)
WIDTH = 4
HEADS = 2


class Maker:
    """Each step takes and gives a tensor [batch, length, WIDTH]."""

    def __init__(self, random, mask):
        self.random, self.mask = random, mask
        self.batch, self.length = mask.shape

    def weight(self, *shape):
        return constant(self.random.standard_normal(shape) / 2, FLOAT)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def floats(self, *axes):
        return op.expand_dims(op.cast(self.mask, FLOAT), *axes)

    def real(self, *axes):
        return op.expand_dims(op.cast(self.mask, dtypes.BOOL), *axes)

    # Rows stay apart.

    def linear(self, x):
        return op.add(op.matmul(x, self.weight(WIDTH, WIDTH)), self.weight(WIDTH))

    def feed_forward(self, x):
        return op.layer_norm(
            op.add(x, op.gelu(self.linear(x))), self.weight(WIDTH), self.weight(WIDTH), axes=(2,), epsilon=0.1
        )

    def positions(self, x):
        return op.add(x, op.narrow(self.weight(16, WIDTH), 0, 0, self.length))

    def by_sentence(self, x):
        counts = op.reduce_sum(self.floats(2), axes=(1,))
        return op.add(x, op.tanh(counts))

    def length_first(self, x):
        order = self.pick((1, 0, 2), (2, 1, 0), (1, 2, 0))
        turned = op.tanh(op.transpose(self.linear(x), permutation=order))
        return op.transpose(turned, permutation=tuple(map(order.index, range(3))))

    def flattened(self, x):
        flat = op.reshape(x, shape=(self.batch * self.length, WIDTH))
        return op.reshape(op.tanh(self.linear(op.tanh(self.linear(flat)))), shape=x.shape)

    def along_features(self, x):
        wide = op.concat(op.cumulative_sum(x, axis=2), op.softmax(self.linear(x), axes=(2,)), axis=2)
        wide = op.pad(wide, constant(1, FLOAT), before=(0, 0, 1), after=(0, 0, 0))
        return op.take(op.narrow(wide, 2, 0, WIDTH + 2), np.array([0, 5, 4, 1]), axis=2)

    def looked_up(self, x):
        return op.add(
            x,
            op.take(self.weight(2, WIDTH), op.cast(op.less(op.pick(self.linear(x), 2, 0), 100), dtypes.INT64), axis=0),
        )

    def zeroed(self, x):
        return op.multiply(self.linear(x), self.floats(2))

    def attention(self, x):
        return self._attend(x, self._hiding_mask(), causal=self.random.random() < 0.2)

    def causal_attention(self, x):
        """By hand, or in a sliding window."""
        keys = op.iota(size=self.length)
        queries = op.expand_dims(keys, 1)
        visible = op.logical_and(op.less_equal(keys, queries), self.real(1, 2))
        visible = self.pick(
            lambda: visible,
            lambda: op.logical_and(visible, op.less(op.subtract(queries, 3), keys)),
            lambda: op.logical_and(op.less(op.absolute(op.subtract(queries, keys)), 2), self.real(1, 2)),
        )()
        return self._attend(x, op.where(visible, constant(0, FLOAT), self.pick(LOWEST, -np.inf)))

    def attention_between_real_tokens(self, x):
        return self._attend(x, op.where(op.logical_and(self.real(1, 2), self.real(1, 3)), constant(0, FLOAT), LOWEST))

    def _hiding_mask(self):
        bias = op.sin(
            op.cast(op.add(op.expand_dims(op.arange(0, self.length, 3), 1), op.iota(size=self.length)), FLOAT)
        )
        table = op.take(self.weight(2), op.cast(op.less(bias, 0), dtypes.INT64), axis=0)
        return self.pick(
            lambda: self.real(1, 2),
            lambda: op.less(op.iota(size=self.length), self._counts(self.real())),
            lambda: op.multiply(op.subtract(1, self.floats(1, 2)), self.pick(-1e9, -1e30)),
            lambda: op.where(self.real(1, 2), constant(0, FLOAT), self.pick(LOWEST, -np.inf)),
            lambda: op.add(op.where(self.real(1, 2), constant(0, FLOAT), LOWEST), table),
        )()

    def _counts(self, tokens):
        return op.expand_dims(op.reduce_sum(op.cast(tokens, dtypes.INT64), axes=(1,)), 1, 2)

    def _heads(self, x, heads=HEADS):
        rows = op.matmul(x, self.weight(WIDTH, heads * WIDTH // HEADS))
        return op.transpose(op.reshape(rows, shape=(*x.shape[:2], heads, WIDTH // HEADS)), permutation=(0, 2, 1, 3))

    def _attend(self, x, mask, *, causal=False, queries=None):
        queries, key_heads = queries or x, self.pick(HEADS, 1)
        result = op.attention(
            self._heads(queries),
            self._heads(x, key_heads),
            self._heads(x, key_heads),
            mask,
            scale=0.5,
            causal_offset=0 if causal else None,
            zero_masked_rows=True,
        )
        return op.add(queries, op.reshape(op.transpose(result, permutation=(0, 2, 1, 3)), shape=queries.shape))

    # Rows mix.

    def convolution(self, x):
        geometry = op.Geometry(strides=(1,), dilations=(1,), before=(1,), after=(1,))
        return op.matrix_transpose(op.convolution(op.matrix_transpose(x), self.weight(WIDTH, WIDTH, 3), **geometry))

    def centred(self, x):
        return op.subtract(x, op.reduce_mean(x, axes=self.pick((0,), (1,), (0, 1), (1, 2))))

    def along_tokens(self, x):
        axis = self.pick(0, 1)
        return self.pick(
            lambda: op.cumulative_sum(x, axis=axis),
            lambda: op.softmax(x, axes=(axis,)),
            lambda: op.flip(x, axis),
            lambda: op.sort.many(x, axis=axis)[0],
            lambda: op.take(x, op.flip(op.iota(size=x.shape[axis]), 0), axis=axis),
            lambda: op.narrow(op.concat(op.narrow(x, axis, 0, 1), x, axis=axis), axis, 0, x.shape[axis]),
        )()

    def scrambled(self, x):
        """Sizes alone make it look as if the axes had been kept."""
        return self.pick(
            lambda: op.reshape(op.transpose(x, permutation=(1, 0, 2)), shape=x.shape),
            lambda: op.matrix_transpose(op.reshape(x, shape=(self.batch, WIDTH, self.length))),
        )()

    def similarities(self, x):
        return op.tanh(op.matmul(op.matmul(x, op.matrix_transpose(x)), x))

    def leaking_attention(self, x):
        mask = self.pick(
            lambda: None,
            lambda: op.multiply(op.subtract(1, self.floats(1, 2)), -3),
            lambda: op.logical_not(self.real(1, 2)),
            lambda: self.real(1, 3),
            lambda: op.less(op.arange(-1, self.length), self._counts(self.real())),
            lambda: op.less(op.iota(size=self.length), op.flip(self._counts(self.real()), 0)),
            lambda: op.less(op.iota(size=self.length), self._counts(op.logical_not(self.real()))),
            lambda: op.flip(self.real(1, 2), self.pick(0, 3)),
            lambda: op.logical_or(self.real(1, 2), op.equal(op.iota(size=self.length), 0)),
            lambda: op.where(
                op.logical_and(self.real(1, 2), op.equal(op.iota(size=self.length), 1)), constant(0, FLOAT), LOWEST
            ),
        )()
        return self._attend(x, mask)

    def past_attention(self, x):
        """A token that sees no real key, not even its own, gives equal weights to all."""
        keys = op.iota(size=self.length)
        distance = op.subtract(op.expand_dims(keys, 1), keys)
        others = self.pick(lambda: op.less(0, distance), lambda: op.equal(op.absolute(distance), 1))()
        return self._attend(x, op.where(op.logical_and(others, self.real(1, 2)), constant(0, FLOAT), LOWEST))

    # Results without positions.

    def one_token(self, x):
        return self.linear(op.pick(x, 1, self.pick(0, 0, -1, 1)))

    def masked_mean(self, x):
        weights = self.floats(2)
        return op.divide(
            op.reduce_sum(op.multiply(x, weights), axes=(1,)), op.maximum(op.reduce_sum(weights, axes=(1,)), 1)
        )

    def masked_maximum(self, x):
        return op.reduce_max(op.where(self.real(2), x, -1e9), axes=(1,))

    def masked_product(self, x):
        return self.pick(
            lambda: op.matmul(self.floats(1), x), lambda: op.matmul(op.matrix_transpose(x), self.floats(2))
        )()

    def pooled_by_attention(self, x):
        queries = op.broadcast_to(self.weight(1, 2, WIDTH), shape=(self.batch, 2, WIDTH))
        return self._attend(x, op.where(self.real(1, 2), constant(0, FLOAT), LOWEST), queries=queries)

    def unmasked(self, x):
        return self.pick(
            lambda: op.reduce_mean(x, axes=(1,)),
            lambda: op.reduce_sum(op.multiply(x, op.subtract(1, self.floats(2))), axes=(1,)),
            lambda: op.reduce_sum(op.where(self.real(2), 0, x), axes=(1,)),
            lambda: op.matmul(op.flip(self.floats(1), 2), x),
        )()


APART = (
    Maker.feed_forward, Maker.positions, Maker.by_sentence, Maker.length_first, Maker.flattened, Maker.along_features,
    Maker.looked_up, Maker.zeroed, Maker.attention, Maker.attention, Maker.attention, Maker.causal_attention,
    Maker.attention_between_real_tokens,
)  # fmt: skip
MIXING = (
    Maker.convolution, Maker.centred, Maker.along_tokens, Maker.scrambled, Maker.similarities, Maker.leaking_attention,
    Maker.leaking_attention, Maker.past_attention,
)  # fmt: skip
POOLING = (Maker.one_token, Maker.masked_mean, Maker.masked_maximum, Maker.masked_product, Maker.pooled_by_attention)


@dataclass(frozen=True)
class Example:
    graph: Graph
    has_positions: tuple[bool, ...]
    """For each output."""
    needs_no_padding: bool
    """Whether it is sure that every product can do without."""


def random_example(seed, *, has_positions):
    """With `has_positions`, an output has a row for each token. Fixed sizes are all the same, to confuse the axes."""
    random = np.random.default_rng(seed)
    sizes = [(Symbol("batch"), Symbol("length")), (WIDTH, WIDTH), (1, Symbol("length")), (Symbol("batch"), WIDTH)]
    shape = sizes[random.choice(4, p=[0.55, 0.15, 0.15, 0.15])]
    with Builder() as builder:
        x = builder.input(ValueType(FLOAT, (*shape, WIDTH)), "x")
        dtype = random.choice([dtypes.INT64, dtypes.INT64, FLOAT, dtypes.BOOL])
        maker = Maker(random, builder.input(ValueType(dtype, shape), "mask"))
        steps = [maker.pick(*(MIXING if random.random() < 0.15 else APART)) for _ in range(random.integers(1, 5))]
        if shape[1] == WIDTH:
            # Among axes of one size, a scrambling is a transposition, after which the positions lie elsewhere.
            steps = [step for step in steps if step is not Maker.scrambled]
        x = maker.linear(x)
        for step in steps:
            x = maker.linear(step(maker, x))
        heads = [
            maker.pick(*POOLING, Maker.one_token, Maker.unmasked)
            for _ in range(random.integers(2) + (not has_positions))
        ]
        outputs = [*[x] * has_positions, *(head(maker, x) for head in heads)]
    used = {*steps, *heads}
    is_sure = used.isdisjoint((*MIXING, Maker.unmasked))
    if not has_positions:
        # Nothing else shows that the mask is one, or lets an index go unchecked.
        is_sure &= not used.isdisjoint((Maker.attention, Maker.causal_attention, *POOLING[1:]))
        is_sure &= Maker.looked_up not in used
    return Example(prune(builder.finish(outputs)), (*[True] * has_positions, *[False] * len(heads)), is_sure)


def random_mask(random, batch, length, dtype=dtypes.INT64):
    """Each sentence is padded on the right, on the left, in holes, wholly or not at all, or has odd numbers."""
    rows = []
    for kind in random.integers(7, size=batch):
        prefix = np.arange(length) < random.integers(1, length + 1)
        holes = random.random(length) < 0.5
        odd = holes * random.choice([1, 2, 0.5, -1], length)
        rows.append([prefix, prefix, prefix[::-1], holes, np.zeros(length), np.ones(length), odd][kind])
    return np.array(rows, float).reshape(batch, length).astype(dtype)


def random_feeds(random, graph, *, longest=9):
    drawn = random.integers((1, 2), (6, longest + 1))
    batch, length = (
        size if isinstance(size, int) else int(it) for size, it in zip(graph.inputs[1].shape, drawn, strict=True)
    )
    x = random.standard_normal((batch, length, WIDTH), np.float32)
    return {"x": x, "mask": random_mask(random, batch, length, graph.inputs[1].dtype)}
