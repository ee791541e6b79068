"""Code is cached by the text of its description, which must tell apart classes that have one name."""

import ctypes
from dataclasses import make_dataclass

from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.program import compile_call
from mindrt_cpu.runtime.host import host_target


def giving(number):
    kind = make_dataclass("_Same", [], frozen=True, namespace={"emit": lambda self, k: k.give(number)})
    kind.__module__ = f"gives_{number}"
    return kind()


def test_routines_of_one_name_in_two_modules_keep_their_own_code():
    compiler = Compiler(host_target())
    functions = [compiler.routine(giving(number)) for number in (1, 2)]
    assert [ctypes.CFUNCTYPE(ctypes.c_int64)(it.address)() for it in functions] == [1, 2]


def test_so_do_kernels():
    first, second = (compile_call(giving(number), Compiler(host_target())).function for number in (1, 2))
    assert first.symbol != second.symbol
