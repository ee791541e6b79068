"""One function being written: its instructions, its control flow and its calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from mindrt_cpu.native.codegen.pointers import CACHE_LINE, Pointer
from mindrt_cpu.native.codegen.types import INT64, Type
from mindrt_cpu.native.codegen.values import Index, Value, Variable, minimum
from mindrt_cpu.runtime.target import WINDOWS, Target

_ODDS = {
    None: "",
    True: ', !prof !{!"branch_weights", i32 1000, i32 1}',
    False: ', !prof !{!"branch_weights", i32 1, i32 1000}',
}


class Routine(Protocol):
    """A frozen dataclass that describes a function. It is compiled once, however many others call it."""

    def emit(self, k: Code, /) -> None: ...


class Code:
    """The body of a function from int64 words (sizes and addresses) to one int64, as LLVM IR."""

    def __init__(self, target: Target, symbol_of: Callable[[Routine], str]) -> None:
        self.target = target
        self._symbol_of = symbol_of
        self._numbers = itertools.count()
        self._parameters: list[str] = []
        self._declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._last_branch = (0, "")
        """Where the latest `when` ended, and the label that it skips to."""

    def source(self, symbol: str) -> str:
        # Windows grows a stack only a page at a time. On x86-64, LLVM probes each page without being asked.
        probes = '"probe-stack"="inline-asm" ' if self.target.is_arm and self.target.system == WINDOWS else ""
        # LLVM aborts on an instruction that is wider than this, and the instructions do not follow the `tiles`.
        bits = 512 if "+avx512f" in self.target.features else self.target.lanes * 32
        return "\n".join(
            [
                *self._declarations.values(),
                f"define i64 @{symbol}({', '.join(self._parameters)}) nounwind {probes}"
                f'"min-legal-vector-width"="{bits}" {{',
                *self._allocations,
                *self._lines,
                "  ret i64 0",
                "}",
            ]
        )

    # Instructions

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = self._fresh("%v")
        self.do(f"{name} = {instruction}")
        return name

    def value(self, type: Type, instruction: str) -> Value:
        return Value(self, type, self.assign(instruction))

    # Values

    def parameters(self, count: int) -> list[Value]:
        """The function's next `count` parameters."""
        values = [Value(self, INT64, self._fresh("%p")) for _ in range(count)]
        self._parameters += map(str, values)
        return values

    def constant(self, number: float, type: Type) -> Value:
        return Value(self, type, type.spell(number))

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index, INT64)

    def lane_numbers(self, lanes: int, element: Type = INT64) -> Value:
        """The vector 0, 1, 2 and so on."""
        numbers = ", ".join(f"{element} {lane}" for lane in range(lanes))
        return Value(self, element.times(lanes), f"<{numbers}>" if lanes > 1 else "0")

    def pointer(self, address: Value, element: Type) -> Pointer:
        return Pointer(self, element, self.assign(f"inttoptr {address} to ptr"))

    def variable(self, initial: Index) -> Variable:
        initial = self.index(initial)
        variable = Variable(self, initial.type, self._allocate(str(initial.type)))
        variable.set(initial)
        return variable

    def stack(self, element: Type, count: int) -> Pointer:
        """Room for a few elements, on the stack."""
        return Pointer(self, element, self._allocate(f"[{count} x {element.stored}], align {CACHE_LINE}"))

    # Control flow

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        taken, skipped = self._fresh("then"), self._fresh("else")
        self.do(f"br {condition}, label %{taken}, label %{skipped}{_ODDS[likely]}")
        self._lines.append(f"{taken}:")
        yield
        self._continue_at(skipped)
        self._last_branch = (len(self._lines), skipped)

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The alternative to the `when` that has just ended."""
        end, skipped = self._last_branch
        assert end == len(self._lines), "`otherwise` must directly follow a `when`"
        joined = self._fresh("join")
        self._lines[-2:] = [f"  br label %{joined}", f"{skipped}:"]
        yield
        self._continue_at(joined)

    @contextmanager
    def loop_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = self._fresh("loop")
        self._continue_at(head)
        with self.when(condition()):
            yield
            self._leave(f"br label %{head}")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`, with a positive step."""
        counter = self.variable(start)
        with self.loop_while(lambda: counter < stop):
            index = counter.get()
            yield index
            counter.set(self.value(INT64, f"add nsw {index}, {self.index(step).name}"))

    @contextmanager
    def blocks(self, start: Index, stop: Index, size: Index) -> Iterator[tuple[Value, Value]]:
        """A loop over blocks of `size`, giving each one's start and length: the last may be short."""
        with self.loop(start, stop, size) as first:
            yield first, minimum(stop - first, size)

    def give(self, result: Index = 0) -> None:
        """Return from the function."""
        self._leave(f"ret {self.index(result)}")

    # Calls

    def call(self, callee: Routine | Value, *arguments: Index | Pointer) -> Value:
        """Call a routine, or the function at an address."""
        words = [it.address if isinstance(it, Pointer) else self.index(it) for it in arguments]
        if isinstance(callee, Value):
            return self.value(INT64, f"call i64 {self.pointer(callee, INT64).name}({', '.join(map(str, words))})")
        return self.call_symbol(self._symbol_of(callee), INT64, *words)

    def call_symbol(self, symbol: str, result: Type, *arguments: Value | Pointer) -> Value:
        """Call a function by its name, such as one of the C library's."""
        types = ", ".join(str(it.type) if isinstance(it, Value) else "ptr" for it in arguments)
        self._declarations[symbol] = f"declare {result} @{symbol}({types}) nounwind"
        return self.value(result, f"call {result} @{symbol}({', '.join(map(str, arguments))})")

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _allocate(self, what: str) -> str:
        name = self._fresh("%s")
        self._allocations.append(f"  {name} = alloca {what}")
        return name

    def _continue_at(self, label: str) -> None:
        self._lines += [f"  br label %{label}", f"{label}:"]

    def _leave(self, terminator: str) -> None:
        self._lines += [f"  {terminator}", f"{self._fresh('unreached')}:"]
