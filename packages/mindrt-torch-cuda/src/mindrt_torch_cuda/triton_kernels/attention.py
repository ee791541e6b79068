"""Prints attention as one Triton kernel, which never stores the scores.

Each program takes a block of one head's queries through all the keys, a block at a time. It keeps each query's greatest
score so far, and rescales its sums whenever that grows. The lanes `row` and `column` count queries and keys, and
`depth` and `width` the elements of a key and of a value.
"""

from typing import cast

from mindrt.backend import Dim, LoopNest, View, dims, dtypes, loops
from mindrt_torch_cuda.triton_kernels.source import Unprintable, Writer, literal, next_power_of_two, triton_dtype

_LARGEST_HEAD = 256
_SMALLEST_BLOCK = 16
"""What `tl.dot` takes."""
_WARPS = 4


def print_attention(write: Writer, nest: LoopNest, anchor: loops.Anchor, inputs: int) -> tuple[Dim, int]:
    """Returns the count of programs, and the warps for each."""
    (query, _, value, *_), attributes = anchor.operands, dict(anchor.attributes)
    batches, heads, queries, head_size = query.view.shape
    groups, keys, value_size = value.view.shape[1:]
    if not (isinstance(head_size, int) and isinstance(value_size, int) and max(head_size, value_size) <= _LARGEST_HEAD):
        raise Unprintable(f"generated attention needs heads of a fixed size up to {_LARGEST_HEAD}")
    if query.dtype == dtypes.FLOAT64 or len(nest.steps) > 1:
        raise Unprintable("generated attention has neither float64 nor an epilogue")
    depth, width = (max(next_power_of_two(size), _SMALLEST_BLOCK) for size in (head_size, value_size))
    rows, columns = _choose_block(query, max(depth, width))
    blocks = dims.ceil_divide(queries, rows)
    programs = batches * heads * blocks

    write.line("program = tl.program_id(0).to(tl.int64)")
    with write.block(f"if program < {write.size(programs)}"):
        write.unravel("program", ("batch", "head", "block"), (batches, heads, blocks))
        write.line("group = head" + ("" if groups == heads else f" // {write.size(heads // groups)}"))
        _lanes(write, "row", f"block * {rows}", rows, queries)
        _lanes(write, "depth", "0", depth, head_size)
        _lanes(write, "width", "0", width, value_size)
        write.line(f"query = {_factor(write, query.input, query.view, 'head', 'row', 'depth')}")
        write.line(f'top = tl.full([{rows}], float("-inf"), tl.float32)')
        write.line(f"total = tl.full([{rows}], 0, tl.float32)")
        write.line(f"result = tl.full([{rows}, {width}], 0, tl.float32)")
        write.line(f"end = {literal(0, dtypes.INT64)} + {write.size(keys)}")
        if isinstance(offset := attributes["causal_offset"], Dim):
            write.line(f"end = tl.maximum(tl.minimum(end, (block + 1) * {rows} + {write.size(offset)}), 0)")
        with write.block(f"for start in range(0, end.to(tl.int32), {columns})"):
            _lanes(write, "column", "start", columns, keys)
            _print_scores(write, anchor)
            _print_sums(write, value)
        # A row with nothing to see gives 0 / 0, as the formula does. With no keys at all, its sum is an empty one.
        zeroed = "total == 0" if attributes["zero_masked_rows"] else f"(total == 0) & ({write.size(keys)} == 0)"
        write.line(f"result = result / tl.where({zeroed}, 1.0, total)[:, None]")
        for store in nest.stores:
            view = View(nest.extents, store.access.strides, store.access.offset)
            address = _address(write, inputs + store.output, view, "head", "row", "width")
            spread, mask = "0 * (row[:, None] + width[None, :])", "row_mask[:, None] & width_mask[None, :]"
            write.line(f"tl.store({address} + {spread}, result, mask={mask})")
    return programs, _WARPS


