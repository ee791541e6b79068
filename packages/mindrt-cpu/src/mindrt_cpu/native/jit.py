"""Turns generated functions into machine code in this process, from memory, from disk or through LLVM."""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import llvmlite
import llvmlite.binding as llvm

from mindrt_cpu.native.cache import DiskCache
from mindrt_cpu.native.codegen import Code, Routine
from mindrt_cpu.native.residence import release_llvm
from mindrt_cpu.native.target import Target

Writer: TypeAlias = Callable[[Callable[[Routine], str]], Code]
"""Writes a function, given a way to learn the symbol of each routine that it calls."""

_MOST_LOADED = 2048
_GENERATORS = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()
"""A digest of all the source that writes code, so that a changed generator never meets its old output."""


@dataclass(frozen=True)
class Function:
    """Machine code, which stays loaded for as long as this object lives."""

    symbol: str
    address: int
    library: llvm.ResourceTracker
    callees: tuple[Function, ...]


class Compiler:
    """Compiles for one target, and counts how often it had to."""

    def __init__(self, target: Target, cache: DiskCache | None = None) -> None:
        self.target = target
        self.compilations = 0
        self._cache = cache or DiskCache.for_user()
        self._context = repr((target, llvmlite.__version__, llvm.llvm_version_info, _GENERATORS))

    def function(self, structure: str, write: Writer) -> Function:
        """The function that `write` writes. `structure` must determine it: `write` runs only for a new one."""
        symbol = "mindrt_" + hashlib.sha256((self._context + structure).encode()).hexdigest()[:32]
        with _lock:
            return self._find(symbol) or self._compile(symbol, write)

    def routine(self, routine: Routine) -> Function:
        return self.function(repr(routine), functools.partial(write_routine, routine, self.target))

    def _find(self, symbol: str) -> Function | None:
        if symbol in _loaded:
            _loaded.move_to_end(symbol)
            return _loaded[symbol]
        if (stored := self._cache.read(symbol)) is None:
            return None
        names, _, object_code = stored.partition(b"\n")
        callees = [self._find(name) for name in names.decode().split()]
        return _load(symbol, object_code, tuple(filter(None, callees))) if all(callees) else None

    def _compile(self, symbol: str, write: Writer) -> Function:
        callees: dict[str, Function] = {}

        def symbol_of(routine: Routine) -> str:
            callee = self.routine(routine)
            return callees.setdefault(callee.symbol, callee).symbol

        object_code = _machine(self.target).emit_object(_optimised(write(symbol_of).source(symbol), self.target))
        self.compilations += 1
        function = _load(symbol, object_code, tuple(callees.values()))
        self._cache.write(symbol, " ".join(callees).encode() + b"\n" + object_code)
        release_llvm()
        return function


def write_routine(routine: Routine, target: Target, symbol_of: Callable[[Routine], str]) -> Code:
    code = Code(target, symbol_of)
    routine.emit(code)
    return code


def assembly(code: Code) -> str:
    """What `code` compiles to, as text. Its target need not be this machine."""
    with _lock:
        return str(_machine(code.target).emit_assembly(_optimised(code.source("kernel"), code.target)))


def _optimised(source: str, target: Target) -> llvm.ModuleRef:
    machine = _machine(target)
    # A context of its own frees the module's types and constants along with it.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The generators vectorise and unroll by themselves. LLVM's full pipeline would double the time and gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _load(symbol: str, object_code: bytes, callees: tuple[Function, ...]) -> Function:
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process().export_symbol(symbol)
    for callee in callees:
        builder.import_symbol(callee.symbol, callee.address)
    library = builder.link(_linker(), f"library{next(_library_numbers)}")
    function = _loaded[symbol] = Function(symbol, library[symbol], library, callees)
    if len(_loaded) > _MOST_LOADED:
        _loaded.popitem(last=False)
    return function


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.processor, ",".join(target.features), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps each section on its own, and aborts if code then lies over 2 GB from its constants.
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    release_llvm()
    return linker


_loaded: OrderedDict[str, Function] = OrderedDict()
_library_numbers = itertools.count()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # The garbage collector unloads code on any thread, holding only llvmlite's own lock. A fork takes that one second.
    _llvm_lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(
        before=_llvm_lock.acquire, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release
    )
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
