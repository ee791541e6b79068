"""Computes nodes whose inputs are all constant, on the host device."""

from collections.abc import Sequence

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.control import RunControl
from mindrt.device.kernel import Declined, KernelError
from mindrt.device.memory import Lease, MemoryPool
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import MindrtError
from mindrt.ir import Array, Builder, Fusion, Node, Sizes, at, decompose
from mindrt.program.launching import Launcher
from mindrt.program.rows import OpRuntimeInfo, RunKernel

MOST_GROWTH = 8
"""A folded constant may be this many times the size of its inputs, as when 4-bit weights become float32..."""
ALWAYS_FOLDED_BYTES = 1 << 20
"""...or this large whatever they are. A larger result is left to the run, which often never materialises it."""
MOST_ADDED_BYTES = 8 << 30
"""How much folding may add to one Model in all."""


class HostFolder:
    """A `Folder`. Whatever it leaves alone is still right: it only runs later."""

    def __init__(self, host: DeviceContext) -> None:
        self._host = host
        self._added = 0

    def __call__(self, node: Node) -> Sequence[Array] | None:
        inputs = [value.constant for value in node.inputs if value.constant is not None]
        given = sum(array.nbytes for array in inputs)
        made = sum(Sizes()[value.type.byte_size] for value in node.outputs)
        if made > max(MOST_GROWTH * given, ALWAYS_FOLDED_BYTES) or self._added + made - given > MOST_ADDED_BYTES:
            return None
        kernel = self._host.plain_kernel(node)
        if isinstance(kernel, Declined):
            return self._in_parts(node)
        kernel.prepare()
        slots = {value: slot for slot, value in enumerate((*node.inputs, *node.outputs))}
        row = OpRuntimeInfo.of(node, slots, RunKernel(0, node.operator.fusion is Fusion.VIEW), kernel.workspaces)
        launcher = Launcher(row, kernel, self._host)
        control = RunControl()
        lease = Lease(MemoryPool(None))
        try:
            self._host.begin(control)
            tensors = [DeviceTensor.upload(array, self._host) for array in inputs]
            results = launcher.launch(launcher.resize(Sizes()), tensors, lease, control)
            self._host.synchronize(control)
        except (MindrtError, KernelError):
            # It may lie in a branch that is never taken. If it does run, it fails then.
            return None
        finally:
            lease.close()
        self._added += max(made - given, 0)
        # A transposed weight stays a view, since whoever packs it reads it once. Anything else becomes dense.
        stays_view = node.operator.fusion is Fusion.VIEW and made == given
        return [np.asarray(tensor.download(), order="K" if stays_view else "C") for tensor in results]

    def _in_parts(self, node: Node) -> Sequence[Array] | None:
        """A composite has no kernel of its own, but each step of its decomposition may fold."""
        with Builder(self), at(*node.origins):
            results = decompose(node) or ()
        arrays = [value.constant for value in results if value.constant is not None]
        return arrays if len(arrays) == len(node.outputs) else None
