"""A program: rows in an order in which they can run, and the tables that their keys and slots index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mindrt.caching import OnceCache
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Kernel
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, MindrtError, OperandError
from mindrt.ir import Array, Check, Demand, DType, Symbol, ValueType
from mindrt.ir.types import format_type
from mindrt.program.rows import Branch, OpRuntimeInfo, Repeat, RunKernel, Slot

MOST_VARIANTS = 64
"""Of one any-type graph."""


class Declaration(NamedTuple):
    """What a slot holds."""

    name: str
    type: ValueType | None
    """None where only a run shows the dtype or the rank."""


class Stretch(NamedTuple):
    """Kernels that follow each other on one device."""

    rows: tuple[OpRuntimeInfo, ...]
    launches: tuple[OpRuntimeInfo, ...]
    """The same work, in which the device has joined what it could into recorded launches."""
    inputs: tuple[Slot, ...]
    """What it reads from outside, less the weights."""
    outputs: tuple[Slot, ...]
    """What is read after it."""


class Seen(NamedTuple):
    """What a run shows of one input of an any-type graph, as far as the graph depends on it."""

    dtype: DType
    rank: int
    shape: tuple[int, ...] | None = None
    data: bytes | None = None

    @property
    def contents(self) -> Array | None:
        return None if self.data is None else np.frombuffer(self.data, self.dtype).reshape(self.shape or ())

    def __str__(self) -> str:
        return format_type(self.dtype, "?" * self.rank if self.shape is None else self.shape)


Key: TypeAlias = tuple[Seen | None, ...]
"""None for an input whose type was known all along."""


class Template(NamedTuple):
    """An any-type graph as the run half knows it: the programs so far, and the functions that make another."""

    demands: tuple[Demand | None, ...]
    """What each input adds to the key."""
    transform: Callable[[Key], Any]
    """Gives a graph, which only `compile` understands."""
    compile: Callable[[Any], Program]
    variants: OnceCache[Program]

    def variant(self, key: Key, check: Callable[[], object] = lambda: None) -> Program:
        """The program for a key, compiled once. `check` is called while another thread compiles it."""
        return self.variants.get(key, lambda: self.compile(self._graph_for(key)), check)

    def _graph_for(self, key: Key) -> object:
        try:
            return self.transform(key)
        except OperandError as error:
            # The template fits other types, so it is these inputs that are wrong.
            raise InputError(str(error)) from error


class NotSaved(MindrtError):
    """A program that was opened from a folder has met a key for which no variant was saved."""


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """All that running a graph needs. It can be saved, unless it has `functions`."""

    slots: Sequence[Declaration]
    inputs: tuple[Slot, ...]
    input_devices: tuple[str, ...]
    """Where each input must arrive. One without a type goes to the host if this device cannot store it."""
    outputs: tuple[Slot, ...]
    defines: frozenset[Symbol]
    """The symbols that are bound from the inputs' shapes."""
    checks_inputs: bool
    """False for a body whose sizes all belong to the graph around it, which has checked them already."""
    checks: tuple[Check, ...]
    parts: tuple[Stretch | OpRuntimeInfo, ...]
    """Each gets an actor: a stretch of kernels, or a structural row."""
    merged: bool
    """False where each kernel is a stretch of its own."""
    weights: Mapping[Slot, DeviceTensor]
    """The array is None where all the kernels that read it have absorbed it."""
    kernels: Sequence[Kernel]
    devices: Mapping[str, DeviceContext]
    templates: Sequence[Template] = ()
    functions: Sequence[Callable[..., Any]] = ()
    """The user's and the plugins' own Python."""
    padding: tuple[str, ...] = ()
    """What `explain()` says of the padding that is left out, or why it is not."""

    @property
    def rows(self) -> Iterator[OpRuntimeInfo]:
        for part in self.parts:
            yield from part.rows if isinstance(part, Stretch) else (part,)

    @property
    def bodies(self) -> Iterator[Program]:
        """Those of its branches and loops."""
        for part in self.parts:
            match part:
                case OpRuntimeInfo(action=Branch(if_true, if_false, _)):
                    yield from (if_true, if_false)
                case OpRuntimeInfo(action=Repeat(body, _)):
                    yield body

    def family(self) -> list[Program]:
        """This program and all within it: bodies, and the variants that have been compiled. Each is listed once."""
        found = {self: None}
        waiting = [self]
        while waiting:
            program = waiting.pop()
            variants = (variant for template in program.templates for variant in template.variants.values())
            new = dict.fromkeys(inner for inner in (*program.bodies, *variants) if inner not in found)
            found.update(new)
            waiting.extend(new)
        return list(found)

    def kernel_of(self, row: OpRuntimeInfo) -> Kernel:
        assert isinstance(row.action, RunKernel)
        return self.kernels[row.action.kernel]

    def types_of(self, slots: Sequence[Slot]) -> list[ValueType | None]:
        return [self.slots[slot].type for slot in slots]
