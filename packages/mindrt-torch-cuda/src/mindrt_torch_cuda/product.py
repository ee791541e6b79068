"""Products that anchor a fused group and are left to a library, which reads their operands through strides.

cuBLAS adds a bias. Any longer epilogue is declined, and so goes to the generated kernel that follows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from mindrt.backend import Declined, Dim, Layout, LoopNest, Node, Sizes, View, dims, dtypes, loops
from mindrt.backend import operators as op
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step, layouts_of
from mindrt_torch_cuda.tensors import Buffer, dense
from mindrt_torch_cuda.torch_kernels.linear import attention, banded_attention, matmul
from mindrt_torch_cuda.triton_kernels.source import Unprintable


def _through(view: View, layout: Layout, sizes: Sizes) -> Callable[[Tensor], Tensor]:
    shape, strides, offset = sizes.of(view.shape), sizes.of(view.strides), sizes[view.offset]

    def see(tensor: Tensor) -> Tensor:
        whole = dense(tensor, layout)
        return whole.as_strided(shape, strides, int(whole.storage_offset()) + offset)

    return see


def _reader(
    windows: Sequence[loops.Window], layouts: Sequence[Layout], sizes: Sizes
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """What makes the operands of a node's inputs."""
    views = [(window.input, _through(window.view, layouts[window.input], sizes)) for window in windows]
    return lambda inputs: [see(inputs[index]) for index, see in views]


def _runs_backwards(views: Sequence[View]) -> bool:
    """Torch has no negative strides."""
    return not all(dims.at_most(0, stride) for view in views for stride in view.strides)


class ProductStep(Step):
    """Its operands are two matrices or stacks of them, and perhaps a row to add."""

    def __init__(self, queue: Queue, node: Node, operands: Sequence[loops.Window]) -> None:
        super().__init__(queue, "torch addmm" if len(operands) == 3 else "torch matmul")
        self._operands, self._type = operands, node.output.type
        self._read, (self._written,) = layouts_of(node)
        left, *others = (operand.view for operand in operands)
        # Each row of the result depends on one row of the left operand alone, so surplus rows do no harm.
        self.exact = tuple(dims.symbols_of((left.shape[1:], left.strides, left.offset, *others)))
        self.wasteful = left.shape[:1]
        # Torch refuses a view that reaches past its tensor, so no more rows may be taken than the tensors hold.
        rows, columns = dims.product(left.shape[:-1]), others[0].shape[-1]
        reach = sum(((size - 1) * step for size, step in zip(left.shape, left.strides, strict=True)), left.offset + 1)
        rooms = (node.inputs[operands[0].input].type.size - reach, rows * columns - self._type.size)
        self.limits = (rows, *(dims.minimum(room, 0) for room in rooms))

    def bind(self, sizes: Sizes) -> Call:
        result = Buffer.of(self._type, self._written, sizes)
        read = _reader(self._operands, self._read, sizes)

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            return (matmul(*read(inputs)).contiguous().as_strided(result.shape, result.strides),)

        return call


class AttentionStep(Step):
    """Torch's fused attention, for the sizes at which a group's generated kernels would be slow."""

    def __init__(self, queue: Queue, node: Node, nest: LoopNest, anchor: loops.Anchor) -> None:
        super().__init__(queue, "torch attention")
        self.exact = tuple(node.symbols)
        self._anchor = anchor
        self._stores = [(it.output, View(nest.extents, it.access.strides, it.access.offset)) for it in nest.stores]
        self._types = [value.type for value in node.outputs]
        self._read, self._written = layouts_of(node)
        if _runs_backwards([*(window.view for window in anchor.operands), *(view for _, view in self._stores)]):
            raise Unprintable("Torch has no negative strides")

    def bind(self, sizes: Sizes) -> Call:
        function = attention if self._anchor.operator is op.attention else banded_attention
        attend = partial(function, **{name: sizes.resolve(value) for name, value in self._anchor.attributes})  # type: ignore[arg-type]
        read = _reader(self._anchor.operands, self._read, sizes)
        buffers = [Buffer.of(type, layout, sizes) for type, layout in zip(self._types, self._written, strict=True)]
        stores = [(index, _through(view, self._written[index], sizes)) for index, view in self._stores]

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            outputs = [buffer.allocate(self.queue.device) for buffer in buffers]
            if outputs[0].numel():
                result = attend(*read(inputs))
                for index, see in stores:
                    see(outputs[index]).copy_(result)
            return outputs

        return call


def without_outer_product(nest: LoopNest) -> LoopNest:
    """A product that sums one term, as rotary positions' does, is a multiplication, which needs no library."""
    anchor = nest.anchor
    if not anchor or anchor.operator is not op.matmul or anchor.operands[0].view.shape[-1] != 1:
        return nest
    if any(isinstance(step, loops.CheckedIndex) for step in nest.steps):
        return nest
    left, right = anchor.operands
    factors = (
        loops.Load(left.dtype, left.input, loops.Access((*left.view.strides[:-1], 0), left.view.offset)),
        loops.Load(
            right.dtype,
            right.input,
            loops.Access((*right.view.strides[:-2], 0, right.view.strides[-1]), right.view.offset),
        ),
    )
    steps = (_after(step, len(factors)) for step in nest.steps)
    stores = (replace(store, step=store.step + len(factors)) for store in nest.stores)
    return LoopNest(nest.extents, (*factors, *steps), tuple(stores))


def _after(step: loops.Step, count: int) -> loops.Step:
    """A step of an epilogue, behind the loads of the factors."""
    if isinstance(step, loops.AnchorResult):
        return loops.Compute(step.dtype, op.multiply, (0, 1))
    if isinstance(step, loops.Compute):
        return replace(step, operands=tuple(operand + count for operand in step.operands))
    return step


def product_step(queue: Queue, node: Node, nests: Sequence[LoopNest]) -> ProductStep | Declined:
    nest, *others = nests
    if others or not nest.anchor or len(nest.stores) > 1 or not _is_dense(nest.extents, nest.stores[0].access):
        return Declined("cuBLAS writes one dense result")
    operands = list(nest.anchor.operands)
    if len(nest.steps) > 1:
        bias = _bias(nest)
        if bias is None:
            return Declined("cuBLAS adds a row of biases, and has no other epilogue")
        operands.append(bias)
    if _runs_backwards([operand.view for operand in operands]):
        return Declined("Torch has no negative strides")
    if len(nest.extents) == 2 and not operands[1].view.symbols and dims.symbols_of([operands[0].view.strides]):
        return Declined("a copy of the rows lets one CUDA graph serve many shapes")
    return ProductStep(queue, node, operands)


def _is_dense(extents: Sequence[Dim], access: loops.Access) -> bool:
    strides = zip(extents, access.strides, View.dense(tuple(extents)).strides, strict=True)
    return access.offset == 0 and all(size == 1 or given == wanted for size, given, wanted in strides)


def _bias(nest: LoopNest) -> loops.Window | None:
    """The row that the nest adds to the product, if that is all it does."""
    *terms, last = nest.steps
    row = next((step for step in terms if isinstance(step, loops.Load)), None)
    adds = len(terms) == 2 and isinstance(last, loops.Compute) and last.operator is op.add
    if row is None or not adds or row.access.strides != (0, 1) or row.dtype not in dtypes.FLOATS:
        return None
    return loops.Window(row.dtype, row.input, View(nest.extents[1:], (1,), row.access.offset))
