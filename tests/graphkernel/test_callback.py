"""What each callback answers, row by row, and that real models go through both."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import mindrt
from benchmarks import zoo
from mindrt import operators as op
from mindrt.backend import DEFAULT_LAYOUT, KernelInfo, Layout, Symbol, constant, dtypes
from mindrt_graphkernel import CallbackImpl, CallbackImplWithInferShape
from mindrt_graphkernel.fusion.assembly import Assembly
from tests.graphkernel.harness import AnyDevice, build, context_for

B = Symbol("batch")
SHAPE, LAST = (B, 3, 5, 7), Layout.channels_last(4)


@pytest.fixture
def selected():
    return CallbackImpl(context_for(AnyDevice()))


@pytest.fixture
def inferred():
    return CallbackImplWithInferShape(context_for(AnyDevice()))


@pytest.fixture
def graph():
    """Two nodes on another device, channels-last and computed in float16. The second also reads a constant."""
    graph = build(lambda x: op.add(op.exp(x), constant(np.ones((3, 1, 1)), x.dtype)), SHAPE)
    for node in graph.nodes:
        node.info = KernelInfo("other", (LAST, DEFAULT_LAYOUT)[: len(node.inputs)], (LAST,), dtypes.FLOAT16)
    return graph


def test_the_two_differ_on_a_channels_last_float16_node(selected, inferred, graph):
    node = graph.nodes[1]
    assert (selected.uses_device_info, inferred.uses_device_info) == (True, False)
    assert selected.input_shape(node) == selected.output_shape(node) == (B, 5, 7, 3)
    assert selected.input_type(node) == selected.output_type(node) == dtypes.FLOAT16
    assert selected.input_format(node) == selected.output_format(node) == LAST
    assert (selected.input_format(node, 1), selected.input_shape(node, 1)) == (DEFAULT_LAYOUT, (3, 1, 1))
    assert inferred.input_shape(node) == inferred.output_shape(node) == SHAPE
    assert inferred.input_type(node) == inferred.output_type(node) == dtypes.FLOAT32
    assert inferred.input_format(node) == inferred.output_format(node) == DEFAULT_LAYOUT
    assert (selected.processor(node), inferred.processor(node)) == ("other", "any")


def test_the_two_agree_on_what_is_inferred_and_on_the_target(selected, inferred, graph):
    node = graph.nodes[1]
    for callback in (selected, inferred):
        assert callback.input_infer_shape(node) == callback.output_infer_shape(node) == SHAPE
        assert callback.input_infer_type(node) == callback.output_infer_type(node) == dtypes.FLOAT32
        assert (callback.target(), callback.target(detailed=True)) == ("any", "any (imaginary)")
        callback.set_empty_kernel_info(node)
        assert node.info == KernelInfo()
        assert callback.processor(node) == "any"


def test_a_fused_node_takes_its_info_from_its_producers_and_its_body(selected, inferred, graph):
    nodes = graph.nodes[1:]
    expected = KernelInfo("any", (LAST, DEFAULT_LAYOUT), (LAST,), dtypes.FLOAT16)
    assert Assembly(graph, selected).fused(nodes, graph.outputs).info == expected
    assert Assembly(graph, inferred).fused(nodes, graph.outputs).info is None


def test_a_basic_node(selected, inferred, graph):
    node = graph.nodes[1]
    inferred.set_basic_kernel_info(node, [LAST])
    assert node.info == KernelInfo(output_layouts=(LAST,))
    selected.set_basic_kernel_info(node, [DEFAULT_LAYOUT])
    assert node.info == KernelInfo("any", (LAST, DEFAULT_LAYOUT), (DEFAULT_LAYOUT,))


def test_resetting_selects_again(selected, inferred, graph):
    node, before = graph.nodes[1], graph.nodes[1].info
    inferred.reset_kernel_info(node)
    assert node.info is before
    selected.reset_kernel_info(node)
    assert node.info == KernelInfo.plain(node, "any")


def test_resetting_listed_inputs_keeps_the_rest(selected, inferred, graph):
    node, odd = graph.nodes[1], Layout((1, 0, 2))
    node.info = stale = replace(node.info, input_layouts=(DEFAULT_LAYOUT, odd))
    inferred.reset_input_kernel_info(node, [0])
    assert node.info is stale
    selected.reset_input_kernel_info(node, [0])
    assert node.info == replace(stale, input_layouts=(LAST, odd))


def test_the_infer_variant_needs_no_backend():
    program = """
import sys
sys.modules["mindrt_cpu"] = sys.modules["mindrt_torch_cuda"] = None
import mindrt_graphkernel
from mindrt.backend import Builder, Options, PassContext, ValueType, dtypes, operators as op
with Builder() as builder:
    x = builder.input(ValueType(dtypes.FLOAT32, (3,)))
    graph = builder.finish([op.divide(1, op.add(1, op.exp(op.negative(x))))])
for each in mindrt_graphkernel.mindrt_passes_before_selection():
    graph = each.run(graph, PassContext(Options()))
print(*(node.operator for node in graph.nodes))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "sigmoid\n"


def test_loading_minilm_uses_both_and_leaves_seven_kernels_a_layer(monkeypatch):
    asked, answer = Counter(), CallbackImpl.output_infer_shape
    monkeypatch.setattr(
        CallbackImpl, "output_infer_shape", lambda self, *node: asked.update([type(self)]) or answer(self, *node)
    )
    model = mindrt.load(zoo.path("minilm"))
    assert set(asked) == {CallbackImpl, CallbackImplWithInferShape}
    assert len(model._main.build.built.graph.nodes) == 3 + 6 * 7
