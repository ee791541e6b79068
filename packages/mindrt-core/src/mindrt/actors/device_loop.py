"""Hands all the trips of a loop whose body is one launch to the device, so that none passes through Python."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.context import Frame, OpContext
from mindrt.actors.single_launch import SingleLaunch
from mindrt.device.repetition import LoopWiring, RunTrips
from mindrt.device.tensor import DeviceTensor
from mindrt.ir import DEFAULT_LAYOUT, Array, Sizes, ValueType, dtypes
from mindrt.program.launching import Resized

_FIRST_STACK_BYTES = 1 << 14
"""The room for what the first trips emit. It doubles, since a loop may end long before its limit."""


class DeviceLoop:
    def __init__(self, body: SingleLaunch, carried: int) -> None:
        self._body = body
        self._carried = carried
        program = body.program
        launcher = body.launcher
        inputs = [None if it in launcher.kernel.absorbed else slot for it, slot in enumerate(launcher.info.inputs)]
        constants = [slot for slot in dict.fromkeys((*inputs, *body.homes)) if slot in program.weights]
        self._constants = [program.weights[slot].array for slot in constants if slot is not None]
        places = {slot: place for place, slot in enumerate((*program.inputs, *constants, *launcher.info.outputs))}
        condition, *results = (places[slot] for slot in body.homes)
        self._wiring = LoopWiring(
            operands=len(program.inputs) + len(constants),
            inputs=tuple(None if slot is None else places[slot] for slot in inputs),
            condition=condition,
            carried=tuple(results[:carried]),
            emitted=tuple(results[carried:]),
        )
        self._types = [type for type in program.types_of(program.outputs) if type]

    @staticmethod
    def of(body: ActorSet, carried: int) -> DeviceLoop | None:
        single = SingleLaunch.of(body)
        return DeviceLoop(single, carried) if single else None

    def run(self, frame: Frame, operands: Sequence[DeviceTensor], limit: int) -> list[DeviceTensor] | None:
        """The results of a loop of at least one trip. None if a carried shape changes, or the device declines."""
        context = frame.context
        launcher = self._body.launcher
        bindings = {**frame.bindings, **self._body.bind([tensor.shape for tensor in operands])}
        resized = self._body.resize(bindings, context.counters)
        context.counters.plan_lookups += self._body.plan_lookups
        sizes = Sizes(bindings)
        condition, *results = (type.resolve(sizes) for type in self._types)
        carried = [tensor.type for tensor in operands[2 : 2 + self._carried]]
        if condition.dtype != dtypes.BOOL or condition.size != 1 or results[: self._carried] != carried:
            return None
        try:
            run_trips = launcher.kernel.resize_loop(resized.sizes, self._wiring)
            arrays = [*(tensor.array for tensor in operands), *self._constants]
            return self._run_trips(run_trips, resized, arrays, results, limit, context) if run_trips else None
        except Exception as error:
            launcher.blame(error, resized)

    def _run_trips(
        self,
        run_trips: RunTrips,
        resized: Resized,
        operands: list[Array],
        results: Sequence[ValueType],
        limit: int,
        context: OpContext,
    ) -> list[DeviceTensor]:
        launcher = self._body.launcher
        device = launcher.device
        lease = context.lease
        carried = slice(2, 2 + self._carried)
        emitted = results[self._carried :]
        trip_bytes = sum(resized.sizes[type.byte_size] for type in emitted)
        # One trip's outputs, and the carried values that it reads.
        claims = list(map(lease.claim, (*resized.output_sizes, *(array.nbytes for array in operands[carried]))))
        pieces: list[list[Array]] = [[] for _ in emitted]
        borrowed = []
        done = 0
        try:
            for size in resized.workspace_sizes:
                borrowed.append(lease.borrow(device, size))
            while done < limit:
                most = min(limit - done, max(done, _FIRST_STACK_BYTES // (trip_bytes or 1), 1))
                claims.append(lease.claim(most * trip_bytes))
                stacks = [device.empty(ValueType(it.dtype, (most, *it.shape)), DEFAULT_LAYOUT) for it in emitted]
                operands[0] = np.array(done, np.int64)
                trips = run_trips(
                    operands,
                    outputs=list(map(device.empty, resized.output_types, launcher.info.output_formats)),
                    workspaces=[workspace.array for workspace in borrowed],
                    stacks=stacks,
                    most=most,
                    control=context,
                )
                done += trips.made
                context.counters.launches += trips.made * self._body.kernel_count
                operands[carried] = trips.carried
                for kept, stack in zip(pieces, stacks, strict=True):
                    kept.append(stack[: trips.made])
                if not trips.goes_on:
                    break
        finally:
            for workspace in borrowed:
                lease.give_back(workspace)
        arrays = [*operands[carried], *map(np.concatenate, pieces)]
        del claims
        return [DeviceTensor(it, it.dtype, it.shape, device, lease.claim(it.nbytes)) for it in arrays]
