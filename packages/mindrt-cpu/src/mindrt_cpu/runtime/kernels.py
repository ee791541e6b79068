"""Machine code as core's kernels: a tape for one node or for a whole recording, and a reshape that moves nothing."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Array,
    Arrays,
    Declined,
    Kernel,
    KernelError,
    Launch,
    Layout,
    LoopWiring,
    Node,
    Recording,
    RunControl,
    RunTrips,
    Shape,
    Sizes,
    Value,
    plan_arena,
)
from mindrt_cpu.runtime.tape import Call, Machinery, Place, Tape, TapeFault
from mindrt_cpu.runtime.trips import TapeLoop


class TapeKernel(Kernel):
    """Walks its calls over its inputs, outputs and workspaces, which their places number in that order.

    One that does not fill gives positions, whose number depends on the data. It finds that in a walk of its own.
    """

    fills = True
    calls: Sequence[Call]
    machinery: Machinery
    input_layouts: Sequence[Layout]
    rooms: tuple[int, ...] = ()
    """The outputs of which it writes only a part of a later concatenation."""
    joins: tuple[tuple[int, int, int], ...] = ()
    """For each call that is needless if an input lies in an output's memory: the numbers of those three."""

    @cached_property
    def tape(self) -> Tape:
        """Most kernels are recorded, and never need one of their own."""
        return Tape(self.calls, self.machinery)

    def resize(self, sizes: Sizes) -> Launch:
        run = self.tape.run
        rooms = self.rooms
        words = array("q", map(sizes.__getitem__, self.tape.dims))
        reordered = [(index, layout.order) for index, layout in enumerate(self.input_layouts) if layout.order]

        def launch(inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
            if reordered:
                inputs = list(inputs)
                for index, order in reordered:
                    inputs[index] = None if inputs[index] is None else inputs[index].transpose(order)
            # Only outside a recording, where an observer may look at all of it.
            for index in rooms:
                outputs[index].fill(0)
            arrays = (*map(np.ascontiguousarray, inputs), *outputs, *workspaces)
            try:
                run(words, arrays, control.threads or sys.maxsize, control.check)
            except TapeFault as fault:
                raise self._error_for(sizes, fault) from None
            return outputs

        return launch if self.fills else partial(_count_and_fill, launch)

    def resize_loop(self, sizes: Sizes, wiring: LoopWiring) -> RunTrips | None:
        if not self.fills or any(layout.order for layout in self.input_layouts):
            return None
        tape = self._loop_tapes.get(wiring) or self._loop_tapes.setdefault(wiring, self._rewired(wiring))
        return TapeLoop(tape, array("q", map(sizes.__getitem__, tape.dims)), wiring, partial(self._error_for, sizes))

    @cached_property
    def _loop_tapes(self) -> dict[LoopWiring, Tape]:
        """A kernel is the body of one loop, so there is one."""
        return {}

    def _rewired(self, wiring: LoopWiring) -> Tape:
        def locate(number: int) -> Place:
            operand = wiring.inputs[number] if number < len(wiring.inputs) else None
            return Place(number - len(wiring.inputs) + wiring.operands if operand is None else operand)

        return Tape((call.moved(locate) for call in self.calls), self.machinery)

    def _error_for(self, sizes: Sizes, fault: TapeFault) -> KernelError:
        size, origins = self.calls[fault.step].checks[fault.site]
        return KernelError.bad_index(fault.value, sizes[size], origins)


def _count_and_fill(walk: Launch, inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
    """A walk that finds a negative number at the start of its workspace only puts the result's length there."""
    length = workspaces[0][:8].view(np.int64)
    length[0] = -1
    walk(inputs, [length], workspaces, control)
    return walk(inputs, [np.empty(length[0], np.int64)], workspaces, control)


class ReshapeKernel(Kernel):
    """A dense tensor under another shape."""

    name = "native reshape"
    recordable = aliases_input = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def resize(self, sizes: Sizes) -> Launch:
        shape = sizes.of(self.shape)
        return lambda inputs, outputs, workspaces, control: (inputs[0].reshape(shape),)


def record(recording: Recording) -> TapeKernel | Declined:
    """Many native kernels as one foreign call, whose intermediate values lie in one workspace."""
    native = [(node, kernel) for node, kernel in recording.steps if isinstance(kernel, TapeKernel)]
    if not native:
        return Declined("none of the kernels has any code")
    joined: dict[Value, Value] = {}
    needless: set[tuple[Node, int]] = set()
    inner = {value for node, _ in native for value in node.outputs}.difference(recording.outputs)
    for node, kernel in native:
        for call, room, result in kernel.joins:
            if node.inputs[room] in inner and node.inputs[room] not in joined:
                joined[node.inputs[room]] = node.outputs[result]
                needless.add((node, call))
    arena = plan_arena(recording, joined)
    arrays = (*recording.inputs, *recording.outputs)
    places: dict[Value, Place | Array] = {value: Place(index) for index, value in enumerate(arrays)}
    places |= {value: Place(len(arrays), offset) for value, offset in arena.offsets.items()}
    places |= {value: np.ascontiguousarray(weight) for value, weight in recording.weights.items()}

    def locate(node: Node, number: int) -> Place | Array:
        tensors = (*node.inputs, *node.outputs)
        if number < len(tensors):
            return places[arena.home(tensors[number])]
        return Place(len(arrays), arena.workspace_offsets[node][number - len(tensors)])

    layouts = {
        value: layout for node, it in native for value, layout in zip(node.inputs, it.input_layouts, strict=True)
    }
    recorded = TapeKernel()
    recorded.name = "native tape"
    recorded.note = f"parts of concatenations that are never copied: {len(joined)}" if joined else ""
    recorded.calls = [
        call.moved(partial(locate, node))
        for node, kernel in native
        for number, call in enumerate(kernel.calls)
        if (node, number) not in needless
    ]
    recorded.machinery = native[0][1].machinery
    recorded.input_layouts = [layouts.get(value, DEFAULT_LAYOUT) for value in recording.inputs]
    recorded.workspaces = (arena.size,)
    return recorded
