"""Prints attention as Triton kernels, which never store the scores.

A program takes some of one head's queries through keys, a block at a time. It keeps each query's greatest score so far,
and rescales its sums whenever that grows. The lanes `row` and `column` count queries and keys, and `depth` and `width`
the elements of a key and of a value.

Many queries go in blocks, through tensor cores. The few of a decoding step would leave those and most of the GPU idle,
so each query's keys are split among programs, and a second launch combines their sums.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

from mindrt.backend import Dim, LoopNest, ValueType, View, dims, dtypes, loops
from mindrt_torch_cuda.triton_kernels.source import (
    Method,
    Stage,
    Target,
    Unprintable,
    Writer,
    literal,
    next_power_of_two,
    triton_dtype,
)

_LARGEST_HEAD = 256
_SMALLEST_BLOCK = 16
"""What `tl.dot` takes."""
_FEW_QUERIES = 4
"""A power of two, so that rounding a count up for a CUDA graph does not take it past this."""
_KEY_ELEMENTS = 4096
"""In one block of a split's keys: 32 for each thread."""
_MOST_PARTS = 32
_WARPS = 4
_AMPERE = 80
_HOPPER = 90


class Block(NamedTuple):
    """The queries and the keys that a program takes at once."""

    rows: int
    columns: int


def choose_block(anchor: loops.Anchor, head_size: int, target: Target) -> Block | None:
    """One that Triton 3.6 compiles without spilling registers. None where Torch's fused attention is better."""
    if anchor.operands[0].dtype == dtypes.FLOAT32:
        # Without tensor cores, each thread works through whole rows of both factors.
        return Block(_SMALLEST_BLOCK, 32) if head_size <= 64 else None
    if target.capability < _AMPERE or head_size > 128:
        return None  # Triton uses no tensor cores before Ampere, and the sums of a larger head fill the registers
    if any(sum(size != 1 for size in mask.view.shape[-2:]) == 2 for mask in anchor.operands[3:]):
        # A mask with an element for each query and key takes an address for each.
        return Block(64, 32 if head_size <= 64 else _SMALLEST_BLOCK)
    # Hopper's tensor cores read both factors from shared memory, and Ampere's from registers.
    return Block(64, 64 if head_size <= 64 or target.capability == _HOPPER else 32)


def print_attention(write: Writer, nest: LoopNest, anchor: loops.Anchor, target: Target) -> Iterator[Method]:
    """The methods may leave many queries to Torch."""
    printer = _AttentionPrinter(write, nest, anchor)
    queries, keys = printer.queries, printer.keys
    # Where the tokens attend to each other alone, few queries mean few keys.
    has_few = 0 if queries == keys else dims.less_equal(queries, _FEW_QUERIES)
    if has_few != 0:
        yield printer.split(has_few)
    if has_few != 1 and (block := choose_block(anchor, printer.widest, target)):
        yield printer.blocks(block)


