"""A stand-in for a GPU, under which `device="cuda"` runs the backend's own CUDA code on host memory.

It computes at once, but it keeps CUDA's rules, and raises or spoils memory where a GPU would:

- Host and device tensors do not mix, and the host reads the device's only through a copy.
- A stream reads what another wrote only after waiting for it, and after `record_stream`.
- A copy into pinned memory that does not block arrives when the host waits.
- New memory holds rubbish.
- A capture computes nothing, and allows no waiting, reading on the host or copy from ordinary memory.
- A replay uses the addresses that were captured, and overwrites the memory of the other graphs in its pool.

It keeps two rules of Torch 2.11 as well:

- cuBLAS gets a workspace at a thread's first product on a stream, from whichever pool is then in use. Emptying the
  cache frees it if that pool has ended, or if it is ordinary memory and Torch has forgotten it.
- After a capture that could not be ended, the allocator of pinned memory goes on recording: it refuses the pool to any
  other capture, and asks the failed graph about each allocation.

With `computes` off, products, generated kernels and replays are only counted, so that models of full size can be run.
"""

import itertools
import threading
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mindrt_torch_cuda import opening
from mindrt_torch_cuda.capturing import Capturer
from mindrt_torch_cuda.queues import CudaQueue
from mindrt_torch_cuda.triton_kernels import compiler
from mindrt_torch_cuda.triton_kernels.interpreter import Interpreter

GPU = torch.device("cuda", 0)
RUBBISH = 0xFF
"""NaN in every kind of float, and -1 in an index."""
_READS = {"item", "tolist", "numpy", "__array__", "__int__", "__float__", "__bool__", "nonzero"}
_INQUIRIES = {
    *("__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point", "numel"),
    *("size", "storage_offset", "stride", "untyped_storage"),
}
_DISGUISE = {"device": GPU, "is_cuda": True}
_UNINITIALISED = {"empty", "empty_strided", "new_empty"}
_PRODUCTS = {"matmul", "mm", "addmm"}
_numbers = itertools.count(1)


class BrokenRule(BaseException):
    """Not an `Exception`, so that no fallback of the backend's can hide it."""


def require(condition, message):
    if not condition:
        raise BrokenRule(message)


@dataclass(eq=False)
class Stream:
    gpu: "Gpu"
    cuda_stream: int = field(default_factory=lambda: next(_numbers))
    seen: Counter = field(default_factory=Counter)
    """For each stream, itself too, how many of its launches are certain to be done before this one's next."""
    capture: "Graph | None" = None

    def wait_stream(self, other):
        require(not (self.capture or other.capture), "a capture was joined to another stream")
        self.seen |= other.seen

    def synchronize(self):
        """The backend never calls this, so tests use it to spoil a capture."""
        self.capture.invalid = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def record_event(self):
        return SimpleNamespace(synchronize=partial(self.gpu.wait, self, self.seen[self]))


@dataclass
class Allocation:
    home: Stream
    writer: Stream
    written: int = 0
    users: set = field(default_factory=set)


@dataclass(eq=False)
class Workspace:
    pool: object
    """None for ordinary memory."""
    freed: bool = False


class MemPool:
    def __init__(self, gpu):
        self.id = (0, next(_numbers))
        gpu.pools[self.id] = weakref.WeakSet([self])


