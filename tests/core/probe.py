"""A device whose every step can be watched, held up or made to fail, and helpers for graphs built by hand."""

import threading
import weakref
from collections import defaultdict

import numpy as np

import mindrt
from mindrt import operators as op
from mindrt.backend import (
    Builder,
    Declined,
    DeviceContext,
    DeviceFactory,
    Kernel,
    Origin,
    Symbol,
    ValueType,
    at,
    dtypes,
    hookimpl,
)

PATIENCE = 30
"""Seconds after which a wait for an event counts as a hang."""
STRATEGIES = ["merged", "per-kernel"]

FUNCTIONS = {
    op.add: np.add,
    op.multiply: np.multiply,
    op.negative: np.negative,
    op.exp: np.exp,
    op.less: np.less,
    op.matmul: np.matmul,
    op.reshape: lambda x, shape: x.reshape(shape),
    op.nonzero: lambda x: np.flatnonzero(x),
}


class Probe:
    """A plugin with the device "probe". `on[step, node name]` holds a function to call at that step."""

    def __init__(self, *, fills=False):
        self.fills = fills
        self.log = []
        self.on = {}
        self.alive = weakref.WeakValueDictionary()
        """Every buffer that a kernel has produced and that something still holds."""
        self.most_alive = 0

    @hookimpl
    def mindrt_devices(self):
        return [DeviceFactory("probe", lambda options: _Device(options, self))]

    def load(self, graph, **options):
        """Unfused, so that the nodes that run are those of the graph."""
        return mindrt.load(graph, device="probe", fuse=False, plugins=[self, *options.pop("plugins", ())], **options)

    def step(self, step, name=""):
        self.log.append((step, name))
        self.on.get((step, name), lambda: None)()

    def names(self, step):
        return [name for each, name in self.log if each == step]

    def track(self, array):
        self.alive[id(array)] = array
        self.most_alive = max(self.most_alive, len(self.alive))
        return array


class _Device(DeviceContext):
    def __init__(self, options, probe):
        super().__init__(options)
        self.probe = probe

    def upload(self, array):
        self.probe.step("upload")
        return array

    def download(self, array):
        self.probe.step("download")
        return array

    def empty(self, type, layout):
        self.probe.step("allocate")
        return self.probe.track(np.empty(type.shape, type.dtype))

    def kernel(self, node):
        return _Kernel(node, self.probe) if node.operator in FUNCTIONS else Declined("the probe lacks it")


class _Kernel(Kernel):
    def __init__(self, node, probe):
        self.node, self.probe = node, probe
        self.name = node.origins[0].name if node.origins else node.operator.name
        self.fills = probe.fills and not node.defines

    def prepare(self):
        self.probe.step("prepare", self.name)

    def resize(self, sizes):
        self.probe.step("resize", self.name)
        attributes = {name: sizes.resolve(value) for name, value in self.node.attributes.items()}

        def launch(inputs, outputs, workspaces, control):
            self.probe.step("launch", self.name)
            result = np.asarray(FUNCTIONS[self.node.operator](*inputs, **attributes))
            if not self.fills:
                return [self.probe.track(result)]
            outputs[0][...] = result
            return outputs

        return launch


class Gate:
    """Holds up whoever calls it, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, *arrays):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return arrays[0] if arrays else None

    def wait(self):
        assert self.reached.wait(PATIENCE)

    def open(self):
        self.opened.set()


def raiser(error):
    def fail(*_):
        raise error

    return fail


def named(name, operator, *inputs, **attributes):
    with at(Origin(getattr(operator, "name", "Function"), name)):
        return operator(*inputs, **attributes)


def graph_of(function, **inputs):
    """The graph of `function`. An input is a shape of numbers and names, a (dtype, shape) pair, or None."""
    symbols = defaultdict(lambda: None)

    def size(part, source):
        if isinstance(part, str) and symbols[part] is None:
            symbols[part] = Symbol(part, f"input {source!r}")
        return symbols[part] if isinstance(part, str) else part

    with Builder() as builder:
        values = []
        for name, form in inputs.items():
            dtype, shape = form if isinstance(form, tuple) else (dtypes.FLOAT32, form)
            type = None if form is None else ValueType(np.dtype(dtype), tuple(size(part, name) for part in shape))
            values.append(builder.input(type, name))
        results = function(*values)
        return builder.finish(results if isinstance(results, tuple | list) else [results])


def chain(length):
    """Negates a vector `length` times, in nodes called "0", "1" and so on."""

    def build(x):
        for index in range(length):
            x = named(str(index), op.negative, x)
        return x

    return graph_of(build, x=["n"])


def floats(*numbers):
    return np.array(numbers, np.float32)


def only(results):
    (result,) = results.values()
    return result
