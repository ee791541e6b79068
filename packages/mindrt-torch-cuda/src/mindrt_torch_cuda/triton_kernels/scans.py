"""Prints a running sum of integers, by which models count their tokens' positions."""

from mindrt.backend import Node, dims
from mindrt_torch_cuda.triton_kernels.source import Method, Writer

_COLUMNS = 512
_WARPS = 4


def print_running_sum(write: Writer, node: Node) -> Method:
    """Each program goes along one line. Sums in 64 bits wrap around as narrower ones would."""
    shape, axis = node.output.shape, node.attribute("axis", int)
    outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    length = write.size(shape[axis])
    write.line("program = tl.program_id(0).to(tl.int64)")
    with write.block(f"if program < {write.size(outer * inner)}"):
        write.unravel("program", ("outer", "inner"), (outer, inner))
        write.line("start = tl.full([], 0, tl.int64)")
        write.line("before = tl.full([], 0, tl.int64)")
        with write.block(f"while start < {length}"):
            write.line(f"column = start + tl.arange(0, {_COLUMNS})")
            write.line(f"place = (outer * {length} + column) * {write.size(inner)} + inner")
            write.line(f"terms = tl.load(tensor0 + place, mask=column < {length}, other=0).to(tl.int64)")
            write.line(f"tl.store({write.output(0)} + place, before + tl.cumsum(terms, 0), mask=column < {length})")
            write.line("before += tl.sum(terms, 0)")
            write.line(f"start += {_COLUMNS}")
    return Method((write.finish(outer * inner, _WARPS),))
