"""A product that anchors a fused group: cuBLAS reads its operands through strides, and adds its bias.

Any longer epilogue is declined, and so goes to the generated kernel that follows.
"""

from collections.abc import Sequence

from torch import Tensor

from mindrt.backend import Declined, Dim, LoopNest, Node, Sizes, View, dims, dtypes, loops
from mindrt.backend import operators as op
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step, layouts_of
from mindrt_torch_cuda.tensors import Buffer, dense
from mindrt_torch_cuda.torch_kernels.linear import matmul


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
        windows = [
            (x.input, self._read[x.input], sizes.of(x.view.shape), sizes.of(x.view.strides), sizes[x.view.offset])
            for x in self._operands
        ]

        def call(inputs: Sequence[Tensor], table: Tensor, evidence: Tensor) -> Sequence[Tensor]:
            operands = []
            for index, layout, shape, strides, offset in windows:
                whole = dense(inputs[index], layout)
                operands.append(whole.as_strided(shape, strides, int(whole.storage_offset()) + offset))
            return (matmul(*operands).contiguous().as_strided(result.shape, result.strides),)

        return call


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
    if not all(dims.at_most(0, stride) for operand in operands for stride in operand.view.strides):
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
