"""Makes a step of a node's loops: a generated kernel, or for a product, cuBLAS."""

from collections.abc import Sequence

from torch import Tensor

from mindrt.backend import Declined, FusionSupport, LoopNest, Node, Sizes, loops_of
from mindrt.backend import operators as op
from mindrt_torch_cuda.faults import Guard
from mindrt_torch_cuda.product import product_step
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.step import Call, Step, layouts_of
from mindrt_torch_cuda.tensors import Buffer, dense
from mindrt_torch_cuda.triton_kernels.attention import print_attention
from mindrt_torch_cuda.triton_kernels.expressions import FORMS
from mindrt_torch_cuda.triton_kernels.nests import REDUCTIONS, print_nests
from mindrt_torch_cuda.triton_kernels.programs import Program, Programs
from mindrt_torch_cuda.triton_kernels.source import Unprintable, Writer


def fusion_support(programs: Programs) -> FusionSupport:
    return FusionSupport(
        operators=FORMS.keys() | REDUCTIONS.keys(),
        dtypes=programs.dtypes,
        anchors={op.matmul, op.attention, op.banded_attention},
        bare_anchors={op.attention, op.banded_attention},
        bias_anchors={op.matmul},
        most_nests=16,
    )


class TritonStep(Step):
    """A generated kernel. It is printed when it is made, which finds out whether it can be, and compiled later."""

    _program: Program

    def __init__(self, queue: Queue, node: Node, nests: Sequence[LoopNest], programs: Programs) -> None:
        writer, guards, anchor = Writer(), list[Guard](), nests[0].anchor
        super().__init__(queue, "triton attention" if anchor else "triton loops")
        if anchor and len(nests) == 1:
            self._count, warps = print_attention(writer, nests[0], anchor, len(node.inputs))
        else:
            self._count, warps = print_nests(writer, nests, len(node.inputs), guards)
        self._source = writer.finish([value.dtype for value in (*node.inputs, *node.outputs)], warps)
        self.table, self.guards, self.limits = tuple(writer.table), tuple(guards), (self._count,)
        self._programs, self._types = programs, [value.type for value in node.outputs]
        self._read, self._written = layouts_of(node)

    def source(self) -> str:
        return self._source.function

    def start(self) -> None:
        self._programs.request(self._source)

    def prepare(self) -> None:
        self._program = self._programs.request(self._source).result()

    def bind(self, sizes: Sizes) -> Call:
        buffers = [Buffer.of(type, layout, sizes) for type, layout in zip(self._types, self._written, strict=True)]
        launch, device, layouts = self._program(sizes[self._count]), self.queue.device, self._read

        def call(inputs: Sequence[Tensor], table: Tensor, evidence: Tensor) -> Sequence[Tensor]:
            outputs = [buffer.allocate(device) for buffer in buffers]
            launch(*map(dense, inputs, layouts), *outputs, table, evidence)
            return outputs

        return call


def generated_step(queue: Queue, node: Node, programs: Programs, support: FusionSupport) -> Step | Declined:
    nests = loops_of(node, support)
    if isinstance(nests, Declined):
        return nests
    if any(nest.anchor and nest.anchor.operator is op.matmul for nest in nests):
        return product_step(queue, node, nests)
    try:
        return TritonStep(queue, node, nests, programs)
    except Unprintable as reason:
        return Declined(str(reason))
