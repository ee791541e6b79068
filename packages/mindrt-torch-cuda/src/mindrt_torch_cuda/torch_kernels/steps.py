"""Makes a step of a node and its Torch function."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from mindrt.backend import Declined, Node, Sizes
from mindrt.backend import operators as op
from mindrt_torch_cuda.faults import Guard
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step, layouts_of
from mindrt_torch_cuda.tensors import TORCH_DTYPES, dense, from_numpy
from mindrt_torch_cuda.torch_kernels.generators import GENERATORS
from mindrt_torch_cuda.torch_kernels.indexing import INDEXED
from mindrt_torch_cuda.torch_kernels.table import TORCH_KERNELS, Function
from mindrt_torch_cuda.torch_kernels.unsigned import with_unsigned


class TorchStep(Step):
    """Calls `function(*inputs, **attributes)`."""

    def __init__(self, queue: Queue, node: Node, function: Function) -> None:
        super().__init__(queue, f"torch {node.operator.name}")
        self._function = with_unsigned(node, function)
        self._attributes = node.attributes
        self._types = [value.type for value in node.outputs]
        self._shapes_known = not node.defines
        # A graph would repeat a draw, and Torch may free the plan that a captured call of cuFFT needs.
        self.recordable = not (node.defines or node.operator.random or node.operator is op.fourier_transform)
        self.exact = tuple(node.symbols)

    def bind(self, sizes: Sizes) -> Call:
        if self._shapes_known and all(sizes[type.size] == 0 for type in self._types):
            return partial(self._uninitialised, sizes)
        function = partial(self._function, **{name: sizes.resolve(value) for name, value in self._attributes.items()})

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            results = function(*inputs)
            return (results,) if isinstance(results, Tensor) else results

        return call

    def _uninitialised(self, sizes: Sizes, *unread: object) -> Sequence[Tensor]:
        device = self.queue.device
        return [torch.empty(sizes.of(t.shape), dtype=TORCH_DTYPES[t.dtype], device=device) for t in self._types]


class IndexedStep(TorchStep):
    """Notes its least and greatest index as fault words, and gives Torch only indices that are in range.

    Torch meets one that is not with an assertion on the device, after which CUDA is lost to the whole process.
    """

    def __init__(self, queue: Queue, node: Node, function: Function) -> None:
        super().__init__(queue, node, function)
        self._size = node.inputs[0].shape[node.attribute("axis", int)]
        self._count = node.inputs[1].type.size
        self.guards = (Guard(self._size, node.origins),) * 2

    def bind(self, sizes: Sizes) -> Call:
        size, inner = sizes[self._size], super().bind(sizes)
        if sizes[self._count] == 0:
            return inner

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            if size == 0:
                fault_words.fill_(-1)
                return self._uninitialised(sizes)
            indices = inputs[1].long()
            torch.aminmax(indices, out=(fault_words[0], fault_words[1]))
            return inner((inputs[0], indices % size, *inputs[2:]), table, fault_words)

        return call


class ReshapeStep(TorchStep):
    """It moves no element of a dense tensor, and so suits any sizes under which its two shapes hold equally many."""

    def __init__(self, queue: Queue, node: Node, function: Function) -> None:
        super().__init__(queue, node, function)
        self.exact = (node.output.type.size - node.inputs[0].type.size,)


class ConvolutionStep(TorchStep):
    """Keeps a constant weight in the layout of its input. cuDNN would otherwise rearrange it at every launch."""

    def __init__(self, queue: Queue, node: Node, function: Function) -> None:
        super().__init__(queue, node, function)
        self._source, self._layout = node.inputs[1], layouts_of(node)[0][0]
        if self._source.constant is not None and self._layout.order:
            self.absorbed = frozenset({1})

    def prepare(self) -> None:
        if self.absorbed and self._source.constant is not None:
            with self.queue.selected():
                weight = dense(self.queue.upload(from_numpy(self._source.constant)), self._layout)
            convolve = self._function
            self._function = lambda x, absent, **attributes: convolve(x, weight, **attributes)


class SizesStep(Step):
    """Gives dimensions, which the host has worked out, as a tensor."""

    def __init__(self, queue: Queue, node: Node) -> None:
        super().__init__(queue, "torch sizes")
        self.table = node.dims("elements")
        self._shape, self._dtype = node.integers("shape"), TORCH_DTYPES[node.output.dtype]

    def bind(self, sizes: Sizes) -> Call:
        return lambda inputs, table, fault_words: (table.to(self._dtype, copy=True).reshape(self._shape),)


_SPECIAL_STEPS: dict[object, type[TorchStep]] = {
    op.reshape: ReshapeStep,
    op.convolution: ConvolutionStep,
    **dict.fromkeys(INDEXED, IndexedStep),
}


def _relayout(node: Node) -> Function:
    (layout,) = layouts_of(node)[1]
    return lambda x: x.clone() if (moved := dense(x, layout)) is x else moved


def torch_step(queue: Queue, node: Node) -> Step | Declined:
    if node.operator is op.sizes:
        return SizesStep(queue, node)
    if node.operator in GENERATORS:
        return TorchStep(queue, node, partial(GENERATORS[node.operator], queue.device))
    if node.operator is op.relayout:
        return TorchStep(queue, node, _relayout(node))
    found = TORCH_KERNELS.kernel(node)
    if isinstance(found, Declined):
        return found
    return _SPECIAL_STEPS.get(node.operator, TorchStep)(queue, node, cast("Function", found.function))
