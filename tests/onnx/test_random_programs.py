"""Random chains of nodes, of the kinds that exporters write, against onnxruntime at several input shapes.

Elements are small whole numbers throughout, so that no rounding can tip a comparison.
"""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import mindrt
from tests.onnx.making import INT64_MAX, INT64_MIN, assert_same, peer, single_node

OPSET = 18
SHAPES = {"x": ("a", "b", 4), "y": ("b", 4), "z": ("c", 1, "d")}
BINDINGS = [dict(zip("abcd", sizes, strict=True)) for sizes in ((2, 3, 2, 4), (1, 1, 1, 1), (5, 9, 1, 4), (3, 2, 3, 1))]


class Invalid(Exception):
    """The node does not fit its inputs at one of the shapes."""


class Program:
    """A graph under construction, with the result of each node at each binding."""

    def __init__(self, seed):
        self.chance, numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers = [], []
        self.results = {
            name: [numbers.integers(-3, 4, [sizes.get(s, s) for s in shape]).astype(np.float32) for sizes in BINDINGS]
            for name, shape in SHAPES.items()
        }
        self.tensors = list(SHAPES)

    def constant(self, data, dtype=np.int64):
        name = f"c{len(self.results)}"
        self.results[name] = [np.array(data, dtype)] * len(BINDINGS)
        self.initializers.append(numpy_helper.from_array(self.results[name][0], name))
        return name

    def node(self, kind, *inputs, **attributes):
        try:
            cases = zip(*(self.results[name] for name in inputs), strict=True)
            results = [peer(*single_node(kind, arrays, opset=OPSET, **attributes))[0] for arrays in cases]
        except Exception as error:
            raise Invalid from error
        # onnxruntime lets some impossible nodes pass when a tensor is empty, so programs keep clear of those.
        if not all(0 < x.size < 5000 and x.ndim < 6 and np.abs(x).max() < 500 for x in results):
            raise Invalid
        name = f"v{len(self.results)}"
        self.results[name] = results
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def rank(self, x):
        return self.results[x][0].ndim

    def tensor(self):
        return self.chance.choice(self.tensors[-3:] if self.chance.random() < 0.6 else self.tensors)

    def axis(self, x):
        if not self.rank(x):
            raise Invalid
        return self.chance.randrange(-self.rank(x), self.rank(x))

    def size(self, x=None):
        """A vector of one size, after some arithmetic."""
        x, choose = x or self.tensor(), self.chance.choice
        size = self.node("Gather", self.node("Shape", x), self.constant([self.axis(x)]))
        while self.chance.random() < 0.4:
            other = self.constant([choose((1, 2, 3, -1, -2))]) if self.chance.random() < 0.7 else self.positive_size()
            size = self.node(choose(("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")), size, other)
        return size

    def positive_size(self, x=None):
        size = self.size(x)
        if min(self.results[size]) <= 0:
            raise Invalid
        return size

    def sizes(self, count, *numbers, positive=False):
        size, choose = self.positive_size if positive else self.size, self.chance.choice
        parts = [size() if self.chance.random() < 0.5 else self.constant([choose(numbers)]) for _ in range(count)]
        return self.node("Concat", *parts, axis=0)

    def weights(self, *shape):
        return self.constant(np.reshape(self.chance.choices(range(-2, 3), k=int(np.prod(shape))), shape), np.float32)

    def step(self):
        x, choose = self.tensor(), self.chance.choice
        rank, axis = self.rank(x), self.axis(x)
        axes, last = self.constant([axis]), self.results[x][0].shape[-1]
        floats = {"to": onnx.TensorProto.FLOAT}
        steps = [
            lambda: self.node(choose(("Neg", "Abs", "Relu", "Sign", "Identity")), x),
            lambda: self.node(choose(("Add", "Sub", "Mul", "Max", "Min")), x, self.tensor()),
            lambda: self.node(choose(("Add", "Mul")), x, self.weights(*choose(((), (last,), (2, 1, 1))))),
            lambda: self.node("Where", self.node("Less", x, self.tensor()), self.tensor(), self.weights()),
            lambda: self.node("MatMul", x, choose((self.tensor(), self.weights(last, choose((1, 4, 17)))))),
            lambda: self.node("MatMul", x, self.node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])),
            lambda: self.node("Transpose", x, perm=self.chance.sample(range(rank), rank)),
            lambda: self.node("Reshape", x, self.sizes(choose((1, 2, 3)), -1, -1, 0, 1, 2, positive=True)),
            lambda: self.node("Reshape", x, self.node("Concat", self.positive_size(x), self.constant([-1]), axis=0)),
            lambda: self.node("Expand", x, self.sizes(choose((1, rank, rank + 1)), 1, 1, 2)),
            lambda: self.node("Tile", x, self.sizes(rank, 1, 1, 2)),
            lambda: self.node("Unsqueeze", x, axes),
            lambda: self.node("Flatten", x, axis=axis),
            lambda: self.node("Concat", x, choose((x, self.tensor())), self.node("Neg", x), axis=axis),
            lambda: self.node(
                "Slice",
                x,
                self.sizes(1, 0, 1, -1, -2),
                self.sizes(1, INT64_MIN + 1, -1, 2, 1000) if choose((0, 1)) else self.constant([INT64_MAX - 1]),
                axes,
                self.constant([choose((1, 1, 2, -1, -2))]),
            ),
            lambda: self.node(
                "Pad", x, self.sizes(2, 0, 1, 2, -1), self.weights(), axes, mode=choose(("constant", "edge"))
            ),
            lambda: self.node("Gather", x, self.constant(choose((0, -1, [0, -1, 0], [[0], [-1]]))), axis=axis),
            lambda: self.node(choose(("ReduceSum", "ReduceMax", "ReduceL1")), x, axes, keepdims=choose((0, 1))),
            lambda: self.node("CumSum", x, self.constant(axis), reverse=choose((0, 1))),
            lambda: self.node("Cast", self.node("ArgMax", x, axis=axis), **floats),
            lambda: self.node("Cast", self.node("NonZero", x), **floats),
            lambda: self.node("Trilu", x, self.node("Squeeze", self.size(), self.constant([0])), upper=choose((0, 1))),
            lambda: self.node("Add", x, self.node("Cast", self.size(), **floats)),
            lambda: self.node("Cast", self.range(), **floats),
        ]
        self.tensors.append(choose(steps)())

    def range(self):
        start, limit = (self.node("Squeeze", self.sizes(1, 0, 1, -2), self.constant([0])) for _ in range(2))
        return self.node("Range", start, limit, self.constant(self.chance.choice((1, 2, -1, -3))))

    def model(self):
        inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in SHAPES.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys([*self.tensors[-2:], self.tensor()])]
        graph = helper.make_graph(self.nodes, "program", inputs, outputs, self.initializers)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def check(seed, **options):
    program = Program(seed)
    while len(program.tensors) < 13:
        count = len(program.nodes)
        try:
            program.step()
        except Invalid:
            del program.nodes[count:]
    source = program.model()
    loaded = mindrt.load(source, **options)
    compiles = loaded.stats().compiles
    for index in range(len(BINDINGS)):
        results = loaded.run({name: program.results[name][index] for name in SHAPES})
        assert_same(results.values(), [program.results[name][index] for name in results], tolerance=0)
    assert loaded.stats().compiles == compiles


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))])
def test_a_random_program(seed):
    pytest.importorskip("onnxruntime")
    check(seed)