def _choose_block(query: loops.Window, head_size: int) -> tuple[int, int]:
    """The queries and the keys of a block. float32 has no tensor cores here, and its products are unrolled."""
    if query.dtype == dtypes.FLOAT32:
        return _SMALLEST_BLOCK, 32
    rows = _SMALLEST_BLOCK if dims.at_most(query.view.shape[2], _SMALLEST_BLOCK) else 64
    return rows, 64 if head_size <= 128 else 32


def _print_scores(write: Writer, anchor: loops.Anchor) -> None:
    (query, key, _, *masks), attributes = anchor.operands, dict(anchor.attributes)
    (*shape, keys, size), (*strides, down, across) = key.view.shape, key.view.strides
    transposed = View((*shape, size, keys), (*strides, across, down), key.view.offset)
    write.line(f"key = {_factor(write, key.input, transposed, 'group', 'depth', 'column')}")
    # Left to itself, Triton would multiply float32 in TF32.
    scale = literal(cast("float", attributes["scale"]), dtypes.FLOAT32)
    write.line(f'scores = tl.dot(query, key, input_precision="ieee") * {scale}')
    visible = ["column_mask[None, :]"]
    if isinstance(offset := attributes["causal_offset"], Dim):
        visible.append(f"(column[None, :] <= row[:, None] + {write.size(offset)})")
    if masks:
        full = (*query.view.shape[:3], keys)
        given, *band = (_load(write, it.input, it.view.broadcast_to(full), "head", "row", "column") for it in masks)
        if band:
            outside, starts, ends = band
            write.line(f"within = ({starts} <= column[None, :]) & (column[None, :] < {ends})")
            given = f"tl.where(within, {given}, {outside})"
        if masks[0].dtype == dtypes.BOOL:
            visible.append(given)
        else:
            write.line(f"scores += {given}.to(tl.float32)")
    write.line(f'scores = tl.where({" & ".join(visible)}, scores, float("-inf"))')


def _print_sums(write: Writer, value: loops.Window) -> None:
    write.line("higher = tl.maximum(top, tl.max(scores, 1))")
    write.line('shift = tl.where(higher == float("-inf"), 0.0, higher)')
    write.line("weights = tl.exp(scores - shift[:, None])")
    write.line("fade = tl.exp(top - shift)")
    write.line("total = total * fade + tl.sum(weights, 1)")
    write.line(f"value = {_factor(write, value.input, value.view, 'group', 'column', 'width')}")
    narrowed = f"weights.to({triton_dtype(value.dtype)})"
    write.line(f'result = tl.dot({narrowed}, value, result * fade[:, None], input_precision="ieee")')
    write.line("top = higher")


def _lanes(write: Writer, name: str, start: str, count: int, end: Dim) -> None:
    write.line(f"{name} = {start} + tl.arange(0, {count}).to(tl.int64)")
    write.line(f"{name}_mask = {name} < {write.size(end)}")


def _address(write: Writer, tensor: int, view: View, head: str, down: str, across: str) -> str:
    indices = ("batch", head, f"{down}[:, None]", f"{across}[None, :]")
    return " + ".join([f"tensor{tensor}", *write.terms(zip(indices, view.strides, strict=True), view.offset)])


def _load(write: Writer, tensor: int, view: View, head: str, down: str, across: str) -> str:
    """One head's block. Along an axis of stride 0 it has one element, which needs no mask and broadcasts."""
    sides = zip((f"{down}_mask[:, None]", f"{across}_mask[None, :]"), view.strides[2:], strict=True)
    mask = " & ".join(side for side, stride in sides if stride != 0)
    return f"tl.load({_address(write, tensor, view, head, down, across)}{mask and f', mask={mask}, other=0'})"


def _factor(write: Writer, tensor: int, view: View, head: str, down: str, across: str) -> str:
    """A block for `tl.dot`, which needs it whole, with zeros past its ends."""
    block = _load(write, tensor, view, head, down, across)
    whole = f"tl.where({down}_mask[:, None] & {across}_mask[None, :], {block}, 0.0)"
    return whole if 0 in view.strides[2:] else block
