"""The actors at the two ends of an actor set."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from mindrt.actors.actor import OpActor
from mindrt.actors.context import Frame, Slots
from mindrt.errors import InputError
from mindrt.ir import Sizes, Symbol, Value
from mindrt.ir.types import format_type
from mindrt.program.table import Program

_REMEMBERED_SHAPES = 256


class EntryActor(OpActor):
    """Binds the graph's symbols from the shapes of its inputs, and sends the inputs in."""

    def __init__(self, program: Program) -> None:
        super().__init__("the inputs", (), program.inputs)
        self._declared = [program.slots[slot] for slot in program.inputs]
        self._defines = program.defines
        self._checked = program.checks_inputs
        self.bind = lru_cache(_REMEMBERED_SHAPES)(self._bind_anew)
        """Gives the bindings for inputs of some shapes, or raises for those that do not fit."""

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        if self._checked:
            frame.bindings.update(self.bind(*[tensor.shape for tensor in inputs]))
        return inputs.copy()

    def _bind_anew(self, *shapes: tuple[int, ...]) -> Mapping[Symbol, int]:
        pairs = zip(self._declared, shapes, strict=True)
        typed = [(Value(type, name), shape) for (name, type), shape in pairs if type and self._checked]
        bindings: dict[Symbol, int] = {}
        sources: dict[object, Value] = {}
        for value, shape in typed:
            if len(shape) != value.rank:
                raise _misfit(value, shape, f"the model takes {value.type}, which has {_axes(value.rank)}")
            for size, actual in zip(value.shape, shape, strict=True):
                if isinstance(size, Symbol) and size in self._defines and size not in bindings:
                    bindings[size] = actual
                    sources[size] = value
                    low, high = size.bounds
                    if not low <= actual <= high:
                        limit = f"at least {low}" if actual < low else f"at most {high}"
                        raise _misfit(value, shape, f"{size.name!r} must be {limit}")
        sizes = Sizes(bindings)
        for value, shape in typed:
            for size, actual in zip(value.shape, shape, strict=True):
                if getattr(size, "symbols", frozenset()) <= self._defines and sizes[size] != actual:
                    if isinstance(size, int):
                        raise _misfit(value, shape, f"the model takes {value.type}")
                    source = f" from input {sources[size].name!r}" if size in sources else ""
                    raise _misfit(value, shape, f"{str(size)!r} is {sizes[size]}{source}")
        return bindings


def _axes(count: int) -> str:
    return "1 axis" if count == 1 else f"{count} axes"


def _misfit(value: Value, shape: tuple[int, ...], reason: str) -> InputError:
    return InputError(f"input {value.name!r} is {format_type(value.dtype, shape)}, but {reason}.")


class ExitActor(OpActor):
    """Hands the graph's outputs to whoever started the frame. It waits for every effect and check too."""

    def __init__(self, program: Program) -> None:
        super().__init__("the outputs", program.outputs, ())

    def run(self, frame: Frame, inputs: Slots) -> None:
        frame.finish(inputs.copy())
