"""Runs a kernel's description on arrays, without a graph."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mindrt_cpu.native.codegen import TYPES, ceil_divide, minimum
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.program import Buffer, Role, compile_call
from mindrt_cpu.native.walker import machinery
from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.tape import Tape


def buffer(index, dtype):
    return Buffer(Role.INPUT, index, TYPES[np.dtype(dtype).name])


def record(*descriptions, compiler=None):
    compiler = compiler or Compiler(host_target())
    return Tape([compile_call(it, compiler) for it in descriptions], machinery(compiler))


def run(tape, *arrays, threads=2, check=lambda: None):
    tape.run(array("q", tape.dims), arrays, threads, check)


FUNCTIONS: dict[str, Callable] = {"identity": lambda x: x, "double": lambda x: x + x}


@dataclass(frozen=True)
class Map:
    """`result = FUNCTIONS[name](source)`, in chunks of 1024."""

    name: str
    size: int
    source: Buffer
    result: Buffer

    def emit(self, k):
        (chunk,) = k.split(ceil_divide(k.size(self.size), 1024))
        with k.blocks(chunk * 1024, minimum(chunk * 1024 + 1024, self.size), 8) as (first, count):
            value = FUNCTIONS[self.name]((k.memory(self.source) + first).load(8, count=count))
            (k.memory(self.result) + first).store(value, count=count)


def mapped(name, x, dtype=None, compiler=None):
    result = np.empty(x.shape, dtype or x.dtype)
    run(record(Map(name, x.size, buffer(0, x.dtype), buffer(1, result.dtype)), compiler=compiler), x, result)
    return result
