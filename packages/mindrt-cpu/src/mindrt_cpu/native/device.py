"""The CPU with generated code for what is hot, and NumPy's kernels for the rest."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import cast

from mindrt.backend import (
    Declined,
    DType,
    Fusion,
    FusionSupport,
    Kernel,
    Layout,
    LoopNest,
    Narrowing,
    Node,
    Options,
    Recording,
    dtypes,
    loops_of,
)
from mindrt.backend import operators as op
from mindrt_cpu.device import NumpyDevice
from mindrt_cpu.native.jit import Compiler
from mindrt_cpu.native.kernels import NativeKernel
from mindrt_cpu.native.layouts import Choice, choose_layouts
from mindrt_cpu.native.loops.arithmetic import ELEMENTWISE, REDUCTIONS
from mindrt_cpu.native.products.packing import Packer
from mindrt_cpu.native.recipes import ANCHORS, NARROWED, UNFUSED, recipe_of
from mindrt_cpu.native.site import NodeMemory, Site
from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.kernels import ReshapeKernel, record
from mindrt_cpu.runtime.target import Target

SUPPORT = FusionSupport(
    operators={*ELEMENTWISE, *REDUCTIONS, op.convert},
    anchors=set(ANCHORS),
    joins_in_place=True,
)


class NativeDevice(NumpyDevice):
    def __init__(self, options: Options, target: Target | None = None) -> None:
        super().__init__(options)
        self._compiler = Compiler(target or host_target(cast("str | None", options.device_options.get("tiles"))))
        self._packer = Packer(self._compiler, options.threads or sys.maxsize)

    @property
    def compiles(self) -> int:  # type: ignore[override]  # core only reads it
        return self._compiler.compilations

    @property
    def fusion(self) -> FusionSupport:
        return SUPPORT

    def target(self, detailed: bool = False) -> str:
        target = self._compiler.target
        return f"{self.name} ({target.processor}, {target.name})" if detailed else self.name

    def declines(self, node: Node) -> Declined | None:
        # Most nodes will be fused before core wants their loops, so NumPy's answer is enough where it has one.
        return super().declines(node) if isinstance(self.plain_kernel(node), Declined) else None

    def narrowing(self, node: Node, dtype: DType) -> Narrowing | Declined | None:
        if (node.operator, dtype) in NARROWED:
            reason = recipe_of(node.operator, dtype).unless(Site(NodeMemory(node, self._packer, self.options)))
            return Declined(reason) if reason else _way_to_narrow(node, dtype)
        if dtype != dtypes.FLOAT16 and node.operator.factors:
            return Declined(f"{self.name} has no {dtype} kernel for {node.operator.name}")
        return super().narrowing(node, dtype)

    def kernel(self, node: Node) -> Kernel | Declined:
        plain = self.plain_kernel(node)
        native = self._native_kernel(node)
        if not isinstance(native, Declined) or isinstance(plain, Declined):
            return native
        plain.note = native.reason
        return plain

    def _native_kernel(self, node: Node) -> Kernel | Declined:
        if not _has_native_dtypes(node):
            return Declined("native code has no such dtype")
        memory = NodeMemory(node, self._packer, self.options)
        if node.operator is op.reshape and not (memory.input_layouts[0].order or memory.output_layouts[0].order):
            return ReshapeKernel(node.output.shape)
        nests = _native_nests(memory)
        return nests if isinstance(nests, Declined) else NativeKernel(memory, nests, self._compiler)

    def layouts(self, node: Node, offered: Sequence[Layout]) -> Choice | None:
        return choose_layouts(node, offered, self._compiler.target)

    def record(self, recording: Recording) -> Kernel | Declined:
        return record(recording)


def _way_to_narrow(node: Node, dtype: DType) -> Narrowing:
    # Converting an operand that changes, such as a live weight or a cache of keys, would take a pass over it.
    if dtype not in dtypes.HALVES or node.inputs[1].constant is None or node.output.dtype == dtype:
        return Narrowing.IN_KERNEL
    # A transformer's residual stream is narrow beside its products. Between convolutions it is most of the traffic.
    return Narrowing.COPIES if node.operator is op.matmul else Narrowing.OPERANDS


def _has_native_dtypes(node: Node) -> bool:
    small = dtypes.SMALL if node.operator in (op.convert_small, op.reinterpret) else ()
    return all(value.dtype in dtypes.ALL or value.dtype in small for value in (*node.inputs, *node.outputs))


def _has_no_work(node: Node) -> bool:
    """Its results are always empty, and it has no indices to check."""
    checks_indices = node.operator.fusion is Fusion.GATHER and 0 not in node.inputs[1].shape
    return all(0 in value.shape for value in node.outputs) and not (checks_indices or node.operator.effects)


def _native_nests(memory: NodeMemory) -> Sequence[LoopNest] | Declined:
    """The nests of a node that native code can run. There are none where a recipe takes the whole node."""
    node = memory.node
    is_whole = node.operator in UNFUSED
    nests = () if is_whole or _has_no_work(node) else loops_of(node, SUPPORT)
    if isinstance(nests, Declined):
        return nests
    for site in [Site(memory)] if is_whole else [Site(memory, nest) for nest in nests if nest.anchor]:
        if reason := recipe_of(site.operator).unless(site):
            return Declined(reason)
    return nests
