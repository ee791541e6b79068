"""Compares native kernels with NumPy's over many shapes, on buffers that show any stray read or write."""

import ctypes
import mmap
import re
import sys

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import mindrt
from mindrt.backend import Builder, DeviceFactory, Symbol, ValueType, dtypes, hookimpl
from mindrt_cpu.native.device import NativeDevice
from mindrt_cpu.runtime.target import TARGETS

WIDTHS = [name for name, target in TARGETS.items() if not target.dot_dtype]
"""The targets that differ in their vectors and tiles."""
SIZES = (0, 1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 33, 75)
TOLERANCES = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-12}
FILLER = 0xFF
"""As a float these bytes are NaN, so a stray read spoils the result."""


def forbid(address):
    """Make any touch of the page at `address` a fault."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(ctypes.c_int()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


class GuardedDevice(NativeDevice):
    """Every buffer has guard bytes before it, and ends at a page that cannot be touched."""

    direct = False

    def begin(self, control):
        self.guards = []

    def synchronize(self, control):
        assert all((guard == FILLER).all() for guard in self.guards), "a kernel wrote before the start of a buffer"

    def upload(self, array):
        copy = self._guarded(array.shape, array.dtype)
        copy[...] = array
        return copy

    def empty(self, type, layout):
        if layout.order:
            return super().empty(type, layout)
        return self._guarded(type.shape, type.dtype)

    def _guarded(self, shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        end = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
        pages[:end] = FILLER
        forbid(pages.ctypes.data + end)
        vars(self).setdefault("guards", []).append(pages[: end - size])
        return pages[end - size : end].view(dtype).reshape(shape)


class Plugin:
    INTERFACE_VERSION = 1

    @hookimpl
    def mindrt_devices(self):
        return [DeviceFactory("guarded", GuardedDevice, option_names=("tiles",))]


def graph_of(function, *types):
    """`types` are written like "float32[batch, 3]"."""
    symbols = {}

    def size(word):
        return int(word) if word.isdigit() else symbols.setdefault(word, Symbol(word))

    with Builder() as builder:
        inputs = []
        for text in types:
            dtype, *shape = re.findall(r"\w+", text)
            inputs.append(builder.input(ValueType(np.dtype(dtype), tuple(map(size, shape)))))
        results = function(*inputs)
        return builder.finish(results if isinstance(results, tuple | list) else [results])


def load_guarded(graph, tiles=None, **options):
    return mindrt.load(graph, device="guarded", plugins=[Plugin()], device_options={"tiles": tiles}, **options)


def draw(random, dtype, shape):
    if dtype in dtypes.FLOATS:
        return random.standard_normal(shape).astype(dtype)
    if dtype == dtypes.BOOL:
        return np.asarray(random.random(shape) < 0.7)
    return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance, wide = TOLERANCES[expected.dtype], expected.astype(np.float64)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=1)
    np.testing.assert_allclose(actual.astype(np.float64), wide, rtol=tolerance, atol=tolerance * scale)


def compare(native, plain, feeds):
    feeds = {f"input_{index}": feed for index, feed in enumerate(feeds)}
    for actual, expected in zip(native.run(feeds).values(), plain.run(feeds).values(), strict=True):
        assert_same(actual, expected)


def load_both(function, *types, kernel="native", **options):
    """The guarded native Model, which must have no NumPy kernel, and NumPy's."""
    graph = graph_of(function, *types)
    native = load_guarded(graph, **options)
    assert kernel in native.explain() and not re.search("(?i)numpy|failed", native.explain()), native.explain()
    return graph, native, mindrt.load(graph, fuse=False, device_options={"native": False})


def check(function, *types, sizes=None, adjust=lambda *feeds: feeds, examples=25, **options):
    """Each symbol is drawn from `sizes[name]`, or else from `SIZES`. `adjust` may change the random inputs."""
    graph, native, plain = load_both(function, *types, **options)
    names = sorted({size.name for value in graph.inputs for size in value.shape if isinstance(size, Symbol)})
    compiled = native.stats().compiles

    @settings(max_examples=examples, deadline=None, derandomize=True, database=None)
    @given(st.fixed_dictionaries({name: st.sampled_from((sizes or {}).get(name, SIZES)) for name in names}))
    def agree(chosen):
        random = np.random.default_rng(0)
        shapes = ([chosen.get(str(size), size) for size in value.shape] for value in graph.inputs)
        feeds = [draw(random, value.dtype, shape) for value, shape in zip(graph.inputs, shapes, strict=True)]
        compare(native, plain, adjust(*feeds))

    agree()
    assert native.stats().compiles == compiled
