"""The device context that `cuda` and `torch-cpu` share: it chooses each node's kernel and layout."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Array,
    Declined,
    DeviceContext,
    Fusion,
    FusionSupport,
    Graph,
    Kernel,
    Layout,
    Node,
    Options,
    Recording,
    RunControl,
    ValueType,
    dtypes,
)
from mindrt.backend import operators as op
from mindrt_torch_cuda.capturing import graph_lock
from mindrt_torch_cuda.faults import PendingReports
from mindrt_torch_cuda.graphs import GraphCache
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.replay import ReplayedSequence
from mindrt_torch_cuda.tensors import NUMPY_DTYPES, from_numpy, to_numpy
from mindrt_torch_cuda.torch_kernels.steps import torch_step
from mindrt_torch_cuda.triton_kernels.programs import Programs
from mindrt_torch_cuda.triton_kernels.steps import TritonStep, fusion_support, generated_step

_CHANNELS_LAST = Layout.channels_last(4)
_KEEP_LAYOUT = (op.max_pool, op.sum_pool, op.concat, op.pad)
_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}


class TorchDevice(DeviceContext):
    """Its arrays are Torch's tensors, of any strides. A kernel that needs a dense one makes sure of that itself."""

    memory_errors = (MemoryError, torch.OutOfMemoryError)
    remark = ""
    """What `explain()` should say of each recording."""

    def __init__(self, options: Options, queue: Queue, graphs: GraphCache | None = None, model: str = "") -> None:
        super().__init__(options)
        self.queue = queue
        self.graphs = graphs
        self._model = model
        self._programs: Programs | None = None
        self._support: FusionSupport | None = None

    def use_triton(self, programs: Programs) -> None:
        self._programs, self._support = programs, fusion_support(programs)

    @property
    def compiles(self) -> int:  # type: ignore[override]  # core only reads it
        return self._programs.compiles if self._programs else 0

    @property
    def captures(self) -> int:  # type: ignore[override]  # core only reads it
        return self.graphs.captures if self.graphs else 0

    @property
    def bytes_held(self) -> int:  # type: ignore[override]  # core only reads it
        return self.graphs.bytes_held if self.graphs else 0

    @property
    def fusion(self) -> FusionSupport | None:
        return self._support

    def target(self, detailed: bool = False) -> str:
        kind = self.name.partition(":")[0]
        return f"{kind} ({self._model})" if detailed and self._model else kind

    def upload(self, array: Array) -> Tensor:
        return self.queue.upload(from_numpy(array))

    def download(self, array: Tensor) -> Array:
        return to_numpy(self.queue.download(array))

    def describe(self, array: Tensor) -> ValueType:
        return ValueType(NUMPY_DTYPES[array.dtype], tuple(array.shape))

    def copy(self, array: Tensor) -> Tensor:
        with self.queue.selected():
            return array.clone(memory_format=torch.contiguous_format)

    def enlarged(self, array: Tensor, kept: Sequence[int], shape: Sequence[int]) -> Tensor | None:
        if not self.queue.asynchronous:
            return None
        corner = tuple(map(slice, kept))
        with self.queue.selected(), torch.inference_mode(False):
            larger = array.new_zeros(shape)
            larger[corner].copy_(array[corner])
        return larger

    def adopt(self, foreign: object) -> Tensor | None:
        if not isinstance(foreign, Tensor):
            locate = getattr(foreign, "__dlpack_device__", None)
            if locate is None or locate()[0] != _DLPACK_DEVICES[self.queue.device.type]:
                return None
            # This has the producer order its work before the caller's current stream.
            foreign = from_dlpack(foreign)
        if foreign.dtype not in NUMPY_DTYPES or foreign.layout != torch.strided or foreign.is_meta:
            return None
        if foreign.is_nested or type(foreign).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return None  # such as a masked tensor, whose values are not those in its memory
        return self.queue.receive(foreign.detach().resolve_neg())

    def begin(self, control: RunControl) -> None:
        if self.queue.asynchronous:
            control.device_state = PendingReports()

    def synchronize(self, control: RunControl) -> None:
        if self.queue.asynchronous:
            pending = control.device_state
            (pending if isinstance(pending, PendingReports) else PendingReports()).settle(self.queue)

    def plain_kernel(self, node: Node) -> Kernel | Declined:
        return torch_step(self.queue, node)

    def kernel(self, node: Node) -> Kernel | Declined:
        if self._programs and self._support and self.options.fuse and _may_gain_from_generation(node):
            generated = generated_step(self.queue, node, self._programs, self._support)
            if node.operator is op.fused or _has_gained(node, generated):
                return generated
        return self.plain_kernel(node)

    def start_triton(self, graph: Graph) -> None:
        """Begin to compile the kernels of a finished graph, without waiting for them."""
        for node in graph.nodes if self._programs else ():
            if node.info and node.info.device == self.name and node.operator.fusion is not Fusion.STRUCTURAL:
                kernel = self.kernel(node)
                if isinstance(kernel, TritonStep):
                    kernel.start()

    def layouts(self, node: Node, offered: Sequence[Layout]) -> tuple[Sequence[Layout], Sequence[Layout]] | None:
        """Tensor cores convolve 16-bit floats channels-last. What lies between two convolutions then stays so."""
        operator = node.operator
        if operator is op.convolution and node.output.rank == 4 and node.output.dtype in dtypes.HALVES:
            return (_CHANNELS_LAST, offered[1]), (_CHANNELS_LAST,)
        if _CHANNELS_LAST not in offered:
            return None
        if operator.fusion is Fusion.ELEMENTWISE or operator in _KEEP_LAYOUT:
            return offered, (_CHANNELS_LAST if node.output.rank == 4 else DEFAULT_LAYOUT,)
        return (offered, (DEFAULT_LAYOUT,)) if operator.fusion is Fusion.REDUCTION else None

    def record(self, recording: Recording) -> Kernel | Declined:
        if self.graphs is None:
            return Declined("on the host there is nothing to gain")
        if self.options.memory_limit is not None:
            return Declined("under memory_limit, core has to count each tensor")
        return ReplayedSequence(self.queue, recording, self.graphs, self.remark)

    def trim(self) -> None:
        if self.graphs:
            with graph_lock:
                self.graphs.clear()


def _may_gain_from_generation(node: Node) -> bool:
    """A lone node does where its sizes change: a generated kernel reads them from the device, and Torch's cannot."""
    if node.operator is op.fused:
        return True
    if node.info is None or node.operator in (op.sizes, op.reshape):
        return False
    is_attention = node.operator in (op.attention, op.banded_attention)
    return is_attention or bool(node.symbols) or node.operator.fusion is Fusion.REDUCTION


def _has_gained(node: Node, generated: Kernel | Declined) -> bool:
    """A lone reduction of fixed sizes only has if its rows are split: Torch gives each row of a softmax one block."""
    if node.operator.fusion is Fusion.REDUCTION and not node.symbols:
        return isinstance(generated, TritonStep) and bool(generated.methods[0].scratch)
    return not isinstance(generated, Declined)
