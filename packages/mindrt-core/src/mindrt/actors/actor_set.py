"""One graph's linked actors, and the two ways to pass through them: by messages, or by calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mindrt.actors.actor import OpActor
from mindrt.actors.boundary import EntryActor, ExitActor
from mindrt.actors.context import Frame, OpContext, Slots
from mindrt.device.blame import raise_blamed
from mindrt.ir import Symbol
from mindrt.program.table import Program


@dataclass(frozen=True, eq=False, repr=False)
class ActorSet:
    """Any number of runs may be inside it at once."""

    program: Program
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

    @cached_property
    def _turns(self) -> list[tuple[OpActor, list[tuple[int, int, int]]]]:
        """Each actor but the exit, with its data arrows: an output, its destination's place in `actors`, an input."""
        places = {actor: place for place, actor in enumerate(self.actors)}
        return [
            (actor, [(output, places[to], input) for each in actor.data_arrows.values() for output, to, input in each])
            for actor in (self.entry, *self.actors[:-1])
        ]

    def call(self, context: OpContext, outer: Mapping[Symbol, int], inputs: Slots) -> Slots:
        """Run a set that `is_callable`, on this thread and at once. It follows the arrows by itself."""
        frame = Frame(context, dict(outer), list.clear)
        slots = [actor.bound.copy() for actor in self.actors]
        for place, (actor, arrows) in enumerate(self._turns):
            context.check()
            try:
                outputs = actor.run(frame, inputs)
            except Exception as error:
                raise_blamed(error, actor.name, actor.activity)
            assert outputs is not None
            inputs.clear()
            for output, destination, input in arrows:
                slots[destination][input] = outputs[output]
            outputs.clear()
            inputs = slots[place]
        context.check()
        return inputs

    def describe(self) -> list[str]:
        """Lines for `explain()`, with which a plugin's actor can describe a body."""
        from mindrt.program.report import report_graph

        return report_graph(self.program).lines()

    def __repr__(self) -> str:
        return "\n".join(
            f"{actor!r} -> {[*actor.data_arrows]}, before {[arrow.destination for arrow in actor.control_arrows]}"
            for actor in (self.entry, *self.actors)
        )
