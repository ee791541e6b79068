"""Kernels: made once for a node, resized once for each shape, launched once for each run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from mindrt.device.control import RunControl
from mindrt.device.repetition import LoopWiring, RunTrips
from mindrt.ir import Dim, Node, Origin, Sizes

DeviceArray: TypeAlias = Any
"""A backend's own kind of array. Core only passes it on. It has the logical shape, whatever its layout."""

Arrays: TypeAlias = Sequence[DeviceArray]
Launch: TypeAlias = Callable[[Arrays, Arrays, Arrays, RunControl], Arrays]
"""Maps (inputs, outputs, workspaces, control) to the outputs. Many runs may call one launch at once."""


@dataclass(frozen=True)
class Declined:
    """A device's reason for having no kernel for a node. Declining is normal: core finds another way."""

    reason: str


class KernelError(Exception):
    """A launch cannot go on. Core adds the node's name, and raises `InputError` or `RunError`."""

    def __init__(self, message: str, *, bad_input: bool = False, origins: tuple[Origin, ...] = ()) -> None:
        super().__init__(message)
        self.bad_input = bad_input
        self.origins = origins
        """The nodes to blame, where a fused or recorded kernel knows better than "all of mine"."""

    @classmethod
    def bad_index(cls, index: int, size: int, origins: tuple[Origin, ...] = ()) -> KernelError:
        return cls(f"index {index} is out of range for an axis of size {size}", bad_input=True, origins=origins)


class Kernel(ABC):
    """One node's computation on one device. Making one is cheap, since core may make many that never run.

    A kernel never writes to an input, which may be strided, unaligned, read-only or empty. Only the kernel of a view
    operator may return an input's memory.
    """

    name = "kernel"
    """What `explain()` and profiles call it."""
    note = ""
    """Anything else that `explain()` should say of it, such as why a fast path is not in use."""
    fills = False
    """Whether its launch is given output buffers, from the device's `empty`. Otherwise it returns new arrays."""
    workspaces: tuple[Dim, ...] = ()
    """The size in bytes of each scratch buffer that its launch is given."""
    absorbed: frozenset[int] = frozenset()
    """The constant inputs of which it keeps its own copy, such as packed weights. The launch gets None for them."""
    recordable = False
    """Whether the device's `record` can take it."""
    aliases_input = False
    """Whether its output is its first input's bytes under another shape, so that a recording can skip it."""

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Do what is slow: compile, pack weights. Called once, and the last moment at which to read constants."""

    @abstractmethod
    def resize(self, sizes: Sizes) -> Launch:
        """The launch for one binding of the symbols. It must not compile, and must not change the kernel."""

    def resize_loop(self, sizes: Sizes, wiring: LoopWiring) -> RunTrips | None:
        """Like `resize`, for the whole of a loop's body on a `direct` device. None leaves each trip to core."""
        return None

    def source(self) -> str:
        """The generated code, where there is some."""
        return ""


class FunctionKernel(Kernel):
    """The least kernel: `function(*inputs, **attributes)` returns a new array, or a tuple with one for each output.

    Sizes among the attributes arrive as numbers.
    """

    def __init__(self, node: Node, function: Callable[..., object], name: str = "") -> None:
        self.name = name or node.operator.name
        self.function = function
        self.operator = node.operator
        self.attributes = node.attributes

    def bind(self, sizes: Sizes) -> Callable[..., object]:
        """The function of the inputs alone."""
        bound = {name: sizes.resolve(attribute) for name, attribute in self.attributes.items()}
        return partial(self.function, **bound) if bound else self.function

    def resize(self, sizes: Sizes) -> Launch:
        call = self.bind(sizes)

        def launch(inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
            result = call(*inputs)
            return result if isinstance(result, tuple | list) else (result,)

        return launch
