"""Discovery, and each kind of hook."""

import sys
import types
from importlib import metadata

import numpy as np
import pytest

import mindrt
from mindrt import backend
from mindrt import operators as op
from mindrt.hooks import registry
from tests.core.probe import Probe, chain, floats, graph_of, only


@pytest.fixture
def install(monkeypatch):
    """Replaces the installed entry points by the real CPU plugin, if wanted, and some modules."""

    def install(modules, cpu=True):
        entries = [entry for entry in metadata.entry_points(group="mindrt") if cpu and entry.name == "cpu"]
        for name, attributes in modules.items():
            entries.append(metadata.EntryPoint(name, f"plugin_{name}", "mindrt"))
            if attributes is not None:
                monkeypatch.setitem(sys.modules, f"plugin_{name}", types.ModuleType(f"plugin_{name}"))
                vars(sys.modules[f"plugin_{name}"]).update(attributes)
        monkeypatch.setattr(metadata, "entry_points", lambda group: entries)
        registry.installed.cache_clear()

    yield install
    registry.installed.cache_clear()


def test_a_broken_plugin_is_reported_and_breaks_nothing_else(install):
    def unusable(options):
        raise mindrt.DeviceError("no card is plugged in")

    install(
        {
            "absent": None,
            "future": {"INTERFACE_VERSION": 99},
            "misspelt": {"mindrt_device": backend.hookimpl(lambda: None)},
            "raising": {"mindrt_devices": backend.hookimpl(lambda: 1 / 0)},
            "card": {"mindrt_devices": backend.hookimpl(lambda: [backend.DeviceFactory("card", unusable)])},
        }
    )
    reasons = {device.name: device.reason for device in mindrt.devices()}
    assert reasons.pop("cpu") is None
    expected = {
        "absent": "No module named",
        "future": "version 99",
        "misspelt": "unknown hook 'mindrt_device'",
        "raising": "ZeroDivisionError",
        "card": "no card",
    }
    assert {name: expected[name] in reason for name, reason in reasons.items()} == dict.fromkeys(expected, True)
    assert only(mindrt.load(chain(1)).run({"x": floats(1)})).tolist() == [-1]
    with pytest.raises(mindrt.DeviceError, match="no card is plugged in"):
        mindrt.load(chain(1), device="card")
    with pytest.raises(mindrt.DeviceError, match=r"install the package mindrt-torch-cuda.*'future' did not load"):
        mindrt.load(chain(1), device="cuda:1")


def test_with_no_host_folding_is_skipped_and_a_declined_node_names_the_remedy(install):
    install({}, cpu=False)
    with pytest.raises(mindrt.DeviceError, match=r"mindrt-cpu.*No backend is installed"):
        mindrt.load(chain(1))
    probe = Probe()
    model = probe.load(graph_of(lambda x: op.add(x, op.negative(floats(1))), x=["n"]))
    assert only(model.run({"x": floats(5)})).tolist() == [4]
    assert probe.names("launch") == ["negative", "add"]
    with pytest.raises(mindrt.UnsupportedError, match=r"(?s)tanh.*sin.*Install mindrt-cpu"):
        probe.load(graph_of(lambda x: [op.tanh(x), op.sin(x)], x=["n"]))


def test_constants_are_folded_on_the_host():
    probe = Probe()
    probe.load(graph_of(lambda x: op.add(x, op.negative(floats(1))), x=["n"])).run({"x": floats(5)})
    assert probe.names("launch") == ["add"]


def test_passes_run_by_priority_on_either_side_of_selection():
    seen = []

    def noting(name, priority):
        def run(graph, context):
            backend.verify(graph)
            seen.append((name, graph.nodes[0].info is not None))
            return graph

        return backend.Pass(name, run, priority)

    class Plugin:
        @backend.hookimpl
        def mindrt_passes_before_selection(self):
            return [noting("low", -500), noting("high", 500)]

        @backend.hookimpl
        def mindrt_passes_after_selection(self):
            return [noting("after", 1000)]

    mindrt.load(chain(1), plugins=[Plugin()])
    assert seen == [("high", False), ("low", False), ("after", True)]
    mindrt.load(chain(1))
    assert len(seen) == 3


def test_a_plugin_can_take_a_whole_stretch():
    class Whole(backend.OpActor):
        def __init__(self, part):
            super().__init__(f"{len(part.nodes)} nodes at once", part.inputs, part.outputs)
            self.sign, self.device = (-1) ** len(part.nodes), part.device

        def run(self, frame, inputs):
            return [backend.DeviceTensor.wrap(inputs[0].array * np.float32(self.sign), self.device)]

    class Plugin:
        @backend.hookimpl
        def mindrt_actors(self):
            return [backend.ActorFactory("whole", Whole)]

    probe = Probe()
    model = probe.load(chain(3), plugins=[Plugin()])
    assert only(model.run({"x": floats(1, 2)})).tolist() == [-1, -2]
    assert "3 nodes at once" in model.explain()
    assert probe.names("launch") == []


def test_a_plugin_can_read_its_own_kind_of_model():
    class Plugin:
        @backend.hookimpl
        def mindrt_front_ends(self):
            return [backend.FrontEnd("chains", lambda source, options: Chain(source) if type(source) is int else None)]

    class Chain(int):
        def build(self, context):
            graph = chain(self)
            types = [backend.TensorType.of(value.type) for value in (*graph.inputs, *graph.outputs)]
            return graph, backend.Signature({"x": types[0]}, {"y": types[1]}, metadata={"length": str(int(self))})

    model = mindrt.load(3, plugins=[Plugin()])
    assert (model.run({"x": [1]})["y"].tolist(), model.metadata) == ([-1], {"length": "3"})


def test_a_fused_group_that_does_not_compile_runs_as_its_body():
    class Plugin(Probe):
        @backend.hookimpl
        def mindrt_passes_after_selection(self):
            return [backend.Pass("all in one", fuse_all)]

    def fuse_all(graph, context):
        body, inputs = backend.extract(graph.nodes, graph.outputs)
        node = backend.Node(op.fused, inputs, {"body": body, "loops": None})
        node.outputs = (backend.Value(graph.outputs[0].type, producer=node),)
        node.info = backend.KernelInfo.plain(node, "probe")
        return backend.Graph(graph.inputs, node.outputs, (node,), graph.checks, graph.defines)

    model = Plugin().load(chain(3))
    assert only(model.run({"x": floats(1)})).tolist() == [-1]
    assert model.explain().count("its fused group runs unfused: it declined: the probe lacks it") == 3


def test_an_own_plugin_that_is_broken_is_refused():
    with pytest.raises(mindrt.InputError, match="version 0"):
        mindrt.load(chain(1), plugins=[types.SimpleNamespace(INTERFACE_VERSION=0)])
