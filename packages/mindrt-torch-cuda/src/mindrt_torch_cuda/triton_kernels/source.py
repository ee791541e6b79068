"""A thin layer for writing a Triton kernel's text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mindrt.backend import Dim, DType, dtypes

KERNEL_NAME = "mindrt_kernel"
_POWERS = (16, 8, 4, 2)


class Unprintable(Exception):
    """The loops ask for something that has no Triton form here."""


@dataclass(frozen=True)
class Source:
    """All that decides what Triton compiles. No name from a model is in it, so equal groups give equal sources.

    The kernel's arguments are pointers: its inputs and outputs, which are aligned, and then its table and evidence.
    """

    text: str
    tensors: tuple[DType, ...]
    warps: int = 4

    @property
    def parameters(self) -> list[str]:
        return [*(f"tensor{index}" for index in range(len(self.tensors))), "table", "evidence"]

    @property
    def function(self) -> str:
        return f"def {KERNEL_NAME}({', '.join(self.parameters)}):\n{self.text}"


class Writer:
    """Collects a kernel's lines, and the sizes that it reads from its table."""

    def __init__(self) -> None:
        self.table: list[Dim] = []
        self._sizes: dict[Dim, str] = {}
        self._reads: list[str] = []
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
        if dim not in self._sizes:
            # Triton uses wide loads only where it can see that sizes and strides are multiples of their width.
            factor = next((power for power in _POWERS if dim % power == 0), 1)
            name = self._sizes[dim] = f"size{len(self.table)}"
            self._reads.append(f"{name} = tl.load(table + {len(self.table)})" + (f" * {factor}" if factor > 1 else ""))
            self.table.append(dim // factor)
        return self._sizes[dim]

    def terms(self, pairs: Iterable[tuple[str, Dim]], offset: Dim = 0) -> list[str]:
        """The parts of an address: each index times its stride, and the offset. Those that are zero are left out."""
        parts = [index if stride == 1 else f"{index} * {self.size(stride)}" for index, stride in pairs if stride != 0]
        return parts if offset == 0 else [self.size(offset), *parts]

    def unravel(self, flat: str, names: Sequence[str], extents: Sequence[Dim]) -> None:
        """Give `names` to the coordinates of a row-major position. No extent may be zero here."""
        for name, extent in reversed(list(zip(names, extents, strict=True))[1:]):
            self.line(f"{name} = {flat} % {self.size(extent)}")
            flat = f"{flat} // {self.size(extent)}"
        self.line(f"{names[0]} = {flat}")

    def finish(self, tensors: Sequence[DType], warps: int) -> Source:
        return Source("".join(f"    {line}\n" for line in (*self._reads, *self._lines)), tuple(tensors), warps)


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
