"""Small graphs, their feeds, and the comparison with Torch's plain kernels on the host."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Builder, Origin, Sizes, Symbol, ValueType, at, constant, dtypes, prune

BATCH, LENGTH = Symbol("batch"), Symbol("length")
WORDS, WIDTH, HEADS = 50, 32, 2


def build(function, *types):
    """The graph of `function`, whose inputs are named x0, x1 and so on. A bare shape is float32."""
    with Builder() as builder:
        typed = [type if isinstance(type, ValueType) else ValueType(dtypes.FLOAT32, type) for type in types]
        results = function(*(builder.input(type, f"x{index}") for index, type in enumerate(typed)))
    return prune(builder.finish(results if isinstance(results, tuple | list) else [results]))


def draw(graph, sizes=(), seed=0):
    """An array for each input. Integers are 0 or 1, so that they can serve as indices."""
    random, arrays = np.random.default_rng(seed), []
    for value in graph.inputs:
        shape = Sizes(sizes).of(value.shape)
        drawn = random.standard_normal(shape) if value.dtype in dtypes.FLOATS else random.integers(0, 2, shape)
        arrays.append(np.asarray(drawn, value.dtype))
    return arrays


def run(model, arrays, **options):
    return list(model.run(dict(zip(model.inputs, arrays, strict=True)), **options).values())


def plain(graph):
    """The reference: one Torch kernel for each node. The operator table holds those to NumPy."""
    pytest.importorskip("torch")
    return mindrt.load(graph, device="torch-cpu", fuse=False)


def assert_close(found, expected, tolerance=1e-5):
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype in dtypes.FLOATS:
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(actual, wanted)


def kernels(model):
    return [step.kernel for step in model._main.build.built.steps.values()]


def encoder():
    """One transformer layer over embedded tokens, with a padding mask as exporters write it."""
    random = np.random.default_rng(0)

    def weight(*shape):
        return constant(random.standard_normal(shape) / np.sqrt(shape[0]), dtypes.FLOAT32)

    def linear(x, width):
        return op.add(op.matmul(x, weight(x.shape[-1], width)), weight(width))

    def heads(x):
        return op.transpose(op.reshape(x, shape=(BATCH, LENGTH, HEADS, WIDTH // HEADS)), permutation=(0, 2, 1, 3))

    def normalised(x):
        return op.layer_norm(x, op.add(weight(WIDTH), 1), weight(WIDTH), axes=(2,), epsilon=1e-5)

    def layer(tokens, present):
        with at(Origin("Gather", "embedding")):
            x = normalised(op.take(weight(WORDS, WIDTH), tokens, axis=0))
        hidden = op.multiply(op.subtract(1, op.cast(present, x.dtype)), float(np.finfo(np.float32).min))
        parts = [heads(linear(x, WIDTH)) for _ in range(3)]
        mixed = op.attention(*parts, op.reshape(hidden, shape=(BATCH, 1, 1, LENGTH)), scale=0.25)
        x = normalised(
            op.add(x, linear(op.reshape(op.transpose(mixed, permutation=(0, 2, 1, 3)), shape=x.shape), WIDTH))
        )
        return normalised(op.add(x, linear(op.gelu(linear(x, 2 * WIDTH)), WIDTH)))

    return build(layer, *[ValueType(dtypes.INT64, (BATCH, LENGTH))] * 2)


def sentences(batch, length, seed=0):
    random = np.random.default_rng(seed)
    present = np.arange(length) < random.integers(1, length + 1, (batch, 1))
    return [random.integers(0, WORDS, (batch, length)), present.astype(np.int64)]


def residual_network():
    """Convolutions with a shortcut, a pool, and a classifier."""
    random = np.random.default_rng(0)

    def weight(*shape):
        return constant(random.standard_normal(shape) / np.sqrt(np.prod(shape[1:])), dtypes.FLOAT32)

    def convolve(x):
        geometry = dict.fromkeys(("strides", "dilations", "before", "after"), (1, 1))
        return op.add(op.convolution(x, weight(8, x.shape[1], 3, 3), **geometry), weight(8, 1, 1))

    def network(image):
        geometry = {"window": (3, 3), "strides": (2, 2)} | dict.fromkeys(("dilations", "before", "after"), (1, 1))
        x = op.max_pool(op.relu(convolve(image)), **geometry)
        for _ in range(2):
            x = op.relu(op.add(x, convolve(op.relu(convolve(x)))))
        return op.matmul(op.reshape(op.reduce_mean(x, axes=(2, 3)), shape=(BATCH, 8)), weight(8, 5))

    return build(network, (BATCH, 3, LENGTH, 6))
