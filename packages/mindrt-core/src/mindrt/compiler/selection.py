"""Finds each node a kernel: on the Model's device, else by decomposing it, else on the host.

On the Model's device it also chooses the dtype in which the kernel computes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mindrt import operators as op
from mindrt.compiler.precision import add_conversions, narrowed_twin, second_choice, why_float32
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Declined, Kernel
from mindrt.errors import UnsupportedError
from mindrt.ir import (
    Builder,
    Folder,
    Fusion,
    Graph,
    KernelInfo,
    Narrowing,
    Node,
    Operator,
    Renaming,
    Value,
    at,
    decompose,
    dtypes,
    rewrite,
)
from mindrt.ir.kernel_info import STAYS_FLOAT32
from mindrt.ir.scope import current
from mindrt.program.sizes_kernel import SizesKernel


def kernel_for(node: Node, device: DeviceContext, *, plain: bool = False) -> Kernel | Declined:
    """The device's kernel. A tensor of sizes needs none: it is computed on the host and uploaded."""
    kernel = device.plain_kernel(node) if plain else device.kernel(node)
    if isinstance(kernel, Declined) and node.operator is op.sizes:
        return SizesKernel(device, node.dims("elements"), node.output.type)
    return kernel


class Selector:
    """Gives every node that has none a `KernelInfo`. A node that nothing can run gets one without a device."""

    def __init__(
        self, device: DeviceContext, host: DeviceContext | None, folder: Folder | None, *, plain: bool = False
    ) -> None:
        self._device = device
        self._host = host
        self._folder = folder
        self._plain = plain
        precision = None if plain else device.options.precision
        self._precision = None if precision is None else np.dtype(precision)

    def select(self, graph: Graph) -> Graph:
        graph = self._place_all(graph)
        if (converted := add_conversions(graph, self._folder)) is not graph:
            graph = self._place_all(converted)
        if stranded := [(node, node.info.note) for node in graph.nodes if node.info and not node.info.device]:
            raise UnsupportedError(self._explain(stranded))
        return graph

    def on_device(self, node: Node) -> KernelInfo | None:
        """For one node of a graph whose conversions are in place already, so only a kernel can narrow it."""
        info = self._choose(node, may_convert=False)
        return None if isinstance(info, Declined) else info

    def _place_all(self, graph: Graph) -> Graph:
        return rewrite(graph, lambda node: None if node.info else self._place(node), self._folder)

    def _place(self, original: Node) -> Sequence[Value]:
        node = original.clone(original.inputs)
        info = self._choose(node, may_convert=True)
        if not isinstance(info, Declined):
            node = self._with_narrowed_body(node)
            node.info = info
        elif (results := self._decompose(node)) is not None:
            return results
        else:
            node.info = self._fall_back(node, info.reason)
        return current().append(node)

    def _choose(self, node: Node, *, may_convert: bool) -> KernelInfo | Declined:
        """The node's kernel on the Model's device."""
        info = KernelInfo.plain(node, self._device.name)
        if node.operator.fusion is Fusion.STRUCTURAL:
            return info
        narrowing = self._narrowing(node, may_convert)
        if isinstance(narrowing, Narrowing):
            return replace(info, compute_dtype=self._precision, narrowing=narrowing)
        wider = second_choice(node, self._precision)
        if wider is not None and self._device.narrowing(node, wider) is Narrowing.IN_KERNEL:
            return replace(info, compute_dtype=wider, narrowing=Narrowing.IN_KERNEL)
        note = STAYS_FLOAT32 + narrowing.reason.replace(";", ",") if narrowing else ""
        return self._declines(self._device, node) or replace(info, note=note)

    def _narrowing(self, node: Node, may_convert: bool) -> Narrowing | Declined | None:
        dtype, device = self._precision, self._device
        if dtype is None:
            return None
        if all(value.dtype != dtypes.FLOAT32 for value in (*node.inputs, *node.outputs)):
            # A product of 16 bits has nothing to convert, but the device may have a faster kernel that is less exact.
            is_narrow = node.operator.factors and node.output.dtype == dtype
            return Narrowing.IN_KERNEL if is_narrow and device.narrowing(node, dtype) is Narrowing.IN_KERNEL else None
        answer = device.narrowing(node, dtype)
        if not isinstance(answer, Narrowing):
            return answer
        if reason := why_float32(node, dtype):
            return Declined(reason)
        if answer is Narrowing.IN_KERNEL:
            return self._declines(device, node) or answer
        if not (may_convert and node.operator.factors and dtype in dtypes.HALVES):
            return Declined(f"its operands cannot be converted to {dtype}")
        return self._declines(device, narrowed_twin(node, dtype)) or answer

    def _with_narrowed_body(self, node: Node) -> Node:
        """A backend that compiles whole graphs has its groups before selection, so their products are chosen here."""
        if self._precision is None or node.operator is not op.fused or node.attributes["loops"]:
            return node

        def choose(original: Node) -> Sequence[Value]:
            inner = original.clone(original.inputs)
            inner.info = KernelInfo.plain(inner, self._device.name)
            # The body knows a weight only as an input.
            known = inner.clone(arguments.of(inner.inputs))
            if isinstance(narrowing := self._narrowing(known, may_convert=True), Narrowing):
                inner.info = replace(inner.info, compute_dtype=self._precision, narrowing=narrowing)
            return current().append(inner)

        body = node.attribute("body", Graph)
        arguments = Renaming(zip(body.inputs, node.inputs, strict=True))
        return node.clone(node.inputs, body=add_conversions(rewrite(body, choose), None))

    def _declines(self, device: DeviceContext, node: Node) -> Declined | None:
        for value in (*node.inputs, *node.outputs):
            if not device.stores(value.dtype):
                return Declined(f"it stores no {dtypes.name(value.dtype)}")
        if node.operator is op.sizes:
            return None
        answer = device.plain_kernel(node) if self._plain else device.declines(node)
        return answer if isinstance(answer, Declined) else None

    def _decompose(self, node: Node) -> Sequence[Value] | None:
        with Builder(self._folder) as scratch, at(*node.origins):
            results = decompose(node)
        if results is None:
            return None
        for check in scratch.checks.values():
            current().require(check)
        placed = Renaming()
        for part in scratch.nodes:
            rewired = placed.clone(part)
            rewired.info = None
            placed.replace_outputs(part, self._place(rewired))
        return placed.of(results)

    def _fall_back(self, node: Node, reason: str) -> KernelInfo:
        host = self._host
        if host is None or host is self._device or not self._device.options.fallback:
            return KernelInfo.plain(node, "", reason)
        if answer := self._declines(host, node):
            return KernelInfo.plain(node, "", f"{reason}; nor can {host.name!r}: {answer.reason}")
        return KernelInfo.plain(node, host.name, f"fell back from {self._device.name}: {reason}")

    def _explain(self, stranded: Sequence[tuple[Node, str]]) -> str:
        places: dict[tuple[Operator, str], list[str]] = {}
        for node, reason in stranded:
            places.setdefault((node.operator, reason), []).append(node.place)
        lines = [f"the device {self._device.name!r} cannot run all of this graph:"]
        for (_, reason), (first, *others) in places.items():
            lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {reason}")
        if self._host is None:
            lines.append("Install mindrt-cpu to have these run on the host.")
        elif self._host is not self._device and not self._device.options.fallback:
            lines.append("With fallback=True they would run on the host.")
        return "\n".join(lines)
