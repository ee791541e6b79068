"""Compiles sources for a GPU. Triton keeps the results in its own cache on disk."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache

import torch
import triton
from triton import language
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice

from mindrt.backend import DType, dtypes
from mindrt_torch_cuda.tensors import ALIGNMENT
from mindrt_torch_cuda.triton_kernels.programs import MOST_PROGRAMS, Program, Programs, defined
from mindrt_torch_cuda.triton_kernels.source import Source, Target

_WARP = 32
_OPTIONS = {
    "num_stages": 2,
    # Contracted into one instruction, `x * scale - max(x * scale)` is not 0 at the maximum, and a mask makes it huge.
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
}
# Triton's passes and the assembler run without the GIL.
_workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "mindrt-triton")


def _pointer_to(dtype: DType) -> str:
    special = {dtypes.BOOL: "*u1", dtypes.BFLOAT16: "*bf16"}
    return special.get(dtype) or f"*{'fp' if dtype.kind == 'f' else dtype.kind}{8 * dtype.itemsize}"


def compile_source(source: Source, capability: int) -> CompiledKernel:
    """This needs no GPU. Unlike a jit function, the result is specialised on no argument, and never compiles again."""
    with defined(source, {"tl": language, "libdevice": libdevice}) as function:
        parsed = triton.JITFunction(function)
    signature = dict(
        zip(source.parameters, map(_pointer_to, (*source.tensors, dtypes.INT64, dtypes.INT64)), strict=True)
    )
    aligned = {(index,): [["tt.divisibility", ALIGNMENT]] for index in range(len(source.tensors))}
    target, options = GPUTarget("cuda", capability, _WARP), {**_OPTIONS, "num_warps": source.warps}
    return triton.compile(ASTSource(parsed, signature, attrs=aligned), target=target, options=options)


@cache
def _start_up(capability: int) -> Future[object]:
    """Triton's first use takes a second or two, which can pass while the model is read.

    It builds its bridge to the driver then, so without a C compiler this fails, and with it each kernel.
    """
    _workers.submit(compile_source, Source("    pass\n", ()), capability)
    return _workers.submit(lambda: triton.runtime.driver.active)


@lru_cache(MOST_PROGRAMS)
def load_program(source: Source, device: torch.device, capability: int) -> Program:
    """Models share what this returns, since Triton never takes a kernel off the GPU again."""
    _start_up(capability).result()
    compiled = compile_source(source, capability)
    with torch.cuda.device(device):
        # A launch of no programs loads the kernel and tries the launcher, while a failure can still be got round.
        compiled[0, 1, 1](*[None] * len(source.parameters))
    return lambda programs: compiled[programs, 1, 1]


class GpuCompiler(Programs):
    """Compiles several sources at once."""

    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(target)
        self._device = device
        _start_up(target.capability)

    def _start(self, source: Source) -> Future[Program]:
        return _workers.submit(load_program, source, self._device, self.target.capability)
