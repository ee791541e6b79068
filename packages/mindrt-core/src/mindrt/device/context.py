"""What a backend implements, and how it is registered."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, final

import numpy as np

from mindrt.device.control import RunControl
from mindrt.device.kernel import Declined, DeviceArray, Kernel
from mindrt.device.recording import Recording
from mindrt.device.saving import KernelArchiver
from mindrt.errors import UnsupportedError
from mindrt.ir import Array, DType, Layout, Narrowing, Node, ValueType, dtypes
from mindrt.options import Options

if TYPE_CHECKING:
    from mindrt.loops.description import FusionSupport

INTERFACE_VERSION = 1
"""A plugin states the version that it was written for in an attribute of this name."""


class DeviceContext(ABC):
    """One Model's use of one device. Only `upload`, `download` and `kernel` must be written.

    Every method may be called from many threads at once.
    """

    compiles = 0
    """How many kernels it has compiled."""
    captures = 0
    """How many launches it has captured, such as CUDA graphs."""
    bytes_held = 0
    """The memory that it keeps for later runs on its own account, such as that of captured launches."""
    direct = False
    """Whether its arrays are NumPy's, a launch has ended when it returns, and nothing is done in `begin`, `upload`,
    `download` or `synchronize`. Core then skips those for a repeated run, and may offer a loop to `resize_loop`."""
    memory_errors: tuple[type[Exception], ...] = (MemoryError,)
    """What its library raises when the device is out of memory."""
    host_device: DeviceContext | None = None
    """Set by core: the other device that holds the tensors which this one cannot store."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.name = options.device

    @abstractmethod
    def upload(self, array: Array) -> DeviceArray:
        """A host array on the device. It may share the memory, which may be strided and read-only."""

    @abstractmethod
    def download(self, array: DeviceArray) -> Array:
        """A device array on the host. It may share the memory."""

    @abstractmethod
    def kernel(self, node: Node) -> Kernel | Declined:
        """A kernel for this node, or the reason why not. `node.info` is None while core is only asking."""

    def plain_kernel(self, node: Node) -> Kernel | Declined:
        """Like `kernel`, for constant folding and eager mode, where compiling would cost more than it saves."""
        return self.kernel(node)

    def declines(self, node: Node) -> Declined | None:
        """Why `kernel` would decline this node, or None. Core asks often, so a device whose `kernel` builds anything
        should answer here without doing so.
        """
        answer = self.kernel(node)
        return answer if isinstance(answer, Declined) else None

    def narrowing(self, node: Node, dtype: DType) -> Narrowing | Declined | None:
        """How it computes a node in `dtype`, as `precision` asks, or the reason why the node stays float32.

        Core asks about each node with a float32 input or output. None means that `precision` does not concern it.
        Converting is for products and 16 bits only. `kernel` finds the choice in `node.info.compute_dtype`, and for a
        fused group in each nest's `anchor.compute_dtype`.
        """
        if not node.operator.factors:
            return None
        return Narrowing.OPERANDS if dtype in dtypes.HALVES else Declined(f"{self.name} has no {dtype} kernels")

    def stores(self, dtype: DType) -> bool:
        """Whether its arrays can have this dtype. Core keeps other tensors, and the nodes on them, on the host."""
        return dtype in dtypes.ALL

    @final
    def holder_of(self, dtype: DType) -> DeviceContext:
        """This device if it stores `dtype`, and else the host."""
        if self.stores(dtype):
            return self
        if self.host_device is None:
            raise UnsupportedError(
                f"the device {self.name!r} stores no {dtypes.name(dtype)}. Install mindrt-cpu to hold that."
            )
        return self.host_device

    def describe(self, array: DeviceArray) -> ValueType:
        return ValueType(np.dtype(array.dtype), tuple(array.shape))

    def copy(self, array: DeviceArray) -> DeviceArray:
        """A dense copy that shares nothing with `array`."""
        return self.upload(np.array(self.download(array), order="C"))

    def enlarged(self, array: DeviceArray, kept: Sequence[int], shape: Sequence[int]) -> DeviceArray | None:
        """Dense zeros of `shape`, which begin with the `kept` sizes of `array`. None has core do that on the host."""
        return None

    def empty(self, type: ValueType, layout: Layout) -> DeviceArray:
        """A dense buffer, for kernels that fill theirs. Workspaces are vectors of uint8."""
        raise NotImplementedError(f"the device {self.name!r} has a kernel that needs buffers, but no `empty`")

    def adopt(self, foreign: object) -> DeviceArray | None:
        """Another library's DLPack object without a copy, or None to have core bring it through the host."""
        return None

    def begin(self, control: RunControl) -> None:  # noqa: B027 (optional)
        """A run starts. Called on the caller's thread, before its feeds are uploaded."""

    def synchronize(self, control: RunControl) -> None:  # noqa: B027 (optional)
        """Wait for all that a run has launched, and raise `KernelError` for a fault found on the way.

        Called before the results are read, and after a failure too.
        """

    def layouts(self, node: Node, offered: Sequence[Layout]) -> tuple[Sequence[Layout], Sequence[Layout]] | None:
        """The layouts that a node should read and write, given those `offered` by its producers. None means default.

        Core converts where the two differ, with `relayout` nodes. Constants always have the default layout.
        """
        return None

    def record(self, recording: Recording) -> Kernel | Declined:
        """One kernel that does the work of many, all of them prepared. It is prepared in its turn."""
        return Declined("the device records no launches")

    @property
    def archiver(self) -> KernelArchiver | None:
        """What saves its kernels for `load(cache=...)`. Without one, a model is compiled at every load."""
        return None

    @property
    def fusion(self) -> FusionSupport | None:
        """Which fused groups it can compile."""
        return None

    def target(self, detailed: bool = False) -> str:
        """The kind of processor; with detail, its features or architecture."""
        return self.name

    def trim(self) -> None:  # noqa: B027 (optional)
        """Give back memory that no run is using."""


@dataclass(frozen=True)
class DeviceFactory:
    """A device name, and how to open it. Registering one should import nothing heavy."""

    name: str
    create: Callable[[Options], DeviceContext]
    """Raises `DeviceError` where the device cannot be used. `options.device` is the name, or `name:index`."""
    description: str = ""
    host_priority: int | None = None
    """Set by a device that can fold constants and run declined nodes. The highest installed one is the host."""
    indexed: bool = False
    """Whether it also answers to `name:index`."""
    option_names: tuple[str, ...] = ()
    """The keys that `device_options` may have."""