class Graph:
    def __init__(self, gpu):
        self.gpu = gpu
        self.launches = []
        self.memory = set()
        self.workspaces = set()
        self.invalid = False

    def capture_begin(self, pool, capture_error_mode):
        stream = self.gpu.stream
        require(stream is not self.gpu.default, "the default stream cannot be captured")
        require(not self.gpu.capturing, "two captures at once")
        require(pool not in self.gpu.pools or self.gpu.pools[pool], "the pool ended with its last graph")
        require(pool not in self.gpu.recording_pinned, "pinned memory is still being recorded for this pool")
        self.gpu.pools.setdefault(pool, weakref.WeakSet()).add(self)
        self.gpu.recording.add(pool)
        self.gpu.recording_pinned[pool] = weakref.ref(self)
        self._pool, self.gpu.capturing, stream.capture = pool, True, self

    def capture_end(self):
        require(self.gpu.stream.capture is self, "a capture must end on its own stream")
        self.gpu.stream.capture, self.gpu.capturing = None, False
        self.spoil()
        if self.invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nSearch for...")
        self.gpu.recording.remove(self._pool)
        del self.gpu.recording_pinned[self._pool]

    def pool(self):
        return self._pool

    def note(self, function, arguments, results):
        """A graph keeps its pool's memory, but of any other tensor only the address."""
        self.memory.update(tensor.untyped_storage() for tensor in results)
        self.launches.append((function, tree_map_only(torch.Tensor, self._pointer, arguments), results))

    def _pointer(self, tensor):
        if tensor.untyped_storage() in self.memory or not tensor.numel():
            return partial(torch.Tensor.detach, tensor)
        form = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        return partial(self.gpu.at, tensor.untyped_storage().data_ptr(), *form)

    def spoil(self):
        for storage in self.memory:
            storage.fill_(RUBBISH)

    def replay(self):
        gpu = self.gpu
        with gpu.lock, torch._C.DisableTorchFunction():
            require(gpu.stream is gpu.default, "a replay is out of order with the other kernels")
            require(not any(it.freed for it in self.workspaces), "a replay uses a workspace that has been freed")
            gpu.counts["replays"] += 1
            if not gpu.computes:
                return
            for graph in gpu.pools[self._pool]:
                graph.spoil()
            for function, arguments, results in self.launches:
                args, kwargs = tree_map_only(partial, lambda pointer: pointer(), arguments)
                for kept, fresh in zip(results, _tensors(function(*args, **kwargs)), strict=False):
                    kept.copy_(fresh)


