"""Keeps a model's large tensors out of memory, yet safe from changes to the model's file.

They are copied, aligned, into a temporary file that has no name. A graph's constants are views of its mapping: a page
takes memory only once it is read, and is given back when the constant is dropped. Containers often have a small
temporary folder, or none that can be written to, and there the tensors stay in memory.
"""

import io
import mmap
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np

from mindrt.errors import ModelError
from mindrt.finalizers import finalize
from mindrt.frontends.onnx.bits import byte_count, unpack
from mindrt.ir import Array, DType

SMALL = 2**16
"""Tensors of fewer bytes than this simply stay in memory."""
_CHUNK = 2**20


@dataclass(frozen=True)
class Span:
    """Some bytes of an open file."""

    file: BinaryIO
    offset: int
    length: int

    @staticmethod
    def of(data: bytes) -> "Span":
        return Span(io.BytesIO(data), 0, len(data))

    def read(self, start: int, count: int) -> bytes:
        self.file.seek(self.offset + start)
        data = self.file.read(count)
        if len(data) < count:
            raise ModelError("the file got shorter while it was being read.")
        return data


class WeightStore:
    """The temporary file."""

    def __init__(self) -> None:
        self._size = 0
        self._memory: mmap.mmap | bytes = b""

    @cached_property
    def _file(self) -> BinaryIO:
        try:
            file: BinaryIO = tempfile.TemporaryFile(prefix="mindrt-")  # noqa: SIM115 (it lives as long as the store)
        except OSError:
            file = io.BytesIO()
        finalize(self, file.close)
        return file

    def _mapped(self) -> mmap.mmap | bytes:
        if len(self._memory) < self._size:
            file = self._file
            if isinstance(file, io.BytesIO):
                self._memory = file.getvalue()
            else:
                self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self._memory

    def add(self, span: Span) -> int:
        """Copy bytes in, and return their offset. Each tensor starts a page, so that no two share one."""
        offset = self._size + -self._size % mmap.PAGESIZE
        for start in range(0, span.length, _CHUNK):
            chunk = span.read(start, min(_CHUNK, span.length - start))
            try:
                self._write(offset + start, chunk)
            except OSError:
                self._move_to_memory()
                self._write(offset + start, chunk)
        return offset

    def _write(self, offset: int, chunk: bytes) -> None:
        self._file.seek(offset)
        self._file.write(chunk)
        self._file.flush()
        self._size = offset + len(chunk)

    def _move_to_memory(self) -> None:
        """Give up a file that can grow no further, and leave its room to others."""
        written = self._mapped()[: self._size]
        with suppress(OSError):  # closing tries the failed write once more
            self._file.close()
        self._file = io.BytesIO(written)
        self._memory = b""

    def view(self, offset: int, dtype: DType, count: int) -> Array:
        memory = self._mapped()
        array = np.frombuffer(memory, dtype, count, offset)
        if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            finalize(array, memory.madvise, mmap.MADV_DONTNEED, offset, array.nbytes)
        return array

    def contents(self) -> bytes:
        return self.view(0, np.dtype(np.uint8), self._size).tobytes()


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor in a store."""

    store: WeightStore
    offset: int
    dtype: DType
    shape: tuple[int, ...]

    def data(self) -> Array:
        """Its bytes, as the model's file had them."""
        return self.store.view(self.offset, np.dtype(np.uint8), byte_count(self.dtype, self.shape))


def array_of(tensor: Array | Stored) -> Array:
    return unpack(tensor.data(), tensor.dtype, tensor.shape) if isinstance(tensor, Stored) else tensor
