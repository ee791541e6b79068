"""The form of all this backend's kernels, in which they can be launched alone, in sequence, or into a CUDA graph."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from mindrt.backend import Arrays, Dim, Kernel, KernelInfo, Launch, Layout, Node, RunControl, Sizes
from mindrt_torch_cuda.faults import Guard, watch
from mindrt_torch_cuda.queues import Queue

Call: TypeAlias = Callable[[Sequence[Tensor], Tensor, Tensor], Sequence[Tensor]]
"""Maps (inputs, table, fault words) to new outputs. The table and the fault words are int64 vectors on the device."""

_HOST_ALLOCATION_FAILED = "DefaultCPUAllocator"
"""Torch raises a plain `RuntimeError` for that, with this in its message."""


class Step(Kernel):
    """Work that is only queued on the device. Whoever calls it supplies its table, and looks at its fault words."""

    recordable = True
    table: tuple[Dim, ...] = ()
    """The sizes that it reads from device memory, where they can change between the replays of one CUDA graph."""
    guards: tuple[Guard, ...] = ()
    exact: tuple[Dim, ...] = ()
    """A call that is bound to some sizes also serves smaller ones, given their table, if these are the same under both.

    Each tensor then has the larger shape, and its first bytes hold the smaller one's elements, dense.
    """
    limits: tuple[Dim, ...] = ()
    """What, besides the sizes of its tensors, must be no greater under the smaller sizes."""
    wasteful: tuple[Dim, ...] = ()
    """The sizes whose surplus it then computes, where a generated kernel would skip it."""
    rooms: tuple[int, ...] = ()
    """The inputs that may lie elsewhere than it is told. Its table begins with a shift for each, which is 0 if not."""

    def __init__(self, queue: Queue, name: str) -> None:
        self.queue = queue
        self.name = name

    @abstractmethod
    def bind(self, sizes: Sizes) -> Call: ...

    def follows_shifts(self, sizes: Sizes) -> bool:
        """Whether the call for these sizes looks for its `rooms` where the table says."""
        return True

    def host_table(self, sizes: Sizes) -> Tensor:
        numbers = sizes.of(self.table)
        try:
            return torch.from_numpy(np.array(numbers, np.int64))
        except OverflowError:
            # Arithmetic on sizes has no limit, and stands for arithmetic on int64, which wraps around.
            return torch.from_numpy(np.array([number % 2**64 for number in numbers], np.uint64).view(np.int64))

    def resize(self, sizes: Sizes) -> Launch:
        call, queue, guards = self.bind(sizes), self.queue, self.guards
        numbers = self.host_table(sizes) if self.table else None

        def launch(inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
            with queue.selected():
                table = queue.no_words if numbers is None else queue.upload(numbers)
                fault_words = queue.no_words.new_zeros(len(guards)) if guards else queue.no_words
                try:
                    results = call(inputs, table, fault_words)
                except RuntimeError as error:
                    if _HOST_ALLOCATION_FAILED in str(error):
                        raise MemoryError(str(error)) from error
                    raise
                if guards:
                    watch(queue, control, fault_words, guards, sizes)
            return results

        return launch


def layouts_of(node: Node) -> tuple[Sequence[Layout], Sequence[Layout]]:
    """The layouts of a node's inputs and outputs: those selected, or else the default."""
    plain, info = KernelInfo.plain(node, ""), node.info or KernelInfo()
    return info.input_layouts or plain.input_layouts, info.output_layouts or plain.output_layouts