class _AttentionPrinter:
    def __init__(self, write: Writer, nest: LoopNest, anchor: loops.Anchor) -> None:
        self._write = write
        self._nest = nest
        self._anchor = anchor
        self._attributes = dict(anchor.attributes)
        self._query, self._key, self._value = anchor.operands[:3]
        self._batches, self._heads, self.queries, head_size = self._query.view.shape
        self._groups, self.keys, value_size = self._value.view.shape[1:]
        if (
            not (isinstance(head_size, int) and isinstance(value_size, int))
            or max(head_size, value_size) > _LARGEST_HEAD
        ):
            raise Unprintable(f"generated attention needs heads of a fixed size up to {_LARGEST_HEAD}")
        if self._query.dtype == dtypes.FLOAT64 or len(nest.steps) > 1:
            raise Unprintable("generated attention has neither float64 nor an epilogue")
        self._depth, self._width = (max(next_power_of_two(size), _SMALLEST_BLOCK) for size in (head_size, value_size))
        self.widest = max(self._depth, self._width)

    def blocks(self, block: Block) -> Method:
        write, (rows, columns) = self._write, block
        extents = {"block": dims.ceil_divide(self.queries, rows)}
        with self._program(extents, rows) as programs:
            self._start_sums(rows)
            write.line(f"query = {_factor(write, self._query, 'head', 'row', 'depth')}")
            with write.block(f"for start in range(0, end, {columns})"):
                _lanes(write, "column", "start", columns, self.keys)
                write.line(f"key = {_factor(write, _transposed(self._key), 'group', 'depth', 'column')}")
                # Left to itself, Triton would multiply float32 in TF32.
                self._weigh('tl.dot(query, key, input_precision="ieee")')
                write.line(f"value = {_factor(write, self._value, 'group', 'column', 'width')}")
                narrowed = f"weights.to({triton_dtype(self._value.dtype)})"
                write.line(f'result = tl.dot({narrowed}, value, result * fade[:, None], input_precision="ieee")')
            self._store()
        return Method((write.finish(programs, _WARPS),))

    def split(self, when: Dim) -> Method:
        columns = _KEY_ELEMENTS // self.widest
        parts = dims.clamp(dims.ceil_divide(self.keys, columns), 1, _MOST_PARTS)
        count = self._batches * self._heads * self.queries * parts
        # For each part: its sum of values, its greatest score, and its sum of weights.
        scratch = tuple(ValueType(dtypes.FLOAT32, (count, size)) for size in (self._width, 1, 1))
        return Method((self._sum_parts(columns, parts, scratch), self._combine_parts(parts, scratch)), scratch, when)

    def _sum_parts(self, columns: int, parts: Dim, scratch: tuple[ValueType, ...]) -> Stage:
        write = self._write
        with self._program({"block": self.queries, "part": parts}, 1) as programs:
            self._start_sums(1)
            write.line(f"query = {_factor(write, _transposed(self._query), 'head', 'depth', 'row')}.to(tl.float32)")
            write.line(f"stride = ({literal(0, dtypes.INT64)} + {write.size(parts * columns)}).to(tl.int32)")
            with write.block(f"for start in range(part.to(tl.int32) * {columns}, end, stride)"):
                _lanes(write, "column", "start", columns, self.keys)
                write.line(f"key = {_factor(write, _transposed(self._key), 'group', 'depth', 'column')}")
                write.line(f"value = {_factor(write, _transposed(self._value), 'group', 'width', 'column')}")
                self._weigh("tl.sum(query * key.to(tl.float32), 0)[None, :]")
                write.line("result = result * fade[:, None] + tl.sum(weights * value.to(tl.float32), 1)[None, :]")
            write.line(f"tl.store({write.scratch(0)} + program * {self._width} + width[None, :], result)")
            write.line(f"tl.store({write.scratch(1)} + program + 0 * row, top)")
            write.line(f"tl.store({write.scratch(2)} + program + 0 * row, total)")
        return write.finish(programs, _WARPS, scratch)

    def _combine_parts(self, parts: Dim, scratch: tuple[ValueType, ...]) -> Stage:
        write = self._write
        with self._program({"block": self.queries}, 1) as programs:
            _lanes(write, "part", "0", _MOST_PARTS, parts)
            write.line(f"place = program * {write.size(parts)} + part")
            write.line(f'tops = tl.load({write.scratch(1)} + place, mask=part_mask, other=float("-inf"))')
            write.line("top = tl.max(tops, 0)")
            write.line('fade = tl.exp(tops - tl.where(top == float("-inf"), 0.0, top))')
            write.line(f"totals = tl.load({write.scratch(2)} + place, mask=part_mask, other=0)")
            write.line("total = tl.sum((totals * fade)[None, :], 1)")
            address = f"{write.scratch(0)} + place[:, None] * {self._width} + width[None, :]"
            write.line(f"sums = tl.load({address}, mask=part_mask[:, None], other=0)")
            write.line("result = tl.sum(sums * fade[:, None], 0)[None, :]")
            self._store()
        return write.finish(programs, _WARPS, scratch)

    @contextmanager
    def _program(self, within_head: Mapping[str, Dim], rows: int) -> Iterator[Dim]:
        """The block of a program that has work, with its coordinates. Gives the count of such programs."""
        write, extents = self._write, {"batch": self._batches, "head": self._heads, **within_head}
        programs = dims.product(extents.values())
        write.line("program = tl.program_id(0).to(tl.int64)")
        with write.block(f"if program < {write.size(programs)}"):
            write.unravel("program", list(extents), list(extents.values()))
            _lanes(write, "row", f"block * {rows}", rows, self.queries)
            _lanes(write, "width", "0", self._width, self._value.view.shape[3])
            yield programs

    def _start_sums(self, rows: int) -> None:
        write, heads, groups = self._write, self._heads, self._groups
        write.line("group = head" + ("" if groups == heads else f" // {write.size(heads // groups)}"))
        _lanes(write, "depth", "0", self._depth, self._query.view.shape[3])
        write.line(f'top = tl.full([{rows}], float("-inf"), tl.float32)')
        write.line(f"total = tl.full([{rows}], 0, tl.float32)")
        write.line(f"result = tl.full([{rows}, {self._width}], 0, tl.float32)")
        end = f"{literal(0, dtypes.INT64)} + {write.size(self.keys)}"
        if isinstance(offset := self._attributes["causal_offset"], Dim):
            end = f"tl.maximum(tl.minimum({end}, (block + 1) * {rows} + {write.size(offset)}), 0)"
        write.line(f"end = ({end}).to(tl.int32)")

    def _weigh(self, products: str) -> None:
        """From a block's products to its `weights`, and to the `fade` of the sums so far."""
        write = self._write
        write.line(f"scores = {products} * {literal(cast('float', self._attributes['scale']), dtypes.FLOAT32)}")
        self._mask()
        write.line("higher = tl.maximum(top, tl.max(scores, 1))")
        write.line('shift = tl.where(higher == float("-inf"), 0.0, higher)')
        write.line("weights = tl.exp(scores - shift[:, None])")
        write.line("fade = tl.exp(top - shift)")
        write.line("total = total * fade + tl.sum(weights, 1)")
        write.line("top = higher")

    def _mask(self) -> None:
        write, masks = self._write, self._anchor.operands[3:]
        visible = ["column_mask[None, :]"]
        if isinstance(offset := self._attributes["causal_offset"], Dim):
            visible.append(f"(column[None, :] <= row[:, None] + {write.size(offset)})")
        if masks:
            full = (self._batches, self._heads, self.queries, self.keys)
            spread = (replace(mask, view=mask.view.broadcast_to(full)) for mask in masks)
            given, *band = (_load(write, mask, "head", "row", "column") for mask in spread)
            if band:
                outside, starts, ends = band
                write.line(f"within = ({starts} <= column[None, :]) & (column[None, :] < {ends})")
                given = f"tl.where(within, {given}, {outside})"
            if masks[0].dtype == dtypes.BOOL:
                visible.append(given)
            else:
                write.line(f"scores += {given}.to(tl.float32)")
        write.line(f'scores = tl.where({" & ".join(visible)}, scores, float("-inf"))')

    def _store(self) -> None:
        write = self._write
        # A row with nothing to see gives 0 / 0, as the formula does. With no keys at all, its sum is an empty one.
        zeroed = (
            "total == 0" if self._attributes["zero_masked_rows"] else f"(total == 0) & ({write.size(self.keys)} == 0)"
        )
        write.line(f"result = result / tl.where({zeroed}, 1.0, total)[:, None]")
        for store in self._nest.stores:
            view = View(self._nest.extents, store.access.strides, store.access.offset)
            address = _address(write, write.output(store.output), view, "head", "row", "width")
            spread, mask = "0 * (row[:, None] + width[None, :])", "row_mask[:, None] & width_mask[None, :]"
            write.line(f"tl.store({address} + {spread}, result, mask={mask})")


