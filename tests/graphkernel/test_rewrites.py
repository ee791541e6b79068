"""Every rewrite against the graph that it replaces: with NaN, infinities, size-1 and empty axes, and second readers."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrt import operators as op
from mindrt.backend import Symbol, ValueType, constant, dtypes
from mindrt_graphkernel.rewrites import FIRST_RULES, SECOND_RULES
from tests.graphkernel.harness import AnyDevice, assert_same, build, counts, draw, rewritten
from tests.graphkernel.interpreter import run_graph

B, N = Symbol("batch"), Symbol("length")
ROW = (B, N, 6)
IMAGE = (B, 4, 5)
ROOT = math.sqrt(2 / math.pi)
LAST = {"axes": (2,)}
WINDOW = {"strides": (1,), "dilations": (1,), "before": (1,), "after": (0,)}


def weights(*shape, seed=0):
    return constant(np.random.default_rng([seed, *shape]).standard_normal(shape), dtypes.FLOAT32)


def in_blocks():
    """Four columns of depth 6, each in one block of 4-bit numbers."""
    packed = constant(np.random.default_rng(0).integers(0, 256, (4, 1, 8), np.uint8))
    return op.dequantize_blocks(packed, weights(4, 1), bits=4, depth=6)


def typed(dtype, *shape):
    return ValueType(dtype, shape)


def taken_by_position(x):
    """`x[sentences, positions]`, as an exporter flattens it."""
    sentences = op.multiply(op.expand_dims(op.iota(size=B), 1, 2), op.scalar_of(N))
    return op.take(op.reshape(x, shape=(B * N, 6)), op.add(sentences, op.iota(size=N)), axis=0)


def spread(x, window, strides, before, after):
    ones = (1,) * len(window)
    return op.transposed_convolution(
        x, weights(4, 2, *window), strides=strides, dilations=ones, before=before, after=after
    )


def centred(x):
    return op.subtract(x, op.reduce_mean(x, **LAST))


def root_mean_square(x):
    return op.sqrt(op.add(op.reduce_mean(op.power(x, 2), **LAST), 1e-3))


def standardised(x):
    return op.divide(centred(x), root_mean_square(centred(x)))


def one_plus_erf(x):
    return op.add(op.erf(op.divide(x, math.sqrt(2))), 1)


def written_softmax(x):
    peak = op.expand_dims(op.squeeze(op.reduce_max(x, **LAST), 2), 2)
    powers = op.exp(op.subtract(x, op.broadcast_to(peak, shape=x.shape)))
    return op.divide(powers, op.reduce_sum(powers, **LAST))


def swapped_as_exporters_do(x):
    merged = op.reshape(op.reshape(x, shape=(B, 2, N, 3)), shape=(B * 2, N, 3))
    return op.reshape(op.matrix_transpose(merged), shape=(B, 2, 3, N))


def rotated(x, sign=op.negative, upper=3):
    return op.concat(sign(op.narrow(x, 2, upper, 3)), op.narrow(x, 2, 0, 3), axis=2)


def batch_norm(y, channels=6):
    return op.add(op.multiply(y, weights(channels, 1, seed=1)), weights(channels, 1, seed=2))


def padded(x, fill, before=(0, 0, 2)):
    return op.pad(x, fill, before=before, after=(0, 0, 1))


def heads_of(x, bias):
    layers = [op.matmul(x, weights(6, width, seed=seed)) for seed, width in enumerate((4, 2, 2))]
    layers[1] = op.add(layers[1], weights(2)) if bias else layers[1]
    return [op.matrix_transpose(layer) for layer in layers]


@dataclass
class Case:
    """`function` must come out with just `nodes`."""

    function: object
    nodes: dict
    types: list = field(default_factory=lambda: [ROW])


REWRITTEN = {
    "taking every element in order": Case(taken_by_position, {"reshape": 1}),
    "layer norm, old exporter": Case(
        lambda x: op.add(op.multiply(standardised(x), weights(6)), weights(6, seed=1)), {"layer_norm": 1}
    ),
    "layer norm, by reciprocal root, live weights": Case(
        lambda x, w, b: op.add(b, op.multiply(w, op.multiply(op.divide(1, root_mean_square(centred(x))), centred(x)))),
        {"layer_norm": 1},
        [ROW, (6,), (6,)],
    ),
    "layer norm, bare": Case(standardised, {"layer_norm": 1}),
    "layer norm, a second bias": Case(
        lambda x: op.add(op.add(standardised(x), weights(6)), weights(6, seed=1)), {"layer_norm": 1, "add": 1}
    ),
    "layer norm, scale after bias": Case(
        lambda x: op.multiply(op.add(standardised(x), weights(6)), weights(6)), {"layer_norm": 1, "multiply": 1}
    ),
    "rms norm": Case(lambda x: op.multiply(weights(6), op.divide(x, root_mean_square(x))), {"rms_norm": 1}),
    "rms norm, by power and sum": Case(
        lambda x: op.multiply(x, op.power(op.add(op.divide(op.reduce_sum(op.multiply(x, x), **LAST), 6), 0.1), -0.5)),
        {"rms_norm": 1},
    ),
    "rms norm, centred over another axis": Case(
        lambda x: (lambda y: op.divide(y, root_mean_square(y)))(op.subtract(x, op.reduce_mean(x, axes=(1,)))),
        {"rms_norm": 1, "subtract": 1, "reduce_mean": 1},
    ),
    "gelu, half last": Case(lambda x: op.multiply(op.multiply(x, one_plus_erf(x)), 0.5), {"gelu": 1}),
    "gelu, half first": Case(lambda x: op.multiply(op.multiply(0.5, x), one_plus_erf(x)), {"gelu": 1}),
    "gelu, half on the gate": Case(lambda x: op.multiply(x, op.divide(one_plus_erf(x), 2)), {"gelu": 1}),
    "gelu, of a product": Case(
        lambda x: (lambda y: op.multiply(op.multiply(y, one_plus_erf(y)), 0.5))(op.multiply(x, weights(6))),
        {"gelu": 1, "multiply": 1},
    ),
    "gelu, tanh of a cube": Case(
        lambda x: op.multiply(
            op.multiply(x, 0.5),
            op.add(1, op.tanh(op.multiply(ROOT, op.add(x, op.multiply(op.power(x, 3), 0.044715))))),
        ),
        {"gelu": 1},
    ),
    "gelu, tanh factored": Case(
        lambda x: op.multiply(
            op.multiply(x, 0.5),
            op.add(op.tanh(op.multiply(op.multiply(x, ROOT), op.add(op.multiply(op.multiply(x, 0.044715), x), 1))), 1),
        ),
        {"gelu": 1},
    ),
    "sigmoid": Case(lambda x: op.divide(1, op.add(op.exp(op.negative(x)), 1)), {"sigmoid": 1}),
    "silu": Case(lambda x: op.divide(x, op.add(1, op.exp(op.negative(x)))), {"sigmoid": 1, "multiply": 1}),
    "softmax": Case(written_softmax, {"softmax": 1}),
    "reshapes": Case(lambda x: op.reshape(op.reshape(x, shape=(B * N, 6)), shape=(B, N, 2, 3)), {"reshape": 1}),
    "transpositions": Case(lambda x: op.move_axis(op.move_axis(x, 0, 2), 0, 1), {"transpose": 1}),
    "transposition between reshapes": Case(swapped_as_exporters_do, {"reshape": 1, "transpose": 1}),
    "broadcasts": Case(
        lambda x: op.broadcast_to(op.broadcast_to(x, shape=(2, *ROW)), shape=(3, 2, *ROW)), {"broadcast_to": 1}
    ),
    "slices": Case(lambda x: op.slice_axis(op.flip(x, 2), 2, 1, None, 2), {"strided_slice": 1}),
    "slice of a part": Case(lambda x: op.narrow(op.concat(op.exp(x), x, axis=2), 2, 7, 3), {"strided_slice": 1}),
    "slice of a transposed part": Case(
        lambda x: op.narrow(op.move_axis(op.concat(x, op.exp(x), axis=2), 2, 0), 0, 0, 6), {"transpose": 1}
    ),
    "neighbours": Case(lambda x: op.concat(*op.split(op.exp(x), 2, (1, 2, 3)), x, axis=2), {"exp": 1, "concat": 1}),
    **{
        f"{reduce.name} of nothing": Case(
            lambda x, reduce=reduce: op.add(x, reduce(op.narrow(x, 2, 0, 0), **LAST)), {"broadcast_to": 1, "add": 1}
        )
        for reduce in (op.reduce_sum, op.reduce_product, op.reduce_max, op.reduce_min)
    },
    "empty parts": Case(lambda x: op.concat(op.narrow(x, 2, 0, 0), op.exp(x), axis=2), {"exp": 1}),
    "no padding": Case(lambda x: op.pad(x, 1.0, before=(0, 0, 0), after=(0, 0, 0)), {}),
    "neutral operands": Case(lambda x: op.add(-0.0, op.subtract(op.divide(op.multiply(1, x), 1), 0)), {}),
    "a one of higher rank": Case(lambda x: op.multiply(x, constant([[[[1]]]], x.dtype)), {"broadcast_to": 1}),
    "negations": Case(lambda x: op.negative(op.negative(x)), {}),
    "all, written with any": Case(
        lambda x: op.logical_not(op.reduce_max(op.logical_not(op.less(x, 1)), axes=(1,))), {"less": 1, "reduce_min": 1}
    ),
    "choice by a negation": Case(lambda x: op.where(op.is_nan(x), 0, x), {"equal": 1, "where": 1}),
    "choice already made": Case(lambda x: op.where(constant([True] * 6), x, op.exp(x)), {}),
    "positions that are never negative": Case(
        lambda x: op.logical_and(op.less_equal(0, op.expand_dims(op.iota(size=N), 1)), op.less(x, 0)),
        {"less": 1},
    ),
    "a row before its copies": Case(
        lambda x: op.subtract(1, op.cast(op.broadcast_to(op.less(x, 0), shape=(2, *ROW)), x.dtype)),
        {"less": 1, "convert": 1, "subtract": 1, "broadcast_to": 1},
    ),
    "a mask that passes through numbers": Case(
        lambda x: op.where(op.equal(op.subtract(1, op.where(op.less(x, 0), constant(1, x.dtype), 0)), 1), x, 2),
        {"less": 1, "where": 1},
    ),
    "lossless conversion": Case(lambda x: op.cast(op.cast(x, dtypes.FLOAT64), dtypes.FLOAT32), {}),
    "rotary halves": Case(rotated, {"reshape": 2, "strided_slice": 1, "multiply": 1}),
    "flattened linear layer": Case(
        lambda x: op.reshape(
            op.add(op.matmul(op.reshape(x, shape=(B * N, 6)), weights(6, 4)), weights(4)), shape=(B, N, 4)
        ),
        {"matmul": 1, "add": 1},
    ),
    "batch norm after a convolution": Case(
        lambda x: batch_norm(op.add(op.convolution(x, weights(6, 2, 3), groups=2, **WINDOW), weights(6, 1))),
        {"convolution": 1, "add": 1},
        [IMAGE],
    ),
    "batch norm after a transposed convolution": Case(
        lambda x: batch_norm(op.transposed_convolution(x, weights(4, 3, 2), groups=2, **WINDOW)),
        {"transposed_convolution": 1, "add": 1},
        [IMAGE],
    ),
    "an inverse STFT": Case(
        lambda x: spread(x, (8,), (4,), (3,), (1,)),
        {"convolution": 1, "reshape": 2, "transpose": 1, "strided_slice": 1},
        [(B, 4, N)],
    ),
    "phases with unequal taps, and zeros at the end": Case(
        lambda x: spread(x, (4, 7), (2, 3), (-1, 0), (1, -3)),
        {"convolution": 2, "reshape": 3, "concat": 1, "transpose": 1, "pad": 1, "strided_slice": 1},
        [(B, 4, N, 3)],
    ),
    "scale after a product": Case(lambda x: op.multiply(op.matmul(x, weights(6, 4)), weights(4)), {"matmul": 1}),
    "zeros before a convolution": Case(
        lambda x: op.convolution(padded(x, 0.0), weights(2, 4, 3), **WINDOW), {"convolution": 1}, [IMAGE]
    ),
    "-inf before a maximum": Case(
        lambda x: op.max_pool(padded(x, -math.inf), window=(4,), **WINDOW), {"max_pool": 1}, [IMAGE]
    ),
    "siblings": Case(lambda x: heads_of(x, bias=False), {"matmul": 1, "strided_slice": 3, "transpose": 3}),
    "siblings, one with a bias": Case(
        lambda x: heads_of(x, bias=True), {"matmul": 1, "add": 1, "strided_slice": 3, "transpose": 3}
    ),
    "a product with blocks": Case(lambda x: op.matmul(x, op.matrix_transpose(in_blocks())), {"block_matmul": 1}),
    "rows of blocks": Case(
        lambda x: op.take(in_blocks(), op.iota(size=B), axis=0), {"iota": 1, "take": 2, "dequantize_blocks": 1}
    ),
}

LEFT_ALONE = {
    "taking elements in another order": Case(lambda x: op.take(x, np.array([0, 1, 2, 3, 5, 4]), axis=2), {}),
    "taking the same elements for each sentence": Case(
        lambda x: op.take(op.reshape(x, shape=(B * N, 6)), op.iota(size=N), axis=0), {}
    ),
    "a float that passes through an integer": Case(
        lambda x: op.cast(op.cast(op.tanh(x), dtypes.INT32), dtypes.BOOL), {}
    ),
    "a float that passes through 16 bits": Case(lambda x: op.cast(op.cast(x, dtypes.FLOAT16), dtypes.FLOAT32), {}),
    "an integer that passes through a float": Case(
        lambda x: op.cast(op.cast(x, dtypes.FLOAT64), dtypes.INT64), {}, [typed(dtypes.INT64, B, N)]
    ),
    "adding +0.0": Case(lambda x: op.add(x, 0.0), {}),
    "multiplying by 0": Case(lambda x: op.multiply(x, 0.0), {}),
    "adding zeros of both signs": Case(lambda x: op.add(x, constant([-0.0, 0, 0, 0, 0, -0.0], x.dtype)), {}),
    "positions that may be negative": Case(lambda x: op.less_equal(0, op.arange(-1, N)), {}),
    "one divided by x": Case(lambda x: op.divide(1, x), {}),
    "a gate with another slope": Case(
        lambda x: op.multiply(op.multiply(x, op.add(op.erf(op.multiply(x, 0.7)), 1)), 0.5), {}
    ),
    "a softmax that can overflow": Case(lambda x: op.divide(op.exp(x), op.reduce_sum(op.exp(x), **LAST)), {}),
    "a sum over another count": Case(lambda x: op.divide(op.reduce_sum(x, **LAST), 5), {}),
    "halves that overlap": Case(lambda x: rotated(x, upper=2), {}),
    "slices out of order": Case(lambda x: op.concat(*op.split(x, 2, (2, 4))[::-1], axis=2), {}),
    "a slice across two parts": Case(lambda x: op.narrow(op.concat(x, op.exp(x), axis=2), 2, 5, 2), {}),
    "ones before a convolution": Case(
        lambda x: op.convolution(padded(x, 1.0), weights(2, 4, 3), **WINDOW), {}, [IMAGE]
    ),
    "zeros before a maximum": Case(lambda x: op.max_pool(padded(x, 0.0), window=(4,), **WINDOW), {}, [IMAGE]),
    "padded channels": Case(
        lambda x: op.convolution(padded(x, 0.0, (0, 1, 0)), weights(2, 5, 3), **WINDOW), {}, [IMAGE]
    ),
    "a scale for each position": Case(
        lambda x: op.multiply(op.convolution(x, weights(4, 4, 3), **WINDOW), weights(4)), {}, [IMAGE]
    ),
    "a bias that rounds": Case(lambda x: op.add(op.add(op.matmul(x, weights(6, 4)), 49152.0), -49152.0), {}),
    "a scale after a bias that rounds": Case(lambda x: op.multiply(op.add(op.matmul(x, weights(6, 4)), 1e7), 0.1), {}),
    "nearly a mean, in float64": Case(
        lambda x: op.multiply(op.reduce_sum(x, **LAST), 0.16666667), {}, [typed(dtypes.FLOAT64, *ROW)]
    ),
    "phases with gaps between them": Case(lambda x: spread(x, (3,), (4,), (0,), (0,)), {}, [IMAGE]),
    "an infinite scale": Case(lambda x: op.multiply(op.matmul(x, weights(6, 4)), math.inf), {}),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_the_pattern_is_rewritten(name):
    case = REWRITTEN[name]
    assert counts(rewritten(build(case.function, *case.types))) == case.nodes


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_near_miss_is_left_alone(name):
    graph = build(LEFT_ALONE[name].function, *LEFT_ALONE[name].types)
    assert rewritten(graph).nodes == graph.nodes


@pytest.mark.parametrize("name", REWRITTEN)
@settings(max_examples=12)
@given(
    st.integers(0, 3), st.integers(0, 3), st.booleans(), st.lists(st.integers(0, 20), max_size=2), st.integers(0, 99)
)
def test_the_rewrite_changes_no_result(name, batch, length, special, second_readers, seed):
    graph = build(REWRITTEN[name].function, *REWRITTEN[name].types)
    also = [graph.nodes[index % len(graph.nodes)].output for index in second_readers]
    graph = replace(graph, outputs=(*graph.outputs, *also))
    assert_same(graph, rewritten(graph), draw(graph, {B: batch, N: length}, seed, special))


def test_every_rule_has_a_case(monkeypatch):
    applied = set()

    def watched(rule):
        return lambda node, context: (result := rule(node, context)) and (applied.add(rule) or result)

    rules = {rule for table in (FIRST_RULES, SECOND_RULES) for found in table.table.values() for rule in found}
    for table in (FIRST_RULES, SECOND_RULES):
        monkeypatch.setattr(table, "table", {key: list(map(watched, found)) for key, found in table.table.items()})
    for case in REWRITTEN.values():
        rewritten(build(case.function, *case.types))
    # Attention and quantisation have files of their own.
    assert {rule.__name__ for rule in rules - applied} == {"attention", "attention_operands", "table_of_results"}


def test_a_factor_that_widens_a_layer_norm_stays_outside_it():
    graph = build(lambda x: op.multiply(standardised(x), constant([1, 2], x.dtype)), (1, 1, 1))
    result = rewritten(graph)
    assert counts(result) == {"layer_norm": 1, "multiply": 1}
    assert run_graph(result, [np.full((1, 1, 1), 3, np.float32)])[0].tolist() == [[[0, 0]]]


def test_a_layer_norm_keeps_the_sign_of_zero():
    graph = build(lambda x: op.multiply(standardised(x), -1.0), (1, 1, 2))
    assert np.signbit(run_graph(rewritten(graph), [np.ones((1, 1, 2), np.float32)])[0]).all()


def test_siblings_keep_their_epilogues_where_the_device_has_some():
    graph = build(lambda x: op.multiply(op.tanh(op.matmul(x, weights(6, 4))), op.matmul(x, weights(6, 4, seed=1))), ROW)
    assert counts(rewritten(graph, AnyDevice()))["matmul"] == 2
    assert counts(rewritten(graph))["matmul"] == 1


def test_nothing_is_rewritten_without_fuse():
    graph = build(standardised, ROW)
    assert rewritten(graph, fuse=False) is graph
