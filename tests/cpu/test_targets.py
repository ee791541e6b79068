"""Every kind of kernel compiles and links for every target, to that target's own vector instructions."""

import re

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.ir import dtypes
from mindrt_cpu.native import kernels
from mindrt_cpu.native.jit import Compiler, assembly, link, write_routine
from mindrt_cpu.native.pool import Share, Work
from mindrt_cpu.native.program import KernelCode, compile_call
from mindrt_cpu.runtime.target import TARGETS
from tests.cpu.guarded import graph_of, load_guarded
from tests.cpu.test_windows import geometry

INSTRUCTIONS = {
    "avx512-bf16": (r"vfmadd\d+ps.*zmm", r"vpdpbusd.*zmm", r"vdpbf16ps.*zmm", r"vcvtne2?ps2bf16.*zmm"),
    "neon-bf16": (r"fmla\s+v\d+\.4s", r"sdot\s+v\d+\.4s", r"bfdot\s+v\d+\.4s"),
    "avx512-vnni": (r"vfmadd\d+ps.*zmm", r"vpdpbusd.*zmm"),
    "avx2-vnni": (r"vfmadd\d+ps.*ymm", r"vpdpbusd.*ymm"),
    "neon-dot": (r"fmla\s+v\d+\.4s", r"sdot\s+v\d+\.4s"),
    "avx512": (r"vfmadd\d+ps.*zmm", r"vpmaddwd.*zmm", r"vpmaddubsw.*zmm"),
    "avx2": (r"vfmadd\d+ps.*ymm", r"vpmaddwd.*ymm", r"vpmaddubsw.*ymm"),
    "neon": (r"fmla\s+v\d+\.4s", r"smull|smlal"),
    "baseline": (r"mulps.*xmm", r"pmaddwd.*xmm"),
}
TYPES = "float32[n, 32]", "float32[1, 2, t, 16]", "int64[m]", "uint8[n, 32]"
HALF = np.full((32, 40), 0.1, np.float16)


def everything(x, heads, indices, small):
    blocks = np.ones((40, 1, 16), np.uint8), np.ones((40, 1), np.float32)
    return (
        op.gelu(op.matmul(x, HALF.astype(np.float32))),
        op.matmul(x, op.matrix_transpose(x)),
        op.integer_matmul(small, np.ones((32, 40), np.int8), np.uint8(1), np.int8(0)),
        op.block_matmul(x, *blocks, bits=4),
        op.rounded_block_matmul(x, *blocks, bits=4),
        op.attention(heads, heads, heads, scale=0.5, causal_offset=0),
        op.cast(op.softmax(op.sin(op.take(op.matrix_transpose(x), indices, axis=1)), axes=(1,)), dtypes.FLOAT16),
        op.matrix_transpose(x),
        *windows(heads, small),
    )


def windows(image, small):
    def convolve(x, filters, taps, groups=1):
        weights = np.full((filters, x.shape[1] // groups, taps, taps), 0.1, np.float32)
        return op.convolution(x, weights, groups=groups, **geometry((taps, taps)))

    wide = convolve(convolve(convolve(convolve(image, 32, 3), 32, 1), 32, 3), 32, 3, groups=32)
    bytes, zero = op.reshape(small, shape=(1, 32, small.shape[0])), np.uint8(1)
    steps = op.reshape(op.cast(small, dtypes.FLOAT32), shape=(small.shape[0], 1, 32))
    return (
        op.max_pool(wide, window=(2, 2), **geometry((2, 2), 2)),
        op.integer_convolution(bytes, np.ones((8, 32, 3), np.uint8), zero, zero, **geometry((3,))),
        *op.lstm.many(steps, np.full((8, 32), 0.1, np.float32), *[np.zeros((1, 8), np.float32)] * 2),
    )


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * (it != "neon-dot")) for it in TARGETS])
def test_kernels_compile_for(name, monkeypatch):
    target, descriptions, routines = TARGETS[name], [], [Share(), Work()]
    monkeypatch.setattr(kernels, "compile_call", lambda it, *rest: descriptions.append(it) or compile_call(it, *rest))
    load_guarded(graph_of(everything, *TYPES), tiles=name)
    product = graph_of(lambda x: op.matmul(x, HALF.astype(np.float32)), "float32[n, 32]")
    for precision in ("int8", "bfloat16"):
        load_guarded(product, name, precision=precision)

    def symbol_of(routine):
        if routine not in routines:
            routines.append(routine)
        return f"routine{routines.index(routine)}"

    text = "".join(assembly(KernelCode(it, target, symbol_of)) for it in descriptions)
    text += "".join(assembly(write_routine(it, target, symbol_of)) for it in routines)
    assert {type(it).__name__ for it in descriptions} >= {
        "Product",
        "ThinProduct",
        "Attention",
        "ThinAttention",
        "Loops",
        "DirectConvolution",
        "WinogradConvolution",
        "Sliding",
        "Recurrence",
    }
    for instruction in INSTRUCTIONS[name]:
        assert re.search(instruction, text), instruction
    assert not re.search(r"(call\w*|bl)\s+__", text), "users may have no compiler's support library"
    image = link(compile_call(it, Compiler(target)).function for it in descriptions)
    assert len(image.manifest.symbols) > len({type(it) for it in descriptions})
    assert "sinf" in image.manifest.imports
