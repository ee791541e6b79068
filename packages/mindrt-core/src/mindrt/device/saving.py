"""What a backend implements to have its kernels kept in a folder of compiled programs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from mindrt.device.kernel import Kernel
from mindrt.errors import UnsupportedError

if TYPE_CHECKING:
    from mindrt.device.context import DeviceContext

SEGMENT_ALIGNMENT = 1 << 16
"""A multiple of every system's page."""


class Segment(NamedTuple):
    """Bytes that start on a page of the saved file, so that a device can map them as it likes: as code, for one."""

    contents: bytes | memoryview
    file: BinaryIO | None = None
    """Set where it has been read back, and open only during `KernelArchiver.open`."""
    offset: int = 0


class KernelArchiver(ABC):
    """Turns a device's prepared kernels into plain data, and back.

    Plain data is None, bools, numbers, strings, bytes, dtypes, sizes, `Layout`, `ValueType`, `Origin`, `Seeds`,
    `Segment`, NumPy arrays, and tuples, lists, frozen sets and dicts of those. A named tuple comes back as a plain one.
    Arrays come back read-only, in pages that processes share.
    """

    @property
    @abstractmethod
    def target(self) -> str:
        """The name of all that its kernels depend on in the machine, such as an instruction set."""

    @property
    def runnable(self) -> Iterable[str]:
        """The targets whose kernels it can open, best first."""
        return (self.target,)

    def retargeted(self, name: str) -> DeviceContext:
        """A device like its own that compiles for the target of this name. Nothing will run on it."""
        raise UnsupportedError(f"this device compiles only for {self.target!r}, not for {name!r}.")

    @abstractmethod
    def save(self, kernels: Sequence[Kernel]) -> object:
        """Plain data for all of a program's kernels, recorded ones too. Raises `UnsupportedError` if it cannot."""

    @abstractmethod
    def open(self, saved: object) -> Sequence[Kernel]:
        """The kernels again, in the same order and prepared.

        They may be given to `record`, with nodes that have their inputs, outputs and layouts but no real operator.
        """
