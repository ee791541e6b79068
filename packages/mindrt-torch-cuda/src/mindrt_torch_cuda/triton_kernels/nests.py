"""Prints loop nests as Triton kernels.

Each program computes one tile. Its columns run along the reduced axes, or else along the innermost one, and its rows
along all the others. A value that is the same across a tile's rows or columns has no such axis, and broadcasts.

A few long rows are split among programs. Each launch then leaves its parts' reductions in scratch tensors, for the next
to combine: a softmax takes one launch for the maxima, one for the sums, and one for the result.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mindrt.backend import Dim, DType, LoopNest, Operator, ValueType, dims, dtypes, loops
from mindrt.backend import operators as op
from mindrt_torch_cuda.faults import Guard
from mindrt_torch_cuda.triton_kernels.expressions import expression, widening
from mindrt_torch_cuda.triton_kernels.source import Method, Target, Unprintable, Writer, literal, triton_dtype
from mindrt_torch_cuda.triton_kernels.tiles import Split, Tile, choose_split, choose_tile, first_column_axis, sides_of


@dataclass(frozen=True)
class _Reduction:
    combine: Operator
    function: str


REDUCTIONS = {
    op.reduce_sum: _Reduction(op.add, "tl.sum"),
    op.reduce_max: _Reduction(op.maximum, "tl.max"),
    op.reduce_min: _Reduction(op.minimum, "tl.min"),
}
_IDENTITIES = {op.reduce_max: dtypes.lowest, op.reduce_min: dtypes.highest}


def print_nests(writer: Writer, nests: Sequence[LoopNest], target: Target) -> Iterator[Method]:
    split = choose_split(nests[0], target) if len(nests) == 1 else None
    if split:
        yield _print_split(writer, nests[0], split)
    if not split or split.when != 1:
        yield _print_whole(writer, nests)


def _print_whole(writer: Writer, nests: Sequence[LoopNest]) -> Method:
    """One kernel, in which the nests take the programs in turn."""
    first: Dim = 0
    warps = 1
    for nest in nests:
        printer = _NestPrinter(writer, nest, choose_tile(nest))
        printer.print(first)
        first += printer.programs
        warps = max(warps, printer.tile.warps)
    return Method((writer.finish(first, warps),))


def _print_split(writer: Writer, nest: LoopNest, split: Split) -> Method:
    reductions = [step for step in nest.steps if isinstance(step, loops.Reduce)]
    scratch = tuple(ValueType(dtypes.accumulator(step.dtype), (sides_of(nest)[0], split.parts)) for step in reductions)
    stages = []
    for stage in range(max(_depths(nest)) + 1):
        printer = _StagePrinter(writer, nest, split, stage)
        printer.print(0)
        stages.append(writer.finish(printer.programs, split.tile.warps, scratch))
    return Method(tuple(stages), scratch, split.when)


def _depths(nest: LoopNest) -> list[int]:
    """For each step, how many reductions it has to wait for, one after another."""
    depths: list[int] = []
    for step in nest.steps:
        before = max((depths[operand] for operand in loops.operands_of(step)), default=0)
        depths.append(before + isinstance(step, loops.Reduce))
    return depths


def _identity(step: loops.Reduce) -> tuple[str, DType]:
    wide = dtypes.accumulator(step.dtype)
    return literal(_IDENTITIES[step.operator](wide) if step.operator in _IDENTITIES else 0, wide), wide


def _along_rows(step: loops.Reduce, parts: str) -> str:
    wide = dtypes.accumulator(step.dtype)
    total = f"{REDUCTIONS[step.operator].function}({parts}, 1)[:, None].to({triton_dtype(wide)})"
    if step.operator in _IDENTITIES and wide in dtypes.FLOATS:
        # `tl.max` and `tl.min` pass over NaN.
        any_nan = f"tl.sum(({parts} != {parts}).to(tl.int32), 1)[:, None] > 0"
        return f"tl.where({any_nan}, {literal(float('nan'), wide)}, {total})"
    return total


class _NestPrinter:
    def __init__(self, writer: Writer, nest: LoopNest, tile: Tile) -> None:
        self.tile = tile
        self._writer = writer
        self._nest = nest
        self._first_column = first_column_axis(nest)
        self._indices = [f"i{axis}" for axis in range(len(nest.extents))]
        self._height, self._width = sides_of(nest)
        self._across: Dim = 1 if nest.reduced else dims.ceil_divide(self._width, tile.columns)
        """How many programs share a row."""
        self._looped = bool(nest.reduced) and not dims.at_most(self._width, tile.columns)

    @property
    def programs(self) -> Dim:
        return dims.ceil_divide(self._height, self.tile.rows) * self._across

    def print(self, first: Dim) -> None:
        write = self._writer
        write.line("program = tl.program_id(0).to(tl.int64)" + ("" if first == 0 else f" - {write.size(first)}"))
        # A replayed graph launches programs for its capacity. Past this test, no extent but a reduced one is zero.
        with write.block(f"if (program >= 0) & (program < {write.size(self.programs)})"):
            self._rows()
            self._compute()

    def _rows(self) -> None:
        nest, tile, write = self._nest, self.tile, self._writer
        down = "program"
        if self._across != 1:
            down = "down"
            write.unravel("program", (down, "across"), (self.programs, self._across))
        write.line(f"row = {down} * {tile.rows} + tl.arange(0, {tile.rows})[:, None].to(tl.int64)")
        write.line(f"row_mask = row < {write.size(self._height)}")
        if self._first_column:
            write.unravel("row", self._indices[: self._first_column], nest.extents[: self._first_column])

    def _compute(self) -> None:
        if not self._looped:
            self._columns("0" if self._across == 1 else f"across * {self.tile.columns}")
        self._outer_steps(range(len(self._nest.steps)))
        self._stores()

    def _outer_steps(self, indices: Iterable[int]) -> None:
        """Those that no loop along the row has to compute."""
        for index in indices:
            if not (self._looped and self._by_column(index)):
                self._step(index)

    def _stores(self) -> None:
        nest = self._nest
        whole = [store for store in nest.stores if not store.per_row]
        for store in nest.stores:
            if store.per_row or not self._looped:
                self._store(store)
        if self._looped and whole:
            with self._sweep([store.step for store in whole]):
                for store in whole:
                    self._store(store)

    def _columns(self, start: str) -> None:
        write, extents = self._writer, self._nest.extents[self._first_column :]
        write.line(f"column = {start} + tl.arange(0, {self.tile.columns})[None, :].to(tl.int64)")
        write.line(f"column_mask = column < {write.size(self._width)}")
        # A reduced extent may be zero, and is no divisor then.
        write.unravel("column", self._indices[self._first_column :], [dims.maximum(extent, 1) for extent in extents])

    @contextmanager
    def _sweep(self, wanted: Collection[int]) -> Iterator[None]:
        """A loop along the row, in which the `wanted` steps are computed anew."""
        write, needed = self._writer, set(wanted)
        for index in reversed(range(len(self._nest.steps))):
            if index in needed and self._by_column(index):
                needed.update(loops.operands_of(self._nest.steps[index]))
        write.line("start = " + ("tl.full([], 0, tl.int64)" if self._across == 1 else f"across * {self.tile.columns}"))
        with write.block(f"while start < {write.size(self._width)}"):
            self._columns("start")
            for index in filter(self._by_column, sorted(needed)):
                self._step(index)
            yield
            write.line(f"start += {write.size(self._across * self.tile.columns)}")

    def _by_column(self, index: int) -> bool:
        return any(axis >= self._first_column for axis in self._nest.varying[index])

    def _masks(self, index: int) -> list[str]:
        by_row = any(axis < self._first_column for axis in self._nest.varying[index])
        return ["row_mask"] * by_row + ["column_mask"] * self._by_column(index)

    def _offset(self, access: loops.Access) -> list[str]:
        indirect = ((f"v{step}", stride) for step, stride in access.indirect)
        return self._writer.terms([*zip(self._indices, access.strides, strict=True), *indirect], access.offset)

    def _step(self, index: int) -> None:
        match step := self._nest.steps[index]:
            case loops.Load():
                masks = [*self._masks(index), *(f"valid{source}" for source, _ in step.access.indirect)]
                # Triton shares out loads of one shape alike among threads. Others meet through shared memory.
                spread = ["0 * row"] * (masks == ["column_mask"])
                address = " + ".join([f"tensor{step.input}", *self._offset(step.access), *spread])
                masked = f", mask={' & '.join(masks)}, other=0" if masks else ""
                value = f"tl.load({address}{masked}){widening(step.dtype)}"
            case loops.Position():
                count = " + ".join([literal(0, dtypes.INT64), *self._offset(step.access)])
                value = expression(op.convert, [f"({count})"], dtypes.INT64, step.dtype)
            case loops.Scalar():
                value = literal(step.value, step.dtype)
            case loops.Compute():
                given = self._nest.steps[step.operands[-1]].dtype
                value = expression(step.operator, [f"v{operand}" for operand in step.operands], given, step.dtype)
            case loops.CheckedIndex():
                value = self._checked(index, step)
            case loops.Reduce():
                value = self._reduced(index, step)
            case _:
                raise Unprintable("a generated loop cannot follow an anchor")
        self._writer.line(f"v{index} = {value}")

    def _checked(self, index: int, step: loops.CheckedIndex) -> str:
        slot = self._writer.guard((id(self._nest), index), Guard(step.size, step.origins))
        write, size, given = self._writer, self._writer.size(step.size), f"given{index}"
        write.line(f"{given} = v{step.operand}.to(tl.int64)")
        write.line(f"valid{index} = ({given} >= -{size}) & ({given} < {size})")
        faulty = " & ".join([f"(valid{index} == 0)", *self._masks(index)])
        # Evidence of 0 means none, although 0 is out of range for an empty axis.
        suspect = f"tl.where({given} == 0, -1, {given})"
        write.line(f"tl.store(fault_words + {slot} + 0 * {given}, {suspect}, mask={faulty})")
        return f"tl.where({given} < 0, {given} + {size}, {given})"

    def _reduced(self, index: int, step: loops.Reduce) -> str:
        write, tile, (identity, wide) = self._writer, self.tile, _identity(step)
        parts, part = f"parts{index}", f"tl.where(column_mask, v{step.operand}, {identity})"
        if self._looped:
            write.line(f"{parts} = tl.broadcast_to({identity}, [{tile.rows}, {tile.columns}])")
            with self._sweep([step.operand]):
                write.line(f"part{index} = {part}")
                combine = REDUCTIONS[step.operator].combine
                write.line(f"{parts} = {expression(combine, [parts, f'part{index}'], wide, wide)}")
        else:
            write.line(f"{parts} = {part}")
        return _along_rows(step, parts)

    def _store(self, store: loops.Store) -> None:
        # Adding nothing gives the addresses the shape of the tile, whatever the strides are.
        spread, mask = ("0 * row", "row_mask") if store.per_row else ("0 * (row + column)", "row_mask & column_mask")
        address = " + ".join([self._writer.output(store.output), *self._offset(store.access), spread])
        self._writer.line(f"tl.store({address}, v{store.step}, mask={mask})")


class _StagePrinter(_NestPrinter):
    """One launch of a split nest. It combines the reductions of the launches before it, and begins the next ones."""

    def __init__(self, writer: Writer, nest: LoopNest, split: Split, stage: int) -> None:
        super().__init__(writer, nest, split.tile)
        self._split = split
        self._stage = stage
        self._depths = _depths(nest)
        self._reductions = [index for index, step in enumerate(nest.steps) if isinstance(step, loops.Reduce)]
        self._is_last = stage == max(self._depths)
        self._across = 1 if self._is_last and all(store.per_row for store in nest.stores) else split.parts
        self._looped = True

    def _compute(self) -> None:
        self._outer_steps(index for index, depth in enumerate(self._depths) if depth <= self._stage)
        for index in self._reductions:
            if self._depths[index] == self._stage + 1:
                self._step(index)
                self._writer.line(f"tl.store({self._row_of_parts(index)} + across, v{index}, mask=row_mask)")
        if self._is_last:
            # All the programs of a row write what there is for each row, and they write the same.
            self._stores()

    def _row_of_parts(self, index: int) -> str:
        return f"{self._writer.scratch(self._reductions.index(index))} + row * {self._writer.size(self._split.parts)}"

    def _reduced(self, index: int, step: loops.Reduce) -> str:
        if self._depths[index] > self._stage:
            return super()._reduced(index, step)
        write = self._writer
        write.line(f"lane = tl.arange(0, {self._split.lanes})[None, :]")
        write.line(f"lane_mask = lane < {write.size(self._split.parts)}")
        found = f"tl.load({self._row_of_parts(index)} + lane, mask=row_mask & lane_mask, other=0)"
        write.line(f"parts{index} = tl.where(lane_mask, {found}, {_identity(step)[0]})")
        return _along_rows(step, f"parts{index}")
