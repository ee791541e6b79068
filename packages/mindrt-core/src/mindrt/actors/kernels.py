"""The actors that infer, resize and launch kernels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from mindrt.actors.actor import OpActor, bind_sizes
from mindrt.actors.checks import enforce
from mindrt.actors.context import Counters, Frame, Slots
from mindrt.device.step import Step, StepPlan
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import Check, KernelInfo, Sizes, Symbol, Value

PLANS_FOR_A_STRETCH = 256
PLANS_FOR_A_KERNEL = 32
"""How many shapes an infer actor remembers. There are far more of them when each kernel has its own."""


class Route:
    """Steps in launch order, each with the values that it is the last to read."""

    def __init__(self, steps: Sequence[Step], outputs: Iterable[Value], weights: Mapping[Value, DeviceTensor]) -> None:
        self.steps = tuple(steps)
        self.kernel_count = sum(len(step.nodes) for step in steps)
        self.weights = {value: weights[value] for step in steps for value in step.info.inputs if value in weights}
        dying, later = [], {*outputs, *self.weights}
        for step in reversed(steps):
            dying.append(tuple({*step.info.inputs, *step.info.outputs} - later))
            later.update(dying[-1])
        self.dying = tuple(reversed(dying))


@dataclass(frozen=True, slots=True)
class Plan:
    """A route at one shape."""

    route: Route
    steps: tuple[tuple[Step, StepPlan, tuple[Value, ...]], ...]


class KernelActor(OpActor):
    """Launches one kernel. Its last input is the plan, from its infer actor or, where no size is symbolic, bound."""

    remembered_plans = PLANS_FOR_A_KERNEL
    returns_outputs = True

    def __init__(
        self,
        name: str,
        inputs: Sequence[Value] = (),
        outputs: Sequence[Value] = (),
        steps: Sequence[Step] = (),
        weights: Mapping[Value, DeviceTensor] | None = None,
    ) -> None:
        super().__init__(name, inputs, outputs)
        self.route = Route(steps, outputs, weights or {})

    def choose_route(self, observed: bool) -> Route:
        return self.route

    def plan(self, sizes: Sizes, observed: bool = False) -> Plan:
        """Infer and resize."""
        route = self.choose_route(observed)
        plans = [step.plan(sizes) for step in route.steps]
        return Plan(route, tuple(zip(route.steps, plans, route.dying, strict=True)))

    def run(self, frame: Frame, inputs: Slots) -> Slots | None:
        context, plan = frame.context, inputs.pop()
        if context.callbacks and plan.route is not self.route:
            plan = self.plan(Sizes(frame.bindings), observed=True)
        tensors = dict(zip(self.inputs, inputs, strict=True))
        tensors.update(plan.route.weights)
        inputs.clear()
        for step, resized, dying in plan.steps:
            context.check()
            info = step.info
            operands = info.input_tensors(tensors)
            if context.callbacks:
                results = context.observe(
                    step, operands, partial(step.launch, resized, operands, context.lease, context)
                )
            else:
                results = step.launch(resized, operands, context.lease, context)
            context.counters.launches += len(step.nodes)
            if info.defines:
                bind_sizes(frame, info.defines, info.outputs, results)
            tensors.update(zip(info.outputs, results, strict=True))
            del operands, results
            for value in dying:
                del tensors[value]
        return [tensors[value] for value in self.outputs]

    def describe(self) -> list[str]:
        return [line for step in self.route.steps for line in describe_step(step)]


class SuperKernelActor(KernelActor):
    """Launches a straight stretch of kernels on one device, with no messages inside.

    In `recorded`, the device has joined what it could into single launches. An observed run goes kernel by kernel.
    """

    remembered_plans = PLANS_FOR_A_STRETCH

    def __init__(
        self,
        name: str,
        inputs: Sequence[Value] = (),
        outputs: Sequence[Value] = (),
        steps: Sequence[Step] = (),
        weights: Mapping[Value, DeviceTensor] | None = None,
        recorded: Sequence[Step] = (),
    ) -> None:
        super().__init__(name, inputs, outputs, steps, weights)
        self.recorded = Route(recorded, outputs, weights or {}) if recorded else self.route

    def choose_route(self, observed: bool) -> Route:
        return self.route if observed else self.recorded

    def describe(self) -> list[str]:
        lines = [f"stretch of {len(self.route.steps)} kernels in {len(self.recorded.steps)} launches:"]
        for step in self.recorded.steps:
            if step not in self._plain:
                lines.append(f"  recorded as one {step.kernel.name}{_remark(step.kernel.note)}:")
            members = [self._by_node[node] for node in step.nodes]
            indent = "  " if step in self._plain else "    "
            lines.extend(indent + line for member in members for line in describe_step(member))
        return lines

    @cached_property
    def _plain(self) -> frozenset[Step]:
        return frozenset(self.route.steps)

    @cached_property
    def _by_node(self) -> Mapping[object, Step]:
        return {step.nodes[0]: step for step in self.route.steps}


class KernelInferActor(KernelActor):
    """Only infers and resizes, for `target`, and enforces `checks` first. It touches no tensor and allocates nothing.

    Every shape is an expression over `symbols`, so it waits only for the actors that bind those.
    """

    infers = True

    def __init__(self, target: KernelActor | None, symbols: Iterable[Symbol], checks: Sequence[Check] = ()) -> None:
        super().__init__(f"inference for {target.name}" if target else "the checks on sizes")
        self.target = target
        self.symbols = tuple(symbols)
        self.checks = tuple(checks)
        self._plan_for = lru_cache(target.remembered_plans if target else PLANS_FOR_A_STRETCH)(self._plan_anew)

    def run(self, frame: Frame, inputs: Slots) -> Slots:
        counters = frame.context.counters
        counters.plan_lookups += 1
        return [self._plan_for(counters, *map(frame.bindings.__getitem__, self.symbols))]

    def _plan_anew(self, counters: Counters, *numbers: int) -> Plan | None:
        counters.plans_made += 1
        sizes = Sizes(zip(self.symbols, numbers, strict=True))
        enforce(self.checks, sizes)
        return self.target.plan(sizes) if self.target else None

    def describe(self) -> list[str]:
        return []


def describe_step(step: Step) -> list[str]:
    (node,) = step.nodes
    results = ", ".join(
        f"{type}" + (f" {layout}" if layout.order else "")
        for type, layout in zip(step.info.output_types, step.info.output_formats, strict=True)
    )
    info = node.info or KernelInfo()
    precision = "" if info.compute_dtype is None else f"computes in {info.compute_dtype}"
    notes = _remark(precision) + _remark(info.note) + _remark(step.kernel.note)
    nodes = ", ".join(map(str, step.origins))
    return [f"{step.kernel.name} on {step.device.name} -> {results}{notes}", *([f"    for {nodes}"] if nodes else [])]


def _remark(note: str) -> str:
    return f" ({note})" if note else ""
