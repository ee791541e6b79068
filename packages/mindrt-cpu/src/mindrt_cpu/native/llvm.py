"""LLVM, which turns a function's IR into an ELF object on every system. Only a compilation imports this.

llvmlite takes a lock of its own for each call. So that a fork never finds it taken, the caller holds the compiler's
lock, and nothing made here is left for the garbage collector to free on another thread.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from mindrt_cpu.native.residence import release_llvm
from mindrt_cpu.runtime.target import WINDOWS, X86, Target


def object_code(source: str, target: Target) -> bytes:
    with _optimised(source, target) as module:
        result = bytes(_machine(target).emit_object(module))
    release_llvm()
    return result


def assembly(source: str, target: Target) -> str:
    with _optimised(source, target) as module:
        return str(_machine(target).emit_assembly(module))


@contextmanager
def _optimised(source: str, target: Target) -> Iterator[llvm.ModuleRef]:
    machine = _machine(target)
    # A context of its own frees the module's types and constants along with it.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = _triple(target)
        module.data_layout = str(machine.target_data)
        module.verify()
        _run_passes(module, machine)
        yield module


def _run_passes(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # The generators vectorise and unroll by themselves. LLVM's full pipeline would double the time and gain nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_aggressive_dce_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _triple(target: Target) -> str:
    """Only on x86-64 does Windows call in its own way: other registers, no red zone, and a probe of each stack page."""
    if target.architecture == X86 and target.system == WINDOWS:
        return "x86_64-pc-windows-elf"
    return f"{target.architecture}-unknown-linux-gnu"


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # macOS and Windows keep x18 for themselves.
    features = (*target.features, "+reserve-x18") if target.is_arm else target.features
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        target.processor, ",".join(features), opt=2, reloc="pic", codemodel="small"
    )
