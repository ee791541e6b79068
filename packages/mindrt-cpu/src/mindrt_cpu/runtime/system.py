"""What machine code needs of the operating system: pages to run from, and the addresses of the system's functions."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p

from mindrt.backend import DeviceError, finalize


class NoExecutableMemory(DeviceError):
    """The system does not let this process run code that it has written."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the system does not let this process make memory executable ({cause})")


class Pages:
    """Zeroed memory that costs nothing until it is touched, and that a forked child does not share."""

    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))


class CodePages:
    """Writable pages, of which the first are then given over to code. No page is ever writable and executable."""

    def __init__(self, size: int) -> None:
        self.address = _allocate(size)
        _free_with(self, self.address, size)

    @classmethod
    def holding(cls, code: bytes) -> CodePages:
        pages = cls(len(code))
        pages.copy_code(code)
        return pages

    def copy_code(self, code: bytes) -> None:
        ctypes.memmove(self.address, code, len(code))
        _make_executable(self.address, len(code))

    def share_code(self, descriptor: int, offset: int, size: int) -> bool:
        """Map part of a file as the code, if the system can. If it cannot, these pages must not be used again."""
        return _map_executable(self.address, descriptor, offset, size)


@functools.cache
def address_of(name: str) -> int:
    """Where one of the system's functions is."""
    for library in _LIBRARIES:
        if function := getattr(library, name, None):
            return ctypes.cast(function, c_void_p).value or 0
    raise DeviceError(f"native code calls {name!r}, which this system's C library does not have.")


if sys.platform == "win32":
    _KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    _LIBRARIES = (ctypes.CDLL("ucrtbase"), _KERNEL, ctypes.WinDLL("ntdll"), ctypes.pythonapi)
    _KERNEL.VirtualAlloc.restype = c_void_p
    _MEM_COMMIT_AND_RESERVE = 0x3000
    _MEM_RELEASE = 0x8000
    _PAGE_READWRITE = 0x04
    _PAGE_EXECUTE_READ = 0x20
    _THIS_PROCESS = c_void_p(-1)

    def _allocate(size: int) -> int:
        if not (address := _KERNEL.VirtualAlloc(None, c_size_t(size), _MEM_COMMIT_AND_RESERVE, _PAGE_READWRITE)):
            raise MemoryError(f"no room for {size} bytes of machine code")
        return int(address)

    def _free_with(owner: object, address: int, size: int) -> None:
        finalize(owner, _KERNEL.VirtualFree, c_void_p(address), c_size_t(0), _MEM_RELEASE)

    def _make_executable(address: int, size: int) -> None:
        if not _KERNEL.VirtualProtect(c_void_p(address), c_size_t(size), _PAGE_EXECUTE_READ, ctypes.byref(c_int())):
            raise NoExecutableMemory(ctypes.FormatError(ctypes.get_last_error()))
        _KERNEL.FlushInstructionCache(_THIS_PROCESS, c_void_p(address), c_size_t(size))

    def _map_executable(address: int, descriptor: int, offset: int, size: int) -> bool:
        """A view of a file cannot take the place of pages that are allocated."""
        return False

else:
    _C = ctypes.CDLL(None, use_errno=True)
    _LIBRARIES = (_C,)
    _C.mmap.restype = c_int64
    _C.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    _MAP_FIXED = 0x10
    _MAP_FAILED = -1
    _RUNNABLE = mmap.PROT_READ | mmap.PROT_EXEC

    def _allocate(size: int) -> int:
        address = _C.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        if address == _MAP_FAILED:
            raise MemoryError(f"no room for {size} bytes of machine code")
        return int(address)

    def _free_with(owner: object, address: int, size: int) -> None:
        finalize(owner, _C.munmap, c_void_p(address), c_size_t(size))

    def _make_executable(address: int, size: int) -> None:
        if _C.mprotect(c_void_p(address), c_size_t(size), _RUNNABLE):
            raise NoExecutableMemory(os.strerror(ctypes.get_errno()))
        # Linux makes the instruction cache agree when a new page becomes executable.
        if sys.platform == "darwin":
            _C.sys_icache_invalidate(c_void_p(address), c_size_t(size))

    def _map_executable(address: int, descriptor: int, offset: int, size: int) -> bool:
        # macOS maps an unsigned file, and then kills the process that runs it.
        if sys.platform == "darwin":
            return False
        return bool(_C.mmap(address, size, _RUNNABLE, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, offset) == address)
