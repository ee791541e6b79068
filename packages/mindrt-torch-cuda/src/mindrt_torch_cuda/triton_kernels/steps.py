"""Makes a step of a node's loops: a generated kernel, or for a product, cuBLAS."""

from collections.abc import Sequence

from torch import Tensor

from mindrt.backend import DEFAULT_LAYOUT, Declined, FusionSupport, LoopNest, Node, Sizes, dims, dtypes, loops_of
from mindrt.backend import operators as op
from mindrt_torch_cuda.product import AttentionStep, product_step, without_outer_product
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.rooms import loops_of_writing, rooms_among
from mindrt_torch_cuda.step import Call, Step, layouts_of
from mindrt_torch_cuda.tensors import Buffer, dense
from mindrt_torch_cuda.triton_kernels.attention import print_attention
from mindrt_torch_cuda.triton_kernels.expressions import FORMS
from mindrt_torch_cuda.triton_kernels.nests import REDUCTIONS, print_nests
from mindrt_torch_cuda.triton_kernels.programs import Program, Programs
from mindrt_torch_cuda.triton_kernels.scans import print_running_sum
from mindrt_torch_cuda.triton_kernels.source import Source, Unprintable, Writer

_LEFT_TO_TORCH = "Torch's fused attention suits this GPU, dtype and size of head better"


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
    """Generated kernels. They are printed when it is made, which finds out whether they can be, and compiled later.

    The sizes choose among its methods. Attention may have none for many queries, and then leaves those to Torch.
    """

    def __init__(self, queue: Queue, node: Node, nests: Sequence[LoopNest], programs: Programs) -> None:
        self.rooms = rooms_among(node)
        self._types = [] if node.operator.overwrites else [value.type for value in node.outputs]
        writer = Writer([value.dtype for value in node.inputs], [type.dtype for type in self._types], self.rooms)
        anchor = nests[0].anchor if len(nests) == 1 else None
        super().__init__(queue, "triton attention" if anchor else "triton loops")
        self._otherwise: Step | None = None
        if anchor:
            self.methods = list(print_attention(writer, nests[0], anchor, programs.target))
            if not self.methods:
                raise Unprintable(_LEFT_TO_TORCH)
            if (when := self.methods[-1].when) != 1:
                self._otherwise = AttentionStep(queue, node, nests[0], anchor)
                self.exact = (when, *(dims.select(when, 0, size) for size in self._otherwise.exact))
                self.note = f"for many queries, {_LEFT_TO_TORCH}"
        elif node.operator is op.cumulative_sum:
            self.methods = [print_running_sum(writer, node)]
        else:
            self.methods = list(print_nests(writer, nests, programs.target))
        stages = [stage for method in self.methods for stage in method.stages]
        self.sources = [stage.source for stage in stages]
        self.table = tuple(writer.table)
        self.guards = tuple(writer.guards.values())
        self.limits = (*(it.programs for it in stages), *(type.size for it in self.methods for type in it.scratch))
        self._programs = programs
        self._loaded: dict[Source, Program] = {}
        self._read, self._written = layouts_of(node)

    def source(self) -> str:
        return "\n".join(source.function for source in self.sources)

    def start(self) -> None:
        for source in self.sources:
            self._programs.request(source)

    def prepare(self) -> None:
        self.start()
        self._loaded = {source: self._programs.request(source).result() for source in self.sources}

    def follows_shifts(self, sizes: Sizes) -> bool:
        return bool(sizes[self.methods[-1].when])

    def bind(self, sizes: Sizes) -> Call:
        if self._otherwise and not sizes[self.methods[-1].when]:
            return self._otherwise.bind(sizes)
        method = next(method for method in self.methods if sizes[method.when])
        buffers = [Buffer.of(type, layout, sizes) for type, layout in zip(self._types, self._written, strict=False)]
        buffers += [Buffer.of(type, DEFAULT_LAYOUT, sizes) for type in method.scratch]
        launches = [self._loaded[stage.source](sizes[stage.programs]) for stage in method.stages]
        device, layouts, count = self.queue.device, self._read, len(self._types)

        def call(inputs: Sequence[Tensor], table: Tensor, fault_words: Tensor) -> Sequence[Tensor]:
            read = list(map(dense, inputs, layouts))
            written = [buffer.allocate(device) for buffer in buffers]
            for launch in launches:
                launch(*read, *written, table, fault_words)
            return written[:count] if count else read[:1]

        return call


def generated_step(queue: Queue, node: Node, programs: Programs, support: FusionSupport) -> Step | Declined:
    if node.operator is op.write_rows and node.output.dtype in support.dtypes:
        return TritonStep(queue, node, [loops_of_writing(node)], programs)
    if node.operator is op.cumulative_sum and node.output.dtype in dtypes.INTEGERS:
        return TritonStep(queue, node, (), programs)
    nests = loops_of(node, support)
    if isinstance(nests, Declined):
        return nests
    nests = tuple(map(without_outer_product, nests))
    if any(nest.anchor and nest.anchor.operator is op.matmul for nest in nests):
        return product_step(queue, node, nests)
    try:
        return TritonStep(queue, node, nests, programs)
    except Unprintable as reason:
        return Declined(str(reason))