def _transposed(window: loops.Window) -> loops.Window:
    (*shape, height, width), (*strides, down, across) = window.view.shape, window.view.strides
    return replace(window, view=View((*shape, width, height), (*strides, across, down), window.view.offset))


def _lanes(write: Writer, name: str, start: str, count: int, end: Dim) -> None:
    write.line(f"{name} = {start} + tl.arange(0, {count}).to(tl.int64)")
    write.line(f"{name}_mask = {name} < {write.size(end)}")


def _address(write: Writer, tensor: str, view: View, head: str, down: str, across: str) -> str:
    indices = ("batch", head, f"{down}[:, None]", f"{across}[None, :]")
    return " + ".join([tensor, *write.terms(zip(indices, view.strides, strict=True), view.offset)])


def _load(write: Writer, window: loops.Window, head: str, down: str, across: str) -> str:
    """One head's block. Along an axis of stride 0 it has one element, which needs no mask and broadcasts."""
    sides = zip((f"{down}_mask[:, None]", f"{across}_mask[None, :]"), window.view.strides[2:], strict=True)
    mask = " & ".join(side for side, stride in sides if stride != 0)
    address = _address(write, f"tensor{window.input}", window.view, head, down, across)
    return f"tl.load({address}{mask and f', mask={mask}, other=0'})"


def _factor(write: Writer, window: loops.Window, head: str, down: str, across: str) -> str:
    """A block for a product, which needs it whole, with zeros past its ends."""
    block = _load(write, window, head, down, across)
    whole = f"tl.where({down}_mask[:, None] & {across}_mask[None, :], {block}, 0.0)"
    return whole if 0 in window.view.strides[2:] else block
