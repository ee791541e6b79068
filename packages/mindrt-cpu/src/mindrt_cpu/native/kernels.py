"""One node's kernel, from its description to the calls that a tape makes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mindrt.backend import LoopNest, Node, Value, dims, loops
from mindrt.backend import operators as op
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.loops.nests import describe_loops
from mindrt_cpu.native.program import Description, Role, compile_call
from mindrt_cpu.native.recipes import UNFUSED, recipe_for, recipe_of
from mindrt_cpu.native.site import NodeMemory, Site
from mindrt_cpu.native.walker import machinery
from mindrt_cpu.runtime.kernels import TapeKernel


class NativeKernel(TapeKernel):
    """One node: its loop nests, or the kernel of an operator that is `UNFUSED`."""

    def __init__(self, memory: NodeMemory, nests: Sequence[LoopNest], compiler: Compiler) -> None:
        node = memory.node
        self._memory: NodeMemory | None = memory
        self._nests = nests
        self._compiler = compiler
        self.input_layouts = memory.input_layouts
        self.absorbed = frozenset(index for index, value in enumerate(node.inputs) if value.constant is not None)
        self.fills = self.recordable = not node.defines
        anchors = (nest.anchor.operator for nest in nests if nest.anchor)
        named = node.operator if node.operator in UNFUSED else next(anchors, None)
        self.name = f"native {named.name if named else 'loops'}"

    def prepare(self) -> None:
        memory = self._memory
        assert memory, "a kernel is prepared once"
        # Letting go of the node's memory lets go of the unpacked weights.
        self._memory = None
        inputs = len(memory.node.inputs)
        first = {Role.INPUT: 0, Role.OUTPUT: inputs, Role.WORKSPACE: inputs + len(memory.node.outputs)}
        described = list(self._describe(memory))
        self.calls = []
        self.rooms = tuple(index for index, value in enumerate(memory.node.outputs) if _part_within(value))
        for description, steps, nest in described:
            if nest and (ends := _copy_from_room(nest, memory.node)):
                self.joins += ((len(self.calls), *ends),)
            checks = {
                site: (it.size, it.origins) for site, it in enumerate(steps) if isinstance(it, loops.CheckedIndex)
            }
            call = compile_call(description, self._compiler, first)
            arguments = tuple(memory.packer.shared(it) if isinstance(it, np.ndarray) else it for it in call.arguments)
            self.calls.append(call._replace(arguments=arguments, checks=checks))
        self.note = "; ".join(dict.fromkeys(note for it, *_ in described if (note := getattr(it, "note", ""))))
        self.workspaces = tuple(memory.workspaces)
        self.machinery = machinery(self._compiler)

    def _describe(self, memory: NodeMemory) -> Iterator[tuple[Description, Sequence[loops.Step], LoopNest | None]]:
        """Each description, the steps by whose numbers it names a check that fails, and its nest."""
        if memory.node.operator in UNFUSED:
            for it in recipe_of(memory.node.operator).describe(Site(memory)):
                yield it, [replace(it.check, origins=memory.node.origins)] if hasattr(it, "check") else [], None
        for nest in self._nests:
            if nest.anchor:
                site = Site(memory, nest)
                yield from ((it, nest.steps, nest) for it in recipe_for(site).describe(site))
            else:
                yield describe_loops(memory.body(nest)), nest.steps, nest

    def source(self) -> str:
        return "\n".join(map(str, self._nests))


def _part_within(value: Value) -> Value | None:
    """For a result of `leave_room`, fused or not, the part that it holds."""
    node = value.producer
    if node and node.operator is op.fused:
        node = node.bodies["body"].outputs[node.outputs.index(value)].producer
    return node.inputs[0] if node and node.operator is op.leave_room else None


def _copy_from_room(nest: LoopNest, node: Node) -> tuple[int, int] | None:
    """The input and the output of a nest that only copies a whole part, to the same place in a tensor like its room."""
    match nest.steps, nest.stores:
        case (loops.Load() as load,), (store,) if load.access == store.access:
            room = node.inputs[load.input]
            part = _part_within(room)
            if part and part.type.size == dims.product(nest.extents) and room.type == node.outputs[store.output].type:
                return load.input, store.output
    return None
