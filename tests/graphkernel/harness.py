"""Builds small graphs, runs the passes over them on a device that takes anything, and compares before with after."""

from collections import Counter

import numpy as np

import mindrt_graphkernel
from mindrt import operators as op
from mindrt.backend import (
    DEFAULT_LAYOUT,
    Builder,
    DeviceContext,
    FunctionKernel,
    Fusion,
    FusionSupport,
    KernelInfo,
    Layout,
    Operator,
    Options,
    PassContext,
    Sizes,
    ValueType,
    dtypes,
    prune,
    verify,
)
from mindrt.compiler.layouts import Boundary, choose_layouts
from tests.graphkernel.interpreter import fold, run_graph

OPERATORS = {operator for operator in vars(op).values() if isinstance(operator, Operator)}
SUPPORT = FusionSupport(
    operators={o for o in OPERATORS if o.fusion in (Fusion.ELEMENTWISE, Fusion.REDUCTION) and not o.decomposition},
    anchors={op.matmul, op.attention, op.banded_attention, op.convolution},
)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])


class AnyDevice(DeviceContext):
    """Says that it has a kernel for every node. The interpreter does the running."""

    def __init__(self, support=SUPPORT, declines=lambda node: None, random=None):
        """With a `random` generator it gives nodes arbitrary layouts; otherwise convolutions are channels-last."""
        super().__init__(Options(device="any"))
        self.support, self.declines, self.random = support, declines, random

    upload = download = staticmethod(np.asarray)

    def kernel(self, node):
        return self.declines(node) or FunctionKernel(node, print)

    def target(self, detailed=False):
        return "any (imaginary)" if detailed else "any"

    @property
    def fusion(self):
        return self.support

    def layouts(self, node, offered):
        if self.random:
            wanted = [
                layout if self.random.random() < 0.7 else self._any(x)
                for x, layout in zip(node.inputs, offered, strict=True)
            ]
            return wanted, [self._any(value) for value in node.outputs]
        if node.operator is op.convolution:
            last = Layout.channels_last(node.output.rank)
            return [last, DEFAULT_LAYOUT], [last]
        if node.operator.fusion is Fusion.ELEMENTWISE and node.inputs[0].rank == node.output.rank:
            return offered, offered[:1]
        return None

    def _any(self, value):
        return (
            Layout(tuple(self.random.permutation(value.rank).tolist()))
            if self.random.random() < 0.3
            else DEFAULT_LAYOUT
        )


def build(function, *types):
    """The graph of `function`. A type is a float32 shape, or a `ValueType`."""
    with Builder() as builder:
        inputs = [builder.input(t if isinstance(t, ValueType) else ValueType(dtypes.FLOAT32, t)) for t in types]
        results = function(*inputs)
    return prune(builder.finish(results if isinstance(results, tuple | list) else [results]))


def context_for(device=None, **options):
    select = lambda node: KernelInfo.plain(node, device.name)  # noqa: E731
    return PassContext(Options(**options), device, fold, select)


def _apply(passes, graph, context):
    for each in sorted(passes, key=lambda each: -each.priority):
        graph = each.run(graph, context)
        verify(graph)
    return graph


def rewritten(graph, device=None, **options):
    return _apply(mindrt_graphkernel.mindrt_passes_before_selection(), graph, context_for(device, **options))


def selected(graph, device):
    for node in graph.nodes:
        node.info = KernelInfo.plain(node, device.name)
    return choose_layouts(graph, Boundary(device), {device.name: device})


def fused(graph, device=None, **options):
    device = device or AnyDevice()
    passes = mindrt_graphkernel.mindrt_passes_after_selection()
    return _apply(passes, selected(graph, device), context_for(device, **options))


def counts(graph):
    """How many nodes of each operator, by name."""
    return Counter(node.operator.name for node in graph.nodes)


def kernels(graph):
    """For each node, the names of the operators in it that are not views."""
    groups = (node.bodies["body"].nodes if node.operator is op.fused else [node] for node in graph.nodes)
    return [
        " ".join(
            n.operator.name for n in group if n.operator.fusion is not Fusion.VIEW and n.operator is not op.relayout
        )
        for group in groups
    ]


def draw(graph, sizes, seed=0, special=False):
    """Inputs under the `sizes` of the symbols. Under `special`, some floats are NaN, infinite or zero."""
    random, arrays = np.random.default_rng(seed), []
    for value in graph.inputs:
        shape = Sizes(sizes).of(value.shape)
        array = random.standard_normal(shape) if value.dtype in dtypes.FLOATS else random.integers(0, 2, shape)
        if special and value.dtype in dtypes.FLOATS:
            array = np.where(random.random(shape) < 0.1, random.choice(SPECIAL, shape), array)
        arrays.append(np.asarray(array, value.dtype))
    return arrays


def assert_same(before, after, arrays, tolerance=2e-5):
    for expected, found in zip(run_graph(before, arrays), run_graph(after, arrays), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
