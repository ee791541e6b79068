"""A random ONNX graph under construction, with what each node gives on its own at each of several input shapes.

Those results are the reference. They come from NumPy kernels, and no node knows where its operands came from, so no
size is followed and nothing is fused. They also show at once whether a new node is valid.
"""

from __future__ import annotations

import random
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

import mindrt
from mindrt.backend import dtypes

OPSET = 23
RUNS = 3
"""Each graph runs at this many shapes. A *dimension* is a tuple of the sizes of one axis in each run."""
MOST_ELEMENTS = 40_000
MOST_AXES = 5
NUMPY = {"fuse": False, "device_options": {"native": False}}


class Invalid(Exception):
    """A node does not fit its operands in some run, or ONNX does not say what it gives there."""


def expect(condition):
    if not condition:
        raise Invalid


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    """Its contents in each run."""
    is_constant: bool = False

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def dimensions(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    def fixed(self, axis):
        """The size of an axis that has to be the same in every run, since a weight will match it."""
        expect(-self.rank <= axis < self.rank and len(set(self.dimensions[axis])) == 1)
        return self.dimensions[axis][0]

    def satisfies(self, test):
        with np.errstate(all="ignore"):
            return all(np.all(test(array.astype(np.float64))) for array in self.arrays)


@dataclass(eq=False)
class Step:
    node: onnx.NodeProto
    operands: list[Tensor]
    """Its inputs and what its bodies read."""
    results: list[Tensor] = field(default_factory=list)
    alone: mindrt.Model | None = None

    @property
    def fed(self):
        return [operand for operand in self.operands if not operand.is_constant]


def needed_steps(steps, outputs):
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if needed.intersection(step.results):
            kept.insert(0, step)
            needed.update(step.operands)
    return kept


def sources_of(steps):
    """The tensors that `steps` read and do not make."""
    made = {result for step in steps for result in step.results}
    return list(dict.fromkeys(operand for step in steps for operand in step.operands if operand not in made))


def to_onnx(steps, output_names):
    def declare(tensor):
        shape = [sizes[0] if len(set(sizes)) == 1 else "n_" + "_".join(map(str, sizes)) for sizes in tensor.dimensions]
        return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)

    sources = sources_of(steps)
    graph = helper.make_graph(
        [step.node for step in steps],
        "program",
        [declare(tensor) for tensor in sources if not tensor.is_constant],
        [onnx.ValueInfoProto(name=name) for name in output_names],
        [numpy_helper.from_array(tensor.arrays[0], tensor.name) for tensor in sources if tensor.is_constant],
    )
    return helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", OPSET)])


class Program:
    """A `plain` one holds only small whole numbers in float32, and no empty tensor, so that all runtimes agree."""

    def __init__(self, seed, *, plain=False):
        self.chance = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.plain = plain
        self.steps = []
        self.tensors = []
        """The values that a later node may take as its data."""
        self.outputs = []
        self._count = 0
        self._has_empties = not plain and self.maybe(0.3)
        self._has_extremes = not plain and self.maybe(0.4)
        self._is_whole = plain or self.maybe(0.3)

    def maybe(self, probability=0.5):
        return self.chance.random() < probability

    def pick(self, *choices):
        return self.chance.choice(choices)

    def axis(self, x):
        expect(x.rank)
        return self.chance.randrange(-x.rank, x.rank)

    def dimension(self):
        if self.maybe(0.4):
            return (self.pick(1, 2, 3, 4, 4, 6, 8, 16, 19, 32),) * RUNS
        small = self.pick(0, 0, 1, 2) if self._has_empties else self.pick(1, 1, 2)
        return self.pick(2, 3, 4, 5), small, self.pick(1, 6, 7, 8, 9, 16, 17, 33, 70)

    def other(self, test=lambda tensor: True):
        """One of the values so far, most often a recent one."""
        fitting = list(filter(test, self.tensors))
        expect(fitting)
        return self.chance.choice(fitting[-2:] if self.maybe(0.7) else fitting)

    def input(self, dimensions, dtype, *, ordinary=False):
        shapes = [tuple(sizes[run] for sizes in dimensions) for run in range(RUNS)]
        expect(all(np.prod(shape) <= MOST_ELEMENTS for shape in shapes))
        return self.given([self._draw(shape, np.dtype(dtype), self._has_extremes and not ordinary) for shape in shapes])

    def given(self, arrays):
        return Tensor(self._name("x"), list(map(np.asarray, arrays)))

    def constant(self, data, dtype=np.int64):
        return Tensor(self._name("c"), [np.asarray(data).astype(dtype)] * RUNS, is_constant=True)

    def weights(self, shape, dtype):
        expect(np.prod(shape) <= MOST_ELEMENTS)
        return self.constant(self._draw(tuple(shape), np.dtype(dtype), extremes=False), dtype)

    def node(self, kind, *inputs, outputs=1, captured=(), **attributes):
        """Add a node, and return its result, or a list of them. An input that is left out is None."""
        names = [self._name("v") for _ in range(outputs)]
        node = helper.make_node(kind, [x.name if x else "" for x in inputs], names, **attributes)
        step = Step(node, list(dict.fromkeys(filter(None, (*inputs, *captured)))))
        try:
            step.alone = mindrt.load(to_onnx([step], names), memory_limit=200 * MOST_ELEMENTS, **NUMPY)
            runs = [step.alone.run({x.name: x.arrays[run] for x in step.fed}) for run in range(RUNS)]
        except (mindrt.InputError, mindrt.ModelError, mindrt.UnsupportedError, mindrt.OutOfMemoryError) as error:
            raise Invalid from error
        step.results = [Tensor(name, [results[name] for results in runs]) for name in names]
        expect(all(map(self._is_tame, step.results)))
        self.steps.append(step)
        return step.results if outputs > 1 else step.results[0]

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _is_tame(self, x):
        if any(array.size > MOST_ELEMENTS or array.ndim != x.rank or array.ndim > MOST_AXES for array in x.arrays):
            return False
        if self.plain:
            return all(array.size for array in x.arrays) and x.satisfies(lambda array: abs(array) < 500)
        # Near the ends of a dtype's range, the order of the steps decides whether they overflow or vanish.
        most = 2e3 if x.dtype == dtypes.FLOAT16 else 1e12
        return x.dtype not in dtypes.FLOATS or x.satisfies(
            lambda array: ~np.isfinite(array) | (array == 0) | ((abs(array) > 1e-15) & (abs(array) < most))
        )

    def _draw(self, shape, dtype, extremes):
        if dtype == dtypes.BOOL:
            return np.asarray(self.numbers.random(shape) < 0.6)
        if dtype in dtypes.FLOATS:
            usual = self.numbers.integers(-3, 4, shape) if self._is_whole else self.numbers.standard_normal(shape)
            rare = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, 100, -100], dtype)
        else:
            limits = np.iinfo(dtype)
            usual = self.numbers.integers(max(limits.min, -9), 10, shape)
            rare = np.array([limits.min, limits.min + 1, limits.max, limits.max // 2 + 1, limits.bits], dtype)
        share = self.pick(0.003, 0.03, 0.2) if extremes else 0
        usual = np.asarray(usual).astype(dtype)
        return np.where(self.numbers.random(shape) < share, self.numbers.choice(rare, shape), usual).astype(dtype)
