"""What a kernel's description is made from: one node's operands and attributes, and what follows its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar, cast

import numpy as np

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Array,
    Dim,
    DType,
    KernelInfo,
    Layout,
    LoopNest,
    Node,
    Options,
    Shape,
    dims,
    loops,
)
from mindrt.backend import View as Strided
from mindrt_cpu.native.codegen import Type
from mindrt_cpu.native.loops.steps import Body, Epilogue, element_of
from mindrt_cpu.native.products.packing import Packer
from mindrt_cpu.native.program import Buffer, ConstantBuffer, Description, Memory, Role, View

T = TypeVar("T")


class NodeMemory:
    """The memory of one node's kernel. Each tensor is dense in its layout, and constants belong to the kernel."""

    def __init__(self, node: Node, packer: Packer, options: Options) -> None:
        self.node, self.packer, self.options = node, packer, options
        self.input_layouts: Sequence[Layout] = node.info.input_layouts if node.info else ()
        self.output_layouts: Sequence[Layout] = node.info.output_layouts if node.info else ()
        self.input_layouts = self.input_layouts or [DEFAULT_LAYOUT] * len(node.inputs)
        self.output_layouts = self.output_layouts or [DEFAULT_LAYOUT] * len(node.outputs)
        self.outputs = [Buffer(Role.OUTPUT, index, element_of(it.dtype)) for index, it in enumerate(node.outputs)]
        self.workspaces: list[Dim] = []

    def input(self, index: int) -> Memory:
        value = self.node.inputs[index]
        if value.constant is None:
            return Buffer(Role.INPUT, index, element_of(value.dtype))
        return ConstantBuffer(densified(value.constant, self.input_layouts[index]), element_of(value.dtype))

    def body(self, nest: LoopNest) -> Body:
        inputs = {step.input: self.input(step.input) for step in nest.steps if isinstance(step, loops.Load)}
        return Body.of(nest, inputs, self.outputs)


def densified(array: Array, layout: Layout) -> Array:
    """The elements of `array` in the order of `layout`, copied only if they do not lie so already."""
    return np.ascontiguousarray(array.transpose(layout.order) if layout.order else array)


class Operand:
    """A tensor that an operator reads."""

    def __init__(self, memory: NodeMemory, window: loops.Window) -> None:
        self._memory, self._window = memory, window
        self.dtype: DType = window.dtype
        self.shape: Shape = window.view.shape
        self.strides: Shape = window.view.strides

    def broadcast_to(self, shape: Shape) -> Operand:
        return Operand(self._memory, replace(self._window, view=self._window.view.broadcast_to(shape)))

    def restrided(self, shape: Shape, strides: Shape) -> Operand:
        """Another window on its memory, from the same first element."""
        return Operand(self._memory, replace(self._window, view=Strided(shape, strides, self._window.view.offset)))

    def without_repeats(self) -> Operand:
        """The same matrices, with size 1 for each batch axis that only repeats them. A constant then has no symbols."""
        batch = (1 if stride == 0 else size for size, stride in zip(self.shape[:-2], self.strides, strict=False))
        view = replace(self._window.view, shape=(*batch, *self.shape[-2:]))
        return Operand(self._memory, replace(self._window, view=view))

    @cached_property
    def view(self) -> View:
        return View(self._memory.input(self._window.input), self._window.view.offset, self.strides)

    @property
    def is_constant(self) -> bool:
        return self._memory.node.inputs[self._window.input].constant is not None and not self._window.view.symbols

    def constant(self) -> Array:
        """The elements of an operand that `is_constant`. The kernel keeps them only if it also uses `view`."""
        index, view = self._window.input, self._window.view
        source, layout = self._memory.node.inputs[index].constant, self._memory.input_layouts[index]
        assert source is not None and isinstance(view.offset, int)
        if view == Strided.dense(source.shape, layout):
            return source
        shape, strides = cast("tuple[tuple[int, ...], tuple[int, ...]]", (view.shape, view.strides))
        start = densified(source, layout).reshape(-1)[view.offset :]
        return np.lib.stride_tricks.as_strided(start, shape, [it * start.itemsize for it in strides], writeable=False)

    def packed(self) -> View:
        """The matrices of an operand that `is_constant`, as panels."""
        return self.once("panels", self._memory.packer.view)

    def once(self, what: str, make: Callable[[Array], T]) -> T:
        """What `make` makes of an operand that `is_constant`. Layers that share the operand share that too."""
        source = self._memory.node.inputs[self._window.input].constant
        assert source is not None
        return self._memory.packer.once(source, (what, self._window.view), lambda: make(self.constant()))


class Site:
    """One use of an operator that has a kernel of its own: the anchor of a nest, or else a whole node."""

    def __init__(self, memory: NodeMemory, nest: LoopNest | None = None) -> None:
        self._memory, self._nest = memory, nest
        self.target, self.options = memory.packer.target, memory.options
        self.packer = memory.packer
        node, anchor = memory.node, nest.anchor if nest else None
        self.operator = (anchor or node).operator
        self.attributes: Mapping[str, object] = dict(anchor.attributes) if anchor else node.attributes
        self.shape: Shape = nest.extents if nest else node.outputs[0].shape
        """That of the result."""
        self.compute_dtype: DType | None = (anchor or node.info or KernelInfo()).compute_dtype
        """What the device's `narrowing` agreed to compute this in. None keeps the operands' dtype."""
        whole = (
            loops.Window(value.dtype, index, Strided.dense(value.shape, memory.input_layouts[index]))
            for index, value in enumerate(node.inputs)
        )
        self.operands = [Operand(memory, window) for window in (anchor.operands if anchor else whole)]

    def epilogue(self, order: Sequence[int] | None = None) -> Epilogue:
        """What takes an anchor's results. Its positions follow the result's axes in `order`."""
        assert self._nest, "only an anchor has an epilogue"
        body = self._memory.body(self._nest)
        return Epilogue(body if order is None else body.reordered(order))

    def output(self, index: int) -> View:
        """An output of a whole node."""
        strides = self._memory.output_layouts[index].strides(self._memory.node.outputs[index].shape)
        return View(self._memory.outputs[index], 0, strides)

    def not_row_major(self) -> str | None:
        """The objection of a kernel that takes a whole node's tensors as flat arrays."""
        layouts = (*self._memory.input_layouts, *self._memory.output_layouts)
        return "native code needs the default layout" if any(layout.order for layout in layouts) else None

    def workspace(self, element: Type, shape: Shape) -> View:
        """Room that all the kernel's descriptions share for the length of a launch."""
        self._memory.workspaces.append(dims.product(shape) * element.itemsize)
        memory = Buffer(Role.WORKSPACE, len(self._memory.workspaces) - 1, element)
        return View(memory, 0, DEFAULT_LAYOUT.strides(shape))


Objection: TypeAlias = Callable[[Site], str | None]


@dataclass(frozen=True)
class Recipe:
    """How an operator becomes native code."""

    describe: Callable[[Site], Sequence[Description]]
    """Gives the descriptions, which run one after the other. It may be slow: this is where weights are packed."""
    unless: Objection
    """Gives the reason why the operator cannot be served here, or None. Selection asks often, so it must be quick."""
