"""The one calling convention of native kernels, and the way from a kernel's description to its code.

A kernel is described by a frozen dataclass with an `emit` method. Within its fields, at any depth, each symbolic
size, `Buffer` and `ConstantBuffer` becomes one word of an argument block; all else is structure, and is compiled in.
So a new shape compiles nothing, and kernels that differ only in their tensors share their code.

Every kernel is the function `(arguments, chunk, threads, scratch, status)`. Called for the chunk `PLANNING`, it returns
how many chunks it has, which threads may then run in any order. A kernel with one chunk runs it at once instead. One
that has several stages is planned and run once for each.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar, cast

import numpy as np

from mindrt.backend import Array, Dim, Expression, Operator, Symbol
from mindrt_cpu.native.codegen import CACHE_LINE, INT64, UINT8, Code, Index, Pointer, Routine, Type, Value
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.status import should_stop
from mindrt_cpu.runtime.pool import SCRATCH_BYTES
from mindrt_cpu.runtime.tape import Call, Place
from mindrt_cpu.runtime.target import Target
from mindrt_cpu.runtime.words import MOST_ARGUMENTS, SHARED_BYTES, Status

PLANNING = -1
_PLAIN = (int, float, str, bytes, enum.Enum, Type, Operator, np.generic, np.dtype, type(None))
T = TypeVar("T")


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    WORKSPACE = enum.auto()


@dataclass(frozen=True)
class Buffer:
    """One of the arrays that a launch is given."""

    role: Role
    index: int
    element: Type


@dataclass(frozen=True, eq=False)
class ConstantBuffer:
    """An array that the kernel keeps, such as packed weights."""

    array: Array
    element: Type


class Passed(Expression):
    """A size with an argument of its own, even if it is known, so that kernels which differ in it share their code."""

    __slots__ = ("dim", "multiple")

    def __init__(self, dim: Dim, multiple: int = 1) -> None:
        super().__init__((dim,), dim.bounds if isinstance(dim, Expression) else (dim, dim))
        self.dim = dim
        self.multiple = multiple
        """What the code may take it to be a multiple of."""

    def evaluate(self, lookup: Callable[[Dim], int]) -> int:
        return lookup(self.dim)

    def format(self, depth: int) -> str:
        return str(self.dim)


Memory: TypeAlias = Buffer | ConstantBuffer
Argument: TypeAlias = Expression | Memory


@dataclass(frozen=True)
class View:
    """A tensor within some memory. The offset and strides count elements."""

    memory: Memory
    offset: Dim
    strides: tuple[Dim, ...]

    @property
    def element(self) -> Type:
        return self.memory.element

    def at(self, k: KernelCode, *position: Index) -> Pointer:
        """The address of an element. Axes that `position` leaves out at the end count as 0."""
        pointer = k.memory(self.memory) + k.stride(self.offset)
        for index, stride in zip(position, self.strides, strict=False):
            pointer += index * k.stride(stride)
        return pointer


class Description(Protocol):
    def emit(self, k: KernelCode, /) -> None: ...


class KernelCode(Code):
    """The body of a kernel, with access to its arguments."""

    def __init__(self, description: Description, target: Target, symbol_of: Callable[[Routine], str]) -> None:
        super().__init__(target, symbol_of)
        block, self._chunk, threads, scratch, status = self.parameters(5)
        self.threads = threads
        """How many threads will share the chunks."""
        self._status = self.pointer(status, INT64)
        self._scratch = _Region("scratch", self.pointer(scratch, UINT8), SCRATCH_BYTES)
        self._shared = _Region("shared memory", (self._status + Status.SHARED).cast(UINT8), SHARED_BYTES)
        words = self.pointer(block, INT64)
        description = _anonymous(description, {})
        self._arguments = {argument: words[place] for place, argument in enumerate(_analyse(description)[1])}
        description.emit(self)

    def size(self, dim: Dim) -> Value:
        """The value of a dimension that the description holds. Compute with the result, not with the dimension."""
        return self.index(self.stride(dim))

    def stride(self, dim: Dim) -> Index:
        """Like `size`, but a known number stays an int, from which loads and stores choose their instructions."""
        return self._arguments[dim] if isinstance(dim, Expression) else int(dim)

    def rebind(self, dim: Dim, value: Value) -> None:
        """Give a `Passed` size another value in all the code that follows, such as one that is this chunk's own."""
        assert isinstance(dim, Expression)
        self._arguments[dim] = value

    def memory(self, memory: Memory) -> Pointer:
        return self.pointer(self._arguments[memory], memory.element)

    def scratch(self, element: Type, count: int) -> Pointer:
        """Room for `count` elements that belongs to this chunk. It starts on a cache line and holds leftovers."""
        return self._scratch.take(element, count)

    def shared(self, element: Type, count: int) -> Pointer:
        """Like `scratch`, but the same for all chunks, and kept from one stage to the next."""
        return self._shared.take(element, count)

    @property
    def stage(self) -> Value:
        """Counted from 0. All the chunks of a stage have ended before the next is planned."""
        return self._status[Status.STAGE]

    def plan_stages(self, count: Index) -> None:
        """Have so many stages, and not one. Call it before `split`. Each stage may give another number."""
        with self.when(self._chunk.equals(PLANNING)):
            self._status[Status.STAGES] = self.index(count)

    def split(self, *counts: Index) -> list[Value]:
        """Divide the work into a grid of chunks, and give this chunk's place in it. The last axis varies fastest.

        Call it once, before touching any tensor. What follows never runs for an empty grid.
        """
        total = functools.reduce(Value.__mul__, counts, self.index(1))
        planning = self._chunk.equals(PLANNING)
        with self.when(planning & total.differs(1)):
            self.give(total)
        return unravel(self._chunk + planning.to(INT64), counts)

    def fresh_key(self) -> Value:
        """64 bits that all chunks share, and that no other launch gets. Call it before `split`."""
        with self.when(self._chunk.equals(PLANNING)):
            self._status[Status.KEY] += 1
        return self._status[Status.KEY]

    def fail(self, site: int, value: Value) -> None:
        """Abandon this chunk and stop the tape, blaming `value` at check number `site`. The first fault is kept."""
        with self.when((self._status + Status.SITE).atomic_replace(0, site + 1)):
            self._status[Status.VALUE] = value
        self.give()

    def checkpoint(self) -> None:
        """Abandon this chunk if the run is to stop. A chunk that can take over a few milliseconds needs some."""
        with self.when(should_stop(self, self._status, self._scratch.start.address), likely=False):
            self.give()

    def checkpoint_every(self, period: int, done: Value, step: Index = 1) -> None:
        """A checkpoint if a loop's next `step` takes what it has `done` to a multiple of `period`, a power of two."""
        with self.when(((done + step) & (period - 1)) < step, likely=False):
            self.checkpoint()


