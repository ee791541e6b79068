"""What selection decides for a node: its device, and the dtype in which it computes."""

import numpy as np
import pytest

import mindrt
from benchmarks import zoo
from mindrt.backend import (
    Declined,
    DeviceFactory,
    FunctionKernel,
    FusionSupport,
    KernelTable,
    Narrowing,
    Pass,
    ValueType,
    constant,
    dtypes,
    hookimpl,
)
from mindrt.backend import operators as op
from mindrt_cpu.device import NumpyDevice
from mindrt_cpu.native.device import NativeDevice
from mindrt_graphkernel import CallbackImpl, CallbackImplWithInferShape
from tests.least_backend import LeastDevice
from tests.torch_cuda.graphs import assert_close, build, draw, encoder, run, sentences


def load(source, device, plugins=(), **options):
    class Plugin:
        @hookimpl
        def mindrt_devices(self):
            return [DeviceFactory("mine", device)]

    return mindrt.load(source, device="mine", plugins=[Plugin(), *plugins], **options)


class Spy:
    """Keeps the graph that the passes after selection are given."""

    @hookimpl
    def mindrt_passes_after_selection(self):
        return [Pass("spy", self.keep)]

    def keep(self, graph, context):
        self.products = [node for node in graph.nodes if node.operator.factors]
        self.callbacks = CallbackImpl(context), CallbackImplWithInferShape(context)
        return graph


class Bytes(NativeDevice):
    """Says that it narrows products with weights, and notes what it is told when it builds."""

    def __init__(self, options):
        super().__init__(options)
        Bytes.anchors = []

    def narrowing(self, node, dtype):
        if node.operator is not op.matmul:
            return None
        return Declined("it has no weight") if node.inputs[1].constant is None else Narrowing.IN_KERNEL

    def kernel(self, node):
        if node.info and node.operator is op.fused:
            Bytes.anchors.append([nest.anchor.compute_dtype for nest in node.attributes["loops"] if nest.anchor])
        return super().kernel(node)


@pytest.mark.parametrize(
    ("device", "precision", "stored"), [(NativeDevice, "float16", dtypes.FLOAT16), (Bytes, "int8", dtypes.FLOAT32)]
)
def test_the_two_callbacks_differ_on_a_models_products(device, precision, stored):
    spy = Spy()
    load(encoder(), device, [spy], precision=precision)
    selected, inferred = spy.callbacks
    products = [node for node in spy.products if node.operator is op.matmul]
    assert products
    for node in products:
        assert selected.input_type(node) == selected.output_type(node) == np.dtype(precision)
        assert inferred.input_type(node) == inferred.output_type(node) == dtypes.FLOAT32
        assert node.output.dtype == stored


def test_each_anchor_of_a_group_has_its_own_choice():
    def function(x, y):
        return op.concat(op.matmul(x, constant(np.eye(8, dtype=np.float32) * 2)), op.matmul(x, y), axis=0)

    graph = build(function, (8, 8), (8, 8))
    model = load(graph, Bytes, precision="int8")
    assert Bytes.anchors[-1] == [dtypes.INT8, None]
    assert "(computes in int8) (stays float32: it has no weight)" in model.explain()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_device_without_such_kernels_says_so_and_converts_nothing(precision):
    model, feeds = load(encoder(), NumpyDevice, precision=precision), sentences(2, 5)
    assert f"stays float32: mine has no {precision} kernels" in model.explain()
    assert f"{precision}[" not in model.explain()
    assert_close(run(model, feeds), run(load(encoder(), NumpyDevice), feeds), 0)


def test_a_product_stays_on_a_device_that_declines_it_in_16_bits():
    model = load(build(op.matmul, (4, 4), (4, 4)), LeastDevice, precision="float16", fallback=False)
    assert "stays float32: only float32 is supported" in model.explain()


