"""The actors that infer, resize and launch kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache

from mindrt.actors.actor import OpActor
from mindrt.actors.context import Frame, Slots
from mindrt.ir import Check, Sizes, Symbol
from mindrt.ir.graph import name_origins
from mindrt.program.checks import enforce
from mindrt.program.launching import Resized
from mindrt.program.route import Counters, Route
from mindrt.program.table import Program, Stretch

PLANS_FOR_A_STRETCH = 256
PLANS_FOR_A_KERNEL = 32
"""How many shapes an infer actor remembers. There are far more of them when each kernel has its own."""


class Plan:
    """A stretch at one shape."""

    def __init__(self, actor: KernelActor, sizes: Sizes) -> None:
        self._actor = actor
        self._sizes = sizes
        self.launches = actor.route.resize(sizes)

    @cached_property
    def observed(self) -> Sequence[Resized]:
        actor = self._actor
        return self.launches if actor.observed_route is actor.route else actor.observed_route.resize(self._sizes)


class KernelActor(OpActor):
    """Launches one kernel. Its last input is the plan, from its infer actor or, where no size is symbolic, bound."""

    remembered_plans = PLANS_FOR_A_KERNEL
    returns_outputs = True

    def __init__(self, program: Program, stretch: Stretch) -> None:
        origins = tuple(dict.fromkeys(origin for row in stretch.launches for origin in row.origins))
        super().__init__(name_origins(origins) if origins else stretch.rows[0].place, stretch.inputs, stretch.outputs)
        self._program = program
        self._stretch = stretch
        self.route = Route(program, stretch.launches, stretch.inputs, stretch.outputs)

    @property
    def observed_route(self) -> Route:
        return self.route

    def run(self, frame: Frame, inputs: Slots) -> Slots | None:
        context = frame.context
        plan = inputs.pop()
        if context.callbacks:
            return self.observed_route.run(plan.observed, inputs, frame.bindings, context, context.observe)
        return self.route.run(plan.launches, inputs, frame.bindings, context)


class SuperKernelActor(KernelActor):
    """Launches a straight stretch of kernels on one device, with no messages inside.

    The device has joined what it could into single launches. An observed run goes kernel by kernel.
    """

    remembered_plans = PLANS_FOR_A_STRETCH

    @cached_property
    def observed_route(self) -> Route:
        stretch = self._stretch
        if stretch.launches == stretch.rows:
            return self.route
        return Route(self._program, stretch.rows, stretch.inputs, stretch.outputs)


class KernelInferActor(KernelActor):
    """Only infers and resizes, for `target`, and enforces `checks` first. It touches no tensor and allocates nothing.

    Every shape is an expression over `symbols`, so it waits only for the actors that bind those.
    """

    infers = True

    def __init__(self, target: KernelActor | None, symbols: Iterable[Symbol], checks: Sequence[Check] = ()) -> None:
        OpActor.__init__(self, f"inference for {target.name}" if target else "the checks on sizes", (), ())
        self.target = target
        self.symbols = tuple(symbols)
        self.checks = tuple(checks)
        self._plan_for = lru_cache(target.remembered_plans if target else PLANS_FOR_A_STRETCH)(self._plan_anew)

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        counters = frame.context.counters
        counters.plan_lookups += 1
        return [self.plan(frame.bindings, counters)]

    def plan(self, bindings: Mapping[Symbol, int], counters: Counters) -> Plan | None:
        return self._plan_for(counters, *map(bindings.__getitem__, self.symbols))

    def _plan_anew(self, counters: Counters, *numbers: int) -> Plan | None:
        counters.plans_made += 1
        sizes = Sizes(zip(self.symbols, numbers, strict=True))
        enforce(self.checks, sizes)
        return Plan(self.target, sizes) if self.target else None
