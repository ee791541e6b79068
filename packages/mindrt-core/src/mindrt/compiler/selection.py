"""Finds each node a kernel: on the Model's device, else by decomposing it, else on the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mindrt import operators as op
from mindrt.device.context import DeviceContext
from mindrt.device.kernel import Declined, FunctionKernel, Kernel, KernelInfo
from mindrt.errors import UnsupportedError
from mindrt.ir import Builder, Folder, Fusion, Graph, Node, Operator, Value, at, decompose, rewrite
from mindrt.ir.scope import current


def kernel_for(node: Node, device: DeviceContext, *, plain: bool = False) -> Kernel | Declined:
    """The device's kernel. A tensor of sizes needs none: it is computed on the host and uploaded."""
    kernel = device.plain_kernel(node) if plain else device.kernel(node)
    if isinstance(kernel, Declined) and node.operator is op.sizes:
        return FunctionKernel(
            node, lambda *, elements, shape, dtype: device.upload(np.array(elements).astype(dtype).reshape(shape))
        )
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

    def select(self, graph: Graph) -> Graph:
        graph = rewrite(graph, lambda node: None if node.info else self._place(node), self._folder)
        if stranded := [(node, node.info.note) for node in graph.nodes if node.info and not node.info.device]:
            raise UnsupportedError(self._explain(stranded))
        return graph

    def on_device(self, node: Node) -> KernelInfo | None:
        declined = isinstance(kernel_for(node, self._device, plain=self._plain), Declined)
        return None if declined else KernelInfo.plain(node, self._device.name)

    def _place(self, original: Node) -> Sequence[Value]:
        builder, node = current(), original.clone(original.inputs)
        structural = node.operator.fusion is Fusion.STRUCTURAL
        answer = None if structural else kernel_for(node, self._device, plain=self._plain)
        if not isinstance(answer, Declined):
            node.info = KernelInfo.plain(node, self._device.name)
        elif (results := self._decompose(node)) is not None:
            return results
        else:
            node.info = self._fall_back(node, answer.reason)
        return builder.append(node)

    def _decompose(self, node: Node) -> Sequence[Value] | None:
        with Builder(self._folder) as scratch, at(*node.origins):
            results = decompose(node)
        if results is None:
            return None
        for check in scratch.checks.values():
            current().require(check)
        placed: dict[Value, Value] = {}
        for part in scratch.nodes:
            rewired = part.clone(placed.get(value, value) for value in part.inputs)
            rewired.info = None
            placed.update(zip(part.outputs, self._place(rewired), strict=True))
        return [placed.get(value, value) for value in results]

    def _fall_back(self, node: Node, reason: str) -> KernelInfo:
        host = self._host
        if host is None or host is self._device or not self._device.options.fallback:
            return KernelInfo.plain(node, "", reason)
        answer = kernel_for(node, host, plain=self._plain)
        if isinstance(answer, Declined):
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