def test_the_products_of_a_whole_graph_are_narrowed():
    bodies = []

    class Whole(NumpyDevice):
        fusion = FusionSupport(operators={op.matmul, op.exp, op.convert}, whole_graphs=True)

        def kernel(self, node):
            if node.operator is not op.fused:
                return super().kernel(node)
            bodies.append(node.bodies["body"])
            return FunctionKernel(node, lambda *inputs, **attributes: None)

    load(build(lambda x, y: op.exp(op.matmul(x, y)), (4, 4), (4, 4)), Whole, precision="float16")
    found = {node.operator: node.output.dtype for node in bodies[-1].nodes}
    assert (found[op.matmul], found[op.exp]) == (dtypes.FLOAT16, dtypes.FLOAT32)


def test_a_device_that_can_say_what_it_declines_builds_each_kernel_once():
    built = []

    class Frugal(NumpyDevice):
        def declines(self, node):
            return None

        def kernel(self, node):
            built.append(node.operator)
            return super().kernel(node)

    load(build(lambda x: op.sin(op.exp(x)), (4,)), Frugal)
    assert built == [op.exp, op.sin]


class Narrow(LeastDevice):
    """Stores two dtypes, and knows nothing of others."""

    def stores(self, dtype):
        return dtype in (dtypes.FLOAT32, dtypes.INT32)

    def upload(self, array):
        if not self.stores(array.dtype):
            raise TypeError(array.dtype)
        return super().upload(array)


def test_a_device_of_two_dtypes_runs_minilm_with_the_rest_on_the_host():
    model, feeds = load(zoo.path("minilm"), Narrow), zoo.feeds("minilm", 1, 4)
    assert_close(model.run(feeds).values(), mindrt.load(zoo.path("minilm"), fuse=False).run(feeds).values(), 1e-4)
    assert "least matmul on mine" in model.explain()
    assert "fell back from mine: it stores no int64" in model.explain()


def test_feeds_go_to_their_first_reader_and_results_come_from_where_they_are_made():
    graph = build(lambda x, y: (op.sin(x), op.exp(y)), (4,), (4,))
    model, feeds = load(graph, LeastDevice), draw(graph)
    assert "copy from" not in model.explain()
    assert_close(run(model, feeds), [np.sin(feeds[0]), np.exp(feeds[1])])
    kept = run(model, feeds, to_host=False)
    assert [tensor.device for tensor in kept] == ["mine", "mine"]
    assert_close(run(model, kept), [np.sin(np.sin(feeds[0])), np.exp(np.exp(feeds[1]))])


def test_control_flow_keeps_what_the_device_cannot_store_on_the_host():
    def function(x, count):
        def step(trip, going, x, count):
            (x,) = op.cond(op.less(count, 2), lambda: [op.add(x, x)], lambda: [op.multiply(x, x)])
            return going, x, op.add(count, 1)

        return op.loop(constant(np.array(3)), constant(np.array(True)), [x, count], step)

    model = load(build(function, (2,), ValueType(dtypes.INT64, ())), Narrow)
    x, count = run(model, [np.float32([1, 2]), np.array(0)])
    assert (x.tolist(), count) == ([16, 64], 3)


def test_without_fallback_a_dtype_that_is_not_stored_is_named():
    with pytest.raises(mindrt.UnsupportedError, match="it stores no float64"):
        load(build(op.add, *[ValueType(dtypes.FLOAT64, (2,))] * 2), Narrow, fallback=False)


def test_a_device_that_does_not_say_what_it_stores_is_told_to():
    class Silent(LeastDevice):
        def upload(self, array):
            raise TypeError("no such dtype")

    model = load(build(op.add, *[ValueType(dtypes.INT64, (2,))] * 2), Silent)
    with pytest.raises(mindrt.UnsupportedError, match=r"could not upload int64: no such dtype.*`stores`"):
        run(model, [np.arange(2)] * 2)


def test_a_kernel_that_is_registered_again_loses_the_old_objection():
    table, (node,) = KernelTable("mine"), build(op.exp, (2,)).nodes
    table.register(op.exp, unless=lambda node: "never")(np.exp)
    assert table.kernel(node) == Declined("never")
    table.register(op.exp)(np.exp)
    assert table.kernel(node).function is np.exp
