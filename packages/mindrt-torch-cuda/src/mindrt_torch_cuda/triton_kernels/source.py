"""A thin layer for writing a Triton kernel's text."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Dim, DType, ValueType, dtypes
from mindrt_torch_cuda.faults import Guard
from mindrt_torch_cuda.tensors import ALIGNMENT

KERNEL_NAME = "mindrt_kernel"
_POWERS = (16, 8, 4, 2)


class Unprintable(Exception):
    """The loops ask for something that has no Triton form here."""


@dataclass(frozen=True)
class Source:
    """All that decides what Triton compiles. No name from a model is in it, so equal groups give equal sources.

    The kernel's arguments are pointers: its inputs, outputs and scratch tensors, which are aligned, and then its table
    and fault words.
    """

    text: str
    tensors: tuple[DType, ...]
    warps: int = 4

    @property
    def parameters(self) -> list[str]:
        return [*(f"tensor{index}" for index in range(len(self.tensors))), "table", "fault_words"]

    @property
    def function(self) -> str:
        return f"def {KERNEL_NAME}({', '.join(self.parameters)}):\n{self.text}"


@dataclass(frozen=True)
class Target:
    """What the kernels' forms depend on, of a GPU."""

    capability: int
    """As in `sm_90`."""
    processors: int
    """Its streaming multiprocessors, each of which runs a few programs at once."""


@dataclass(frozen=True)
class Stage:
    """One launch."""

    source: Source
    programs: Dim


@dataclass(frozen=True)
class Method:
    """One way to compute a node, which is right for any sizes: launches in turn, and the tensors that they pass on."""

    stages: tuple[Stage, ...]
    scratch: tuple[ValueType, ...] = ()
    when: Dim = 1
    """The condition under which it is better than the methods after it."""


class Writer:
    """Collects the lines of a node's kernels, one kernel after another. They share a table of sizes, and guards."""

    def __init__(self, inputs: Sequence[DType], outputs: Sequence[DType], rooms: Sequence[int] = ()) -> None:
        """Without `outputs`, the kernels write to their first input. Shifts count steps of the alignment."""
        self.table: list[Dim] = [0] * len(rooms)
        self._shifts = [
            f"tensor{index} += tl.load(table + {place}) * {ALIGNMENT // inputs[index].itemsize}"
            for place, index in enumerate(rooms)
        ]
        self.guards: dict[Hashable, Guard] = {}
        self._first_output = len(inputs) if outputs else 0
        self._tensors = (*inputs, *outputs)
        self._places: dict[Dim, int] = {}
        self._reads: dict[str, None] = {}
        self._lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        outer, self._indent = self._indent, self._indent + "    "
        yield
        self._indent = outer

    def size(self, dim: Dim) -> str:
        """A literal, or the name of an int64 that is read from the table. So no new shape needs a new compilation."""
        if isinstance(dim, int):
            return str(dim)
        # Triton uses wide loads only where it can see that sizes and strides are multiples of their width.
        factor = next((power for power in _POWERS if dim % power == 0), 1)
        if dim not in self._places:
            self._places[dim] = len(self.table)
            self.table.append(dim // factor)
        place = self._places[dim]
        self._reads[f"size{place} = tl.load(table + {place})" + (f" * {factor}" if factor > 1 else "")] = None
        return f"size{place}"

    def terms(self, pairs: Iterable[tuple[str, Dim]], offset: Dim = 0) -> list[str]:
        """The parts of an address: each index times its stride, and the offset. Those that are zero are left out."""
        parts = [index if stride == 1 else f"{index} * {self.size(stride)}" for index, stride in pairs if stride != 0]
        return parts if offset == 0 else [self.size(offset), *parts]

    def guard(self, key: Hashable, guard: Guard) -> int:
        """Its place in the fault words."""
        self.guards.setdefault(key, guard)
        return list(self.guards).index(key)

    def output(self, index: int) -> str:
        return f"tensor{self._first_output + index}"

    def scratch(self, index: int) -> str:
        return f"tensor{len(self._tensors) + index}"

    def unravel(self, flat: str, names: Sequence[str], extents: Sequence[Dim]) -> None:
        """Give `names` to the coordinates of a row-major position. No extent may be zero here."""
        for name, extent in reversed(list(zip(names, extents, strict=True))[1:]):
            self.line(f"{name} = {flat} % {self.size(extent)}")
            flat = f"{flat} // {self.size(extent)}"
        self.line(f"{names[0]} = {flat}")

    def finish(self, programs: Dim, warps: int, scratch: Sequence[ValueType] = ()) -> Stage:
        """The kernel so far. The next line begins another."""
        text = "".join(f"    {line}\n" for line in (*self._shifts, *self._reads, *self._lines))
        self._reads.clear()
        self._lines.clear()
        return Stage(Source(text, (*self._tensors, *(type.dtype for type in scratch)), warps), programs)


def triton_dtype(dtype: DType) -> str:
    return "tl.int1" if dtype == dtypes.BOOL else f"tl.{dtype.name}"


def literal(number: float, dtype: DType) -> str:
    """A scalar in the dtype in which `dtype` is computed."""
    wide = dtypes.accumulator(dtype)
    if wide in dtypes.FLOATS and (not np.isfinite(number) or (number == 0 and np.signbit(number))):
        # Python has no literal for these but -0.0, whose sign Triton drops.
        bits = np.dtype(f"int{8 * wide.itemsize}")
        pattern = literal(np.array(number, wide).view(bits).item(), bits)
        return f"{pattern}.to({triton_dtype(wide)}, bitcast=True)"
    return f"tl.full([], {np.array(number, wide).item()!r}, {triton_dtype(wide)})"


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
