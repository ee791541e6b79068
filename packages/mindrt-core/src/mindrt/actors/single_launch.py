"""Finds the actor sets that come to one launch, which a repeated run and a loop's trips can reach without actors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.host import FindTokensActor
from mindrt.actors.kernels import KernelActor, KernelInferActor, Plan
from mindrt.ir import Symbol
from mindrt.program.launching import Resized
from mindrt.program.route import Counters


class SingleLaunch:
    """One kernel that fills its outputs, on a `direct` device. Only aliases of tensors may follow it.

    Before it, the host may find the real tokens among the feeds. What it finds then counts among the inputs.
    """

    def __init__(self, actors: ActorSet, actor: KernelActor, finder: FindTokensActor | None) -> None:
        self.program = actors.program
        self.finder = finder
        self.inputs = (*self.program.inputs, *(finder.outputs if finder else ()))
        self._entry = actors.entry
        self._actor = actor
        self._inferrers = [it for it in actors.actors if isinstance(it, KernelInferActor)]
        self.plan_lookups = len(self._inferrers)
        self.launcher, *aliases = actor.route.launchers
        self.kernel_count = self.launcher.kernel_count + len(aliases)
        homes: dict[int, int] = {}
        for alias in aliases:
            homes[alias.info.outputs[0]] = homes.get(alias.info.inputs[0], alias.info.inputs[0])
        self.homes = [homes.get(slot, slot) for slot in self.program.outputs]
        """For each of the program's outputs, the slot whose bytes it is: the launch's, an input's or a weight's."""

    @staticmethod
    def of(actors: ActorSet) -> SingleLaunch | None:
        program = actors.program
        finder = next((it for it in actors.actors if isinstance(it, FindTokensActor)), None)
        if len(program.parts) != 1 + bool(finder) or None in program.types_of((*program.inputs, *program.outputs)):
            return None
        actor = next(it for it in actors.actors if not isinstance(it, KernelInferActor | FindTokensActor))
        if not isinstance(actor, KernelActor) or not actor.returns_outputs:
            return None
        first, *others = actor.route.launchers
        is_plain = first.device.direct and first.kernel.fills and not first.info.defines
        is_alone = all(other.kernel.aliases_input for other in others)
        is_local = all(name == first.device.name for name in program.input_devices)
        return SingleLaunch(actors, actor, finder) if is_plain and is_alone and is_local else None

    def bind(self, shapes: Sequence[tuple[int, ...]]) -> Mapping[Symbol, int]:
        """What the entry actor and the finder make of `inputs` of these shapes."""
        fed = len(self.program.inputs)
        bindings = self._entry.bind(*shapes[:fed])
        return {**bindings, **dict.fromkeys(self.finder.defines, shapes[fed][0])} if self.finder else bindings

    def resize(self, bindings: Mapping[Symbol, int], counters: Counters) -> Resized:
        """What the infer actors make of these bindings."""
        plans = [inferrer.plan(bindings, counters) for inferrer in self._inferrers]
        plan: Plan = next(filter(None, plans), self._actor.bound[-1])
        return plan.launches[0]
