"""Compiled programs as core's kernels: one node's, a reshape that moves nothing, and a whole recording's."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Arrays,
    Kernel,
    KernelError,
    Launch,
    Layout,
    LoopNest,
    Node,
    Recording,
    RunControl,
    Sizes,
    Value,
    loops,
    plan_arena,
)
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.loops.nests import describe_loops
from mindrt_cpu.native.loops.scatter import Scatter
from mindrt_cpu.native.loops.steps import element_of
from mindrt_cpu.native.program import Buffer, Description, Held, Program, Role, compile_program
from mindrt_cpu.native.recipes import RECIPES, recipe_for
from mindrt_cpu.native.site import Frame, Site, densified
from mindrt_cpu.native.tape import Place, Step, Tape, TapeFault, machinery


@dataclass(frozen=True)
class _Part:
    """One program of a kernel, and the steps by whose numbers it names a check that fails."""

    program: Program
    steps: Sequence[loops.Step]

    def error(self, fault: TapeFault, sizes: Sizes) -> KernelError:
        check = self.steps[fault.site]
        assert isinstance(check, loops.CheckedIndex)
        return KernelError.bad_index(fault.value, sizes[check.size], check.origins)


class _TapeKernel(Kernel):
    """A kernel that walks a tape over its inputs, outputs and workspaces, numbered in that order."""

    fills = True
    parts: Sequence[_Part]
    input_layouts: Sequence[Layout]
    tape: Tape

    def resize(self, sizes: Sizes) -> Launch:
        tape, layouts = self.tape, self.input_layouts
        words = array("q", map(sizes.__getitem__, tape.dims))
        reordered = [(index, layout.order) for index, layout in enumerate(layouts) if layout.order]

        def launch(inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
            if reordered:
                inputs = list(inputs)
                for index, order in reordered:
                    inputs[index] = None if inputs[index] is None else inputs[index].transpose(order)
            try:
                arrays = [*map(np.ascontiguousarray, inputs), *outputs, *workspaces]
                tape.run(words, arrays, control.threads or sys.maxsize, control.check)
            except TapeFault as fault:
                raise self.parts[fault.step].error(fault, sizes) from None
            return outputs

        return launch


class NativeKernel(_TapeKernel):
    """One node: its loop nests, or its operator's own kernel if `nests` is empty."""

    recordable = True

    def __init__(self, frame: Frame, nests: Sequence[LoopNest], compiler: Compiler) -> None:
        node = frame.node
        self._frame: Frame | None = frame
        self._nests, self._compiler = nests, compiler
        self._counts = len(node.inputs), len(node.outputs)
        self.input_layouts = self._frame.input_layouts
        self.absorbed = frozenset(index for index, value in enumerate(node.inputs) if value.constant is not None)
        anchors = [nest.anchor.operator for nest in nests if nest.anchor] if nests else [node.operator]
        self.name = f"native {anchors[0].name if anchors else 'loops'}"

    def prepare(self) -> None:
        # Letting go of the frame lets go of the unpacked weights.
        frame, self._frame = self._frame, None
        assert frame, "a kernel is prepared once"
        described = list(self._describe(frame))
        self.parts = [_Part(compile_program(it, self._compiler), steps) for it, steps in described]
        self.note = "; ".join(dict.fromkeys(it.note for it, _ in described if hasattr(it, "note")))
        self.workspaces = tuple(frame.workspaces)
        machinery(self._compiler)  # now, since `resize` must not compile

    def _describe(self, frame: Frame) -> Iterator[tuple[Description, Sequence[loops.Step]]]:
        if not self._nests:
            for it in RECIPES[frame.node.operator].describe(Site(frame)):
                yield it, [replace(it.check, origins=frame.node.origins)] if isinstance(it, Scatter) else []
        for nest in self._nests:
            if nest.anchor:
                site = Site(frame, nest)
                yield from ((it, nest.steps) for it in recipe_for(site).describe(site))
            else:
                yield describe_loops(frame.body(nest)), nest.steps

    @cached_property
    def tape(self) -> Tape:  # type: ignore[override]  # most kernels are recorded, and never need one of their own
        inputs, outputs = self._counts
        first = {Role.INPUT: 0, Role.OUTPUT: inputs, Role.WORKSPACE: inputs + outputs}
        steps = (Step(part.program, lambda it: Place(first[it.role] + it.index)) for part in self.parts)
        return Tape(steps, self._compiler)

    def source(self) -> str:
        return "\n".join(map(str, self._nests))


class ReshapeKernel(Kernel):
    """A dense tensor under another shape."""

    name = "native reshape"
    recordable = aliases_input = True

    def __init__(self, node: Node) -> None:
        self._shape = node.output.shape

    def resize(self, sizes: Sizes) -> Launch:
        shape = sizes.of(self._shape)
        return lambda inputs, outputs, workspaces, control: (inputs[0].reshape(shape),)


class RecordedKernel(_TapeKernel):
    """Many native kernels as one foreign call, whose intermediate values lie in one workspace."""

    name = "native tape"

    def __init__(self, recording: Recording, compiler: Compiler) -> None:
        self._recording: Recording | None = recording
        self._compiler = compiler

    def prepare(self) -> None:
        recording, self._recording = self._recording, None
        assert recording, "a kernel is prepared once"
        arena = plan_arena(recording)
        arrays = (*recording.inputs, *recording.outputs)
        places: dict[Value, Place | Held] = {value: Place(index) for index, value in enumerate(arrays)}
        places |= {value: Place(len(arrays), offset) for value, offset in arena.offsets.items()}
        for value, weight in recording.weights.items():
            places[value] = Held(densified(weight, DEFAULT_LAYOUT), element_of(value.dtype))

        def locate(node: Node, buffer: Buffer) -> Place | Held:
            if buffer.role is Role.WORKSPACE:
                return Place(len(arrays), arena.workspace_offsets[node][buffer.index])
            return places[arena.home((node.inputs if buffer.role is Role.INPUT else node.outputs)[buffer.index])]

        native = [(node, kernel) for node, kernel in recording.steps if isinstance(kernel, NativeKernel)]
        layouts = {
            value: it for node, kernel in native for value, it in zip(node.inputs, kernel.input_layouts, strict=True)
        }
        self.input_layouts = [layouts.get(value, DEFAULT_LAYOUT) for value in recording.inputs]
        self.workspaces = (arena.size,)
        self.parts = [part for _, kernel in native for part in kernel.parts]
        steps = (Step(part.program, partial(locate, node)) for node, kernel in native for part in kernel.parts)
        self.tape = Tape(steps, self._compiler)