@dataclass(eq=False)
class _Region:
    """Memory of a fixed size, which is handed out while the code is written."""

    name: str
    start: Pointer
    size: int
    used: int = 0

    def take(self, element: Type, count: int) -> Pointer:
        offset = self.used
        self.used += -(-count * element.itemsize // CACHE_LINE) * CACHE_LINE
        if self.used > self.size:
            raise MemoryError(f"a native kernel has {self.size} bytes of {self.name}, not {self.used}")
        return (self.start + offset).cast(element)


def unravel(flat: Value, extents: Sequence[Index]) -> list[Value]:
    """The position of element number `flat` in a grid whose last axis varies fastest."""
    position = []
    for extent in reversed(extents[1:]):
        flat, index = divmod(flat, extent)
        position.append(index)
    return [flat, *reversed(position)] if extents else []


def compile_call(description: Description, compiler: Compiler, first: Mapping[Role, int] | None = None) -> Call:
    """`first` is the number among the launch's arrays of the first buffer of each role. Without it, all are inputs."""
    structure, arguments = _analyse(description)
    if len(arguments) > MOST_ARGUMENTS:
        raise ValueError(f"a native kernel takes at most {MOST_ARGUMENTS} arguments, not {len(arguments)}")

    def on_tape(argument: Argument | int) -> Dim | Place | Array:
        if isinstance(argument, Buffer):
            return Place(argument.index + (first[argument.role] if first else 0))
        if isinstance(argument, ConstantBuffer):
            return argument.array
        return on_tape(argument.dim) if isinstance(argument, Passed) else argument

    function = compiler.function(structure, functools.partial(KernelCode, description, compiler.target))
    return Call(function, tuple(map(on_tape, arguments)), {})


def _analyse(description: Description) -> tuple[str, tuple[Argument, ...]]:
    """The description as text in which arguments are only numbered, and those arguments."""
    places: dict[Argument, int] = {}

    def spell(part: object) -> str:
        if isinstance(part, _PLAIN):
            return repr(part)
        if isinstance(part, tuple):
            return f"({','.join(map(spell, part))})"
        if isinstance(part, Expression):
            return f"{multiple_of(part)}${places.setdefault(part, len(places))}"
        if isinstance(part, Buffer | ConstantBuffer):
            return f"@{places.setdefault(part, len(places))}:{part.element!r}"
        return f"{type(part).__module__}.{type(part).__qualname__}" + spell(tuple(_fields(part).values()))

    return spell(description), tuple(places)


def _anonymous(part: T, stand_ins: dict[Expression, Dim]) -> T:
    """`part` with sizes of which nothing is known but what `_analyse` spells, since its code will serve others too."""
    result: object = part
    if isinstance(part, Expression):
        result = stand_ins.setdefault(part, Symbol("size", bounds=(-(2**63), 2**63)) * multiple_of(part))
    elif isinstance(part, tuple):
        result = tuple(_anonymous(it, stand_ins) for it in part)
    elif dataclasses.is_dataclass(part) and not isinstance(part, (*_PLAIN, Buffer, ConstantBuffer, type)):
        result = dataclasses.replace(part, **{name: _anonymous(it, stand_ins) for name, it in _fields(part).items()})
    return cast("T", result)


def _fields(part: object) -> dict[str, object]:
    if not dataclasses.is_dataclass(part):
        raise TypeError(f"a kernel's description cannot hold a {type(part).__name__}")
    return {it.name: getattr(part, it.name) for it in dataclasses.fields(part) if it.compare}


@functools.lru_cache(maxsize=1024)
def multiple_of(size: Dim) -> int:
    """What a size is sure to be a multiple of. It spares many kernels their code for part of a vector."""
    return size.multiple if isinstance(size, Passed) else next(factor for factor in (32, 8, 1) if size % factor == 0)
