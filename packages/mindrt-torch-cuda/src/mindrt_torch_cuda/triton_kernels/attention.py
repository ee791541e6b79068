"""Prints attention as one Triton kernel, which never stores the scores.

Each program takes a block of one head's queries through all the keys, a block at a time. It keeps each query's greatest
score so far, and rescales its sums whenever that grows.
"""

from typing import cast

from mindrt.backend import Dim, LoopNest, View, dims, dtypes, loops
from mindrt_torch_cuda.triton_kernels.source import Unprintable, Writer, literal, next_power_of_two, triton_dtype

_LARGEST_HEAD = 256
_SMALLEST_BLOCK = 16
"""What `tl.dot` takes."""


def print_attention(write: Writer, nest: LoopNest, anchor: loops.Anchor, inputs: int) -> tuple[Dim, int]:
    """Returns the count of programs, and the warps for each."""
    (query, key, value, *masks), attributes = anchor.operands, dict(anchor.attributes)
    batches, heads, queries, head_size = query.view.shape
    groups, keys, value_size = value.view.shape[1:]
    if not (isinstance(head_size, int) and isinstance(value_size, int) and max(head_size, value_size) <= _LARGEST_HEAD):
        raise Unprintable(f"generated attention needs heads of a fixed size up to {_LARGEST_HEAD}")
    if query.dtype == dtypes.FLOAT64 or len(nest.steps) > 1:
        raise Unprintable("generated attention has neither float64 nor an epilogue")
    depth, width = (max(next_power_of_two(size), _SMALLEST_BLOCK) for size in (head_size, value_size))
    rows, columns = _block(query, max(depth, width))
    blocks, causal_offset = dims.ceil_divide(queries, rows), attributes["causal_offset"]
    scale = literal(cast("float", attributes["scale"]), dtypes.FLOAT32)
    programs = batches * heads * blocks

    def address(tensor: int, view: View, head: str, down: str, across: str) -> str:
        indices = ("batch", head, f"{down}[:, None]", f"{across}[None, :]")
        return " + ".join([f"tensor{tensor}", *write.terms(zip(indices, view.strides, strict=True), view.offset)])

    def load(window: loops.Window, view: View, head: str, down: str, across: str) -> str:
        # An axis of stride 0 needs no mask, and is left to broadcast.
        sides = zip((f"{down}_mask[:, None]", f"{across}_mask[None, :]"), view.strides[2:], strict=True)
        mask = " & ".join(side for side, stride in sides if stride != 0)
        return f"tl.load({address(window.input, view, head, down, across)}{mask and f', mask={mask}, other=0'})"

    def lanes(name: str, start: str, count: int, end: Dim) -> None:
        write.line(f"{name} = {start}tl.arange(0, {count}).to(tl.int64)")
        write.line(f"{name}_mask = {name} < {write.size(end)}")

    def operand(name: str, loaded: str, down: str, across: str) -> None:
        write.line(f"{name} = {loaded}")
        if f"{down}_mask" not in loaded or f"{across}_mask" not in loaded:
            write.line(f"{name} = tl.where({down}_mask[:, None] & {across}_mask[None, :], {name}, 0.0)")

    write.line("program = tl.program_id(0).to(tl.int64)")
    with write.block(f"if program < {write.size(programs)}"):
        write.unravel("program", ("batch", "head", "block"), (batches, heads, blocks))
        write.line("group = head" + ("" if groups == heads else f" // {write.size(heads // groups)}"))
        lanes("row", f"block * {rows} + ", rows, queries)
        lanes("depth", "", depth, head_size)
        lanes("width", "", width, value_size)
        operand("query", load(query, query.view, "head", "row", "depth"), "row", "depth")
        write.line(f'top = tl.full([{rows}], float("-inf"), tl.float32)')
        write.line(f"total = tl.full([{rows}], 0, tl.float32)")
        write.line(f"result = tl.full([{rows}, {width}], 0, tl.float32)")
        write.line(f"end = tl.full([], 0, tl.int64) + {write.size(keys)}")
        visible = "column_mask[None, :]"
        if isinstance(causal_offset, Dim):
            write.line(f"end = tl.maximum(tl.minimum(end, (block + 1) * {rows} + {write.size(causal_offset)}), 0)")
            visible += f" & (column[None, :] <= row[:, None] + {write.size(causal_offset)})"
        with write.block(f"for start in range(0, end.to(tl.int32), {columns})"):
            lanes("column", "start + ", columns, keys)
            operand("key", load(key, _transposed(key.view), "group", "depth", "column"), "depth", "column")
            # Left to itself, Triton would multiply float32 in TF32.
            write.line(f'scores = tl.dot(query, key, input_precision="ieee") * {scale}')
            for mask in masks:
                given = load(mask, mask.view.broadcast_to((batches, heads, queries, keys)), "head", "row", "column")
                if mask.dtype == dtypes.BOOL:
                    visible += f" & {given}"
                else:
                    write.line(f"scores += {given}.to(tl.float32)")
            write.line(f'scores = tl.where({visible}, scores, float("-inf"))')
            write.line("higher = tl.maximum(top, tl.max(scores, 1))")
            write.line('shift = tl.where(higher == float("-inf"), 0.0, higher)')
            write.line("weights = tl.exp(scores - shift[:, None])")
            write.line("fade = tl.exp(top - shift)")
            write.line("total = total * fade + tl.sum(weights, 1)")
            operand("value", load(value, value.view, "group", "column", "width"), "column", "width")
            narrowed = f"weights.to({triton_dtype(query.dtype)})"
            write.line(f'result = tl.dot({narrowed}, value, result * fade[:, None], input_precision="ieee")')
            write.line("top = higher")
        # A row with nothing to see gives 0 / 0, as the formula does. With no keys at all, its sum is an empty one.
        zeroed = "total == 0" if attributes["zero_masked_rows"] else f"(total == 0) & ({write.size(keys)} == 0)"
        write.line(f"result = result / tl.where({zeroed}, 1.0, total)[:, None]")
        for store in nest.stores:
            view = View(nest.extents, store.access.strides, store.access.offset)
            target = (
                f"{address(inputs + store.output, view, 'head', 'row', 'width')} + 0 * (row[:, None] + width[None, :])"
            )
            write.line(f"tl.store({target}, result, mask=row_mask[:, None] & width_mask[None, :])")
    return programs, 4


def _block(query: loops.Window, head_size: int) -> tuple[int, int]:
    """The queries and the keys of a block. float32 has no tensor cores here, and its products are unrolled."""
    if query.dtype == dtypes.FLOAT32:
        return _SMALLEST_BLOCK, 32
    return _SMALLEST_BLOCK if dims.at_most(query.view.shape[2], _SMALLEST_BLOCK) else 64, 64 if head_size <= 128 else 32


def _transposed(view: View) -> View:
    (*shape, height, width), (*strides, down, across) = view.shape, view.strides
    return View((*shape, width, height), (*strides, across, down), view.offset)
