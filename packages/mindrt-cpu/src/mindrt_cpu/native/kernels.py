"""One node's kernel, from its description to the calls that a tape makes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mindrt.backend import LoopNest, loops
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.loops.nests import describe_loops
from mindrt_cpu.native.program import Description, Role, compile_call
from mindrt_cpu.native.recipes import recipe_for, recipe_of
from mindrt_cpu.native.site import NodeMemory, Site
from mindrt_cpu.native.walker import machinery
from mindrt_cpu.runtime.kernels import TapeKernel


class NativeKernel(TapeKernel):
    """One node: its loop nests, or its operator's own kernel if `nests` is empty."""

    recordable = True

    def __init__(self, memory: NodeMemory, nests: Sequence[LoopNest], compiler: Compiler) -> None:
        node = memory.node
        self._memory: NodeMemory | None = memory
        self._nests = nests
        self._compiler = compiler
        self.input_layouts = memory.input_layouts
        self.absorbed = frozenset(index for index, value in enumerate(node.inputs) if value.constant is not None)
        anchors = [nest.anchor.operator for nest in nests if nest.anchor] if nests else [node.operator]
        self.name = f"native {anchors[0].name if anchors else 'loops'}"

    def prepare(self) -> None:
        memory = self._memory
        assert memory, "a kernel is prepared once"
        # Letting go of the node's memory lets go of the unpacked weights.
        self._memory = None
        inputs = len(memory.node.inputs)
        first = {Role.INPUT: 0, Role.OUTPUT: inputs, Role.WORKSPACE: inputs + len(memory.node.outputs)}
        described = list(self._describe(memory))
        self.calls = []
        for description, steps in described:
            checks = {
                site: (it.size, it.origins) for site, it in enumerate(steps) if isinstance(it, loops.CheckedIndex)
            }
            call = compile_call(description, self._compiler, first)
            arguments = tuple(memory.packer.shared(it) if isinstance(it, np.ndarray) else it for it in call.arguments)
            self.calls.append(call._replace(arguments=arguments, checks=checks))
        self.note = "; ".join(dict.fromkeys(note for it, _ in described if (note := getattr(it, "note", ""))))
        self.workspaces = tuple(memory.workspaces)
        self.machinery = machinery(self._compiler)

    def _describe(self, memory: NodeMemory) -> Iterator[tuple[Description, Sequence[loops.Step]]]:
        """Each description, and the steps by whose numbers it names a check that fails."""
        if not self._nests:
            for it in recipe_of(memory.node.operator).describe(Site(memory)):
                yield it, [replace(it.check, origins=memory.node.origins)] if hasattr(it, "check") else []
        for nest in self._nests:
            if nest.anchor:
                site = Site(memory, nest)
                yield from ((it, nest.steps) for it in recipe_for(site).describe(site))
            else:
                yield describe_loops(memory.body(nest)), nest.steps

    def source(self) -> str:
        return "\n".join(map(str, self._nests))