def _uncomputed_product(*operands):
    a, b = operands[-2:]
    return a.new_full((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), torch.nan)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Gpu:
    def __init__(self):
        self.default = Stream(self, 0)
        self.lock = threading.RLock()
        self.allocations = weakref.WeakKeyDictionary()
        self.pinned = weakref.WeakSet()
        self.pools = {}
        self.recording = set()
        """The pools to which the device's allocator is recording."""
        self.recording_pinned = {}
        self.workspaces = {}
        """cuBLAS's, by thread and stream."""
        self.computes = True
        self.properties = SimpleNamespace(
            name="Double", major=9, minor=0, total_memory=2**36, multi_processor_count=132
        )
        self.counts = Counter()
        """Of "launches" outside graphs, "replays", "waits" of the host, "downloads" and "staged" uploads."""
        self.sources = []
        """Those of the kernels that have been loaded."""
        self.grids = []
        """The count of programs of each generated kernel that Python has launched or captured."""
        self.capturing = False
        self._arriving = []
        self._every_workspace = []
        self._by_address = weakref.WeakValueDictionary()
        self._thread = threading.local()

    @property
    def stream(self):
        return getattr(self._thread, "stream", self.default)

    @contextmanager
    def on(self, stream):
        outer, self._thread.stream = self.stream, stream
        try:
            yield
        finally:
            self._thread.stream = outer

    @contextmanager
    def using(self, pool, device):
        self._thread.pool = pool.id
        try:
            yield
        finally:
            self._thread.pool = None

    @contextmanager
    def watching(self):
        """Torch's modes belong to one thread, so each that launches has to enter one."""
        first, self._thread.watched = not getattr(self._thread, "watched", False), True
        try:
            with _Mode(self) if first else nullcontext():
                yield
        finally:
            self._thread.watched = not first

    def holds(self, tensor):
        return tensor.untyped_storage() in self.allocations

    def record_stream(self, tensor, stream):
        self.allocations[tensor.untyped_storage()].users.add(stream)

    def at(self, address, dtype, offset, shape, strides):
        storage = self._by_address.get(address)
        require(storage is not None, "a replay uses memory that has been freed")
        tensor = torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)
        self._order(tensor)
        return tensor

    def empty_cache(self):
        require(not self.recording, "the cache was emptied while the allocator was recording")
        for workspace in self._every_workspace:
            forgotten = workspace not in self.workspaces.values()
            workspace.freed |= forgotten if workspace.pool is None else not self.pools[workspace.pool]

    def release_pool(self, index, pool):
        """For the graph whose capture failed."""
        self.pools[pool].discard(self.recording_pinned[pool]())

    def _use_workspace(self):
        capture, key = self.stream.capture, (threading.get_ident(), self.stream)
        if key not in self.workspaces:
            self.workspaces[key] = Workspace(capture.pool() if capture else getattr(self._thread, "pool", None))
            self._every_workspace.append(self.workspaces[key])
        require(not self.workspaces[key].freed, "a product uses a workspace that has been freed")
        if capture:
            capture.workspaces.add(self.workspaces[key])

    def wait(self, stream, until):
        with self.lock, torch._C.DisableTorchFunction():
            require(not self.stream.capture, "the host waited during a capture")
            self.counts["waits"] += 1
            self.default.seen[stream] = max(self.default.seen[stream], until)
            for arrival in [each for each in self._arriving if each[0] is stream and each[1] <= until]:
                arrival[2]()
                self._arriving.remove(arrival)

    def _order(self, tensor):
        stream, allocation = self.stream, self.allocations[tensor.untyped_storage()]
        require(stream.seen[allocation.writer] >= allocation.written, "a stream did not wait for a tensor's writer")
        require(stream is allocation.home or stream in allocation.users, "a tensor changed streams unrecorded")

    def launch(self, function, args, kwargs, written=(), is_generated=False):
        """Run a function of device tensors. New tensors among its results are the device's."""
        stream, given = self.stream, _tensors((args, kwargs))
        known = {tensor.untyped_storage() for tensor in given}
        try:
            # A capture runs Torch's functions only to learn what they allocate.
            result = None if is_generated and stream.capture else function(*args, **kwargs)
        except RuntimeError as error:
            raise (
                torch.OutOfMemoryError("CUDA out of memory.") if "DefaultCPUAllocator" in str(error) else error
            ) from None
        fresh = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in known]
        if not fresh and not written:
            return result
        uninitialised = getattr(function, "__name__", "") in _UNINITIALISED
        for tensor in fresh:
            home = self.default if stream.capture else stream
            self.allocations[tensor.untyped_storage()] = Allocation(home, home)
            self._by_address[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            if uninitialised:
                tensor.untyped_storage().fill_(RUBBISH)
        if stream.capture:
            require(all(map(self.holds, given)), "a capture read host memory")
            stream.capture.note(*((list, ((), {})) if uninitialised else (function, (args, kwargs))), fresh)
        elif not uninitialised:
            self.counts["launches"] += 1
            for tensor in filter(self.holds, given):
                self._order(tensor)
            stream.seen[stream] += 1
            for tensor in (*fresh, *written):
                allocation = self.allocations[tensor.untyped_storage()]
                allocation.writer, allocation.written = stream, stream.seen[stream]
        return result

    def download(self, source, target=None):
        """Into `target`, without waiting; or else into a new tensor."""
        stream = self.stream
        require(not stream.capture, "a capture copied to the host")
        self._order(source)
        stream.seen[stream] += 1
        copy = source.clone(memory_format=torch.contiguous_format)
        if target is None:
            self.counts["downloads"] += 1
            self.wait(stream, stream.seen[stream])
            return copy
        require(target.untyped_storage() in self.pinned, "a copy into ordinary memory would block")
        self._arriving.append((stream, stream.seen[stream], partial(target.copy_, copy)))
        return target.zero_()

    def call(self, function, args, kwargs):
        name, given = getattr(function, "__name__", ""), _tensors((args, kwargs))
        ours = [tensor for tensor in given if self.holds(tensor)]
        if name == "__get__" and ours and function.__self__.__name__ in _DISGUISE:
            return _DISGUISE[function.__self__.__name__]
        if name in _INQUIRIES:
            return function(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            require(all(graph() for graph in self.recording_pinned.values()), "pinned memory asked a dead graph")
            tensor = function(*args, **kwargs)
            self.pinned.add(tensor.untyped_storage())
            return tensor
        if name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            return self._move(args[0], torch.device(args[1]))
        if name == "cpu":
            return self._move(args[0], torch.device("cpu"))
        if name == "copy_" and len(ours) == 1:
            return self.launch(function, args, {}, ours) if ours[0] is args[0] else self.download(args[1], args[0])
        if torch.device(kwargs.get("device") or "cpu").type == "cuda":
            return self.launch(function, args, {**kwargs, "device": "cpu"})
        if not ours:
            return function(*args, **kwargs)
        require(len(ours) == len(given), f"{name} was given tensors of both the host and the device")
        if name in _READS:
            require(name not in ("numpy", "__array__"), "NumPy cannot read device memory")
            self.wait(self.stream, self.stream.seen[self.stream])
        if name in _PRODUCTS:
            self._use_workspace()
            function = function if self.computes else _uncomputed_product
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        return self.launch(function, args, kwargs, _tensors(args[0] if in_place else kwargs.get("out")))

    def _move(self, tensor, device):
        if device.type == "cpu":
            return self.download(tensor) if self.holds(tensor) else tensor
        self.counts["staged"] += tensor.untyped_storage() in self.pinned
        return self.launch(torch.clone, (tensor,), {"memory_format": torch.contiguous_format})

    def triton_launch(self, source, grid, *arguments):
        require(len(arguments) == len(source.parameters), "a kernel was given the wrong number of arguments")
        with self.lock, torch._C.DisableTorchFunction():
            if grid[0]:
                tensors = arguments[: len(source.tensors)]
                require(all(map(self.holds, arguments)), "a kernel was given host memory")
                require(all(x.data_ptr() % 16 == 0 for x in tensors), "a kernel was given an unaligned address")
                self.grids.append(grid[0])
                kernel = _interpreted(source)(grid[0]) if self.computes else lambda *unread: None
                self.launch(kernel, arguments, {}, tensors[-1:], is_generated=True)


@cache
def _interpreted(source):
    program = Interpreter().request(source).result()
    return lambda count: lambda *arguments: program(count)(*arguments)


class _Mode(TorchFunctionMode):
    def __init__(self, gpu):
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with self.gpu.lock, torch._C.DisableTorchFunction():
            return self.gpu.call(function, args, dict(kwargs or {}))


class _Compiled:
    def __init__(self, gpu, source, capability):
        self.gpu, self.source = gpu, source
        gpu.sources.append(source)

    def __getitem__(self, grid):
        return partial(self.gpu.triton_launch, self.source, grid)


@contextmanager
def installed(monkeypatch):
    """Replace what the backend uses of `torch.cuda`, and Triton's compiler by its interpreter."""
    gpu, selected = Gpu(), CudaQueue.selected
    replacements = {
        "init": lambda: None,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "device": lambda device: nullcontext(),
        "get_device_properties": lambda device: gpu.properties,
        "default_stream": lambda device=None: gpu.default,
        "current_stream": lambda device=None: gpu.stream,
        "Stream": lambda device=None, priority=0: Stream(gpu),
        "stream": gpu.on,
        "CUDAGraph": partial(Graph, gpu),
        "graph_pool_handle": lambda: (0, next(_numbers)),
        "memory_reserved": lambda device=None: sum(storage.nbytes() for storage in list(gpu.allocations)),
        "empty_cache": gpu.empty_cache,
        "MemPool": partial(MemPool, gpu),
        "use_mem_pool": gpu.using,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *arguments: gpu.record_stream(*arguments))
    monkeypatch.setattr(torch, "Generator", lambda device, make=torch.Generator: make())
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    bindings = {
        "_cuda_getCurrentRawStream": lambda index: gpu.stream.cuda_stream,
        "_cuda_endAllocateToPool": lambda index, pool: gpu.recording.remove(pool),
        "_cuda_releasePool": gpu.release_pool,
        "_cuda_clearCublasWorkspaces": gpu.workspaces.clear,
    }
    for name, replacement in bindings.items():
        monkeypatch.setattr(torch._C, name, replacement, raising=False)
    monkeypatch.setattr(compiler, "_start_up", lambda capability: SimpleNamespace(result=lambda: None))
    monkeypatch.setattr(compiler, "compile_source", partial(_Compiled, gpu))
    monkeypatch.setattr(compiler, "load_program", cache(compiler.load_program.__wrapped__))
    monkeypatch.setattr(opening, "_queue_of", cache(CudaQueue))
    monkeypatch.setattr(opening, "_capturer_of", cache(Capturer))

    def watched(queue):
        with ExitStack() as stack:
            stack.enter_context(gpu.watching())
            stack.enter_context(selected(queue))
            return stack.pop_all()

    monkeypatch.setattr(CudaQueue, "selected", watched)
    with gpu.watching():
        yield gpu
