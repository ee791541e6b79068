"""Turns generated functions into machine code, from memory, from disk or through LLVM, and links them."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import llvmlite

from mindrt.backend import hold_across_fork
from mindrt_cpu.native.cache import DiskCache
from mindrt_cpu.native.codegen import Code, Routine
from mindrt_cpu.native.linker import link_objects
from mindrt_cpu.runtime.image import EntryPoint, Image, map_image
from mindrt_cpu.runtime.target import Target

Writer: TypeAlias = Callable[[Callable[[Routine], str]], Code]
"""Writes a function, given a way to learn the symbol of each routine that it calls."""

_MOST_LOADED = 2048
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_GENERATORS = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()
"""A digest of all the source that writes code, so that a changed generator never meets its old output."""


@dataclass(frozen=True, eq=False)
class CompiledFunction:
    """A function's ELF object, for a target that need not be this machine."""

    symbol: str
    target: Target
    object_code: bytes = field(repr=False)
    callees: tuple[CompiledFunction, ...]
    _mappings: list[EntryPoint] = field(default_factory=list, repr=False)

    @property
    def mapped(self) -> EntryPoint:
        """The function ready to call, with its own copy of its callees. Threads that race here all get the first."""
        if not self._mappings:
            self._mappings.append(map_image(link([self]))[self.symbol])
        return self._mappings[0]

    @property
    def address(self) -> int:
        return self.mapped.address


def link(functions: Iterable[CompiledFunction]) -> Image:
    """One image of some functions of one target, and of all that they call."""
    found: dict[str, CompiledFunction] = {}

    def visit(function: CompiledFunction) -> None:
        if function.symbol not in found:
            found[function.symbol] = function
            for callee in function.callees:
                visit(callee)

    for function in functions:
        visit(function)
    (target,) = {function.target for function in found.values()}
    return link_objects((function.object_code for function in found.values()), target)


class Compiler:
    """Compiles for one target, and counts how often it had to. LLVM is imported when it first has to."""

    def __init__(self, target: Target, cache: DiskCache | None = None) -> None:
        self.target = target
        self.compilations = 0
        self._cache = cache or DiskCache.for_user()
        self._context = repr((target, llvmlite.__version__, _GENERATORS))

    def function(self, structure: str, write: Writer) -> CompiledFunction:
        """The function that `write` writes. `structure` must determine it: `write` runs only for a new one."""
        symbol = "mindrt_" + hashlib.sha256((self._context + structure).encode()).hexdigest()[:32]
        with _lock:
            return self._find(symbol) or self._compile(symbol, write)

    def routine(self, routine: Routine) -> CompiledFunction:
        # A dataclass's own text leaves out its module, and private classes of two modules may have one name.
        structure = f"{type(routine).__module__}.{routine!r}"
        return self.function(structure, functools.partial(write_routine, routine, self.target))

    def _find(self, symbol: str) -> CompiledFunction | None:
        if symbol in _loaded:
            _loaded.move_to_end(symbol)
            return _loaded[symbol]
        if (stored := self._cache.read(symbol)) is None:
            return None
        names, _, object_code = stored.partition(b"\n")
        callees = [self._find(name) for name in names.decode().split()]
        return self._keep(symbol, object_code, filter(None, callees)) if all(callees) else None

    def _compile(self, symbol: str, write: Writer) -> CompiledFunction:
        from mindrt_cpu.native import llvm

        callees: dict[str, CompiledFunction] = {}

        def symbol_of(routine: Routine) -> str:
            callee = self.routine(routine)
            return callees.setdefault(callee.symbol, callee).symbol

        object_code = llvm.object_code(write(symbol_of).source(symbol), self.target)
        self.compilations += 1
        self._cache.write(symbol, " ".join(callees).encode() + b"\n" + object_code)
        return self._keep(symbol, object_code, callees.values())

    def _keep(self, symbol: str, object_code: bytes, callees: Iterable[CompiledFunction]) -> CompiledFunction:
        function = _loaded[symbol] = CompiledFunction(symbol, self.target, object_code, tuple(callees))
        if len(_loaded) > _MOST_LOADED:
            _loaded.popitem(last=False)
        return function


def write_routine(routine: Routine, target: Target, symbol_of: Callable[[Routine], str]) -> Code:
    code = Code(target, symbol_of)
    routine.emit(code)
    return code


def assembly(code: Code) -> str:
    """What `code` compiles to, as text."""
    with _lock:
        from mindrt_cpu.native import llvm

        return llvm.assembly(code.source("kernel"), code.target)


_loaded: OrderedDict[str, CompiledFunction] = OrderedDict()
_lock = threading.RLock()
hold_across_fork(_lock)
