"""The actors at the two ends of an actor set, and the set itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mindrt.actors.actor import OpActor
from mindrt.actors.context import Frame, OpContext, Slots
from mindrt.device.step import blame
from mindrt.errors import InputError
from mindrt.ir import Graph, Sizes, Symbol, Value
from mindrt.ir.types import format_type

_REMEMBERED_SHAPES = 256


class EntryActor(OpActor):
    """Binds the graph's symbols from the shapes of its inputs, and sends the inputs in."""

    def __init__(self, graph: Graph) -> None:
        super().__init__("the inputs", (), graph.inputs)
        self._defines = graph.defines
        # A body's other sizes belong to the graph around it, which has checked them already.
        self._checked = bool(graph.defines) or not graph.symbols
        self._bind = lru_cache(_REMEMBERED_SHAPES)(self._bind_anew)

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        if self._checked:
            frame.bindings.update(self._bind(*[tensor.shape for tensor in inputs]))
        return inputs.copy()

    def _bind_anew(self, *shapes: tuple[int, ...]) -> Mapping[Symbol, int]:
        typed = [(value, shape) for value, shape in zip(self.outputs, shapes, strict=True) if value.known_type]
        bindings: dict[Symbol, int] = {}
        sources: dict[object, Value] = {}
        for value, shape in typed:
            if len(shape) != value.rank:
                raise _misfit(value, shape, f"the model takes {value.type}, which has {value.rank} axes")
            for size, actual in zip(value.shape, shape, strict=True):
                if isinstance(size, Symbol) and size in self._defines and size not in bindings:
                    bindings[size], sources[size] = actual, value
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

    def describe(self) -> list[str]:
        return []


def _misfit(value: Value, shape: tuple[int, ...], reason: str) -> InputError:
    return InputError(f"input {value.name!r} is {format_type(value.dtype, shape)}, but {reason}.")


class ExitActor(OpActor):
    """Hands the graph's outputs to whoever started the frame. It waits for every effect and check too."""

    def __init__(self, graph: Graph) -> None:
        super().__init__("the outputs", graph.outputs, ())

    def run(self, frame: Frame, inputs: Slots) -> None:
        frame.finish(inputs.copy())

    def describe(self) -> list[str]:
        return []


@dataclass(frozen=True, eq=False, repr=False)
class ActorSet:
    """One graph's linked actors. Any number of runs may be inside it at once."""

    entry: EntryActor
    actors: Sequence[OpActor]
    """In an order in which they can fire. The last is `exit`."""
    exit: ExitActor

    def start(
        self, context: OpContext, outer: Mapping[Symbol, int], inputs: Slots, finish: Callable[[Slots], None]
    ) -> None:
        """Open a frame and send `inputs` in, emptying that list. `finish` will be given the outputs."""
        self.entry.fire(Frame(context, dict(outer), finish), inputs)

    @cached_property
    def is_callable(self) -> bool:
        """Whether it is one actor and its inference. Messages then have nothing to order, and `call` does without."""
        inner = self.actors[:-1]
        return sum(not actor.infers for actor in inner) <= 1 and all(actor.returns_outputs for actor in inner)

    def call(self, context: OpContext, outer: Mapping[Symbol, int], inputs: Slots) -> Slots:
        """Run a set that `is_callable`, on this thread and at once. It follows the arrows by itself."""
        frame = Frame(context, dict(outer), list.clear)
        slots = {actor: actor.bound.copy() for actor in self.actors}
        slots[self.entry] = inputs
        for actor in (self.entry, *self.actors[:-1]):
            context.check()
            try:
                outputs = actor.run(frame, slots[actor])
            except Exception as error:
                raise blame(error, actor.name, f"its {type(actor).__name__}")  # noqa: B904 (blame sets the cause)
            assert outputs is not None
            slots[actor].clear()
            for arrows in actor.data_arrows.values():
                for output, destination, input in arrows:
                    slots[destination][input] = outputs[output]
            outputs.clear()
        context.check()
        return slots[self.exit]

    def describe(self) -> list[str]:
        return [line for actor in self.actors for line in actor.describe()]

    def __repr__(self) -> str:
        return "\n".join(
            f"{actor!r} -> {[*actor.data_arrows]}, before {[arrow.destination for arrow in actor.control_arrows]}"
            for actor in (self.entry, *self.actors)
        )


def indented(title: str, actors: ActorSet) -> list[str]:
    return [title, *("    " + line for line in actors.describe())]
