"""Prints loop nests as one Triton kernel.

Each program computes one tile. Its columns run along the reduced axes, or else along the innermost one, and its rows
along all the others. A value that is the same across a tile's rows or columns has no such axis, and broadcasts.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mindrt.backend import Dim, LoopNest, Operator, dims, dtypes, loops
from mindrt.backend import operators as op
from mindrt_torch_cuda.faults import Guard
from mindrt_torch_cuda.triton_kernels.expressions import expression, widening
from mindrt_torch_cuda.triton_kernels.source import Unprintable, Writer, literal, next_power_of_two, triton_dtype

_TILE = 1024
"""Elements: with four warps, each thread moves eight, which is one widest load of 16-bit floats."""
_LONGEST_HELD_ROW = 8192
"""A row of a fixed length up to this stays in registers. Any other is read again for each reduction."""
_SQUARE = 32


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


@dataclass(frozen=True)
class Tile:
    """It depends on nothing but the nest, so there is one variant of each kernel, and nothing to tune."""

    rows: int
    columns: int

    @property
    def warps(self) -> int:
        return min(max(self.rows * self.columns // 512, 4), 16)


def choose_tile(nest: LoopNest, height: Dim, width: Dim) -> Tile:
    most_rows = next_power_of_two(height) if isinstance(height, int) else _TILE
    strides = [access.strides[-1] for access in nest.accesses()]
    # Where neighbouring columns lie far apart, as in a transposition, neighbouring rows are likely to lie together.
    across = most_rows > 1 and any(abs(dims.typical(stride)) > 8 for stride in strides)
    if not isinstance(width, int):
        columns = _SQUARE if across else 128 if most_rows > 1 else _TILE
    elif nest.reduced:
        held = width <= (2 * _SQUARE if across else _LONGEST_HELD_ROW)
        columns = next_power_of_two(width) if held else _SQUARE if across else 4 * _TILE
    else:
        divisor = min(width & -width, _TILE)
        fitting = divisor if divisor >= _SQUARE and most_rows > 1 else min(next_power_of_two(width), _TILE)
        columns = min(fitting, _SQUARE) if across else fitting
    return Tile(min(max(_TILE // columns, 1), most_rows), columns)


def print_nests(writer: Writer, nests: Sequence[LoopNest], inputs: int, guards: list[Guard]) -> tuple[Dim, int]:
    """The nests take the programs in turn. Returns how many there are, and the warps for each."""
    first: Dim = 0
    warps = 1
    for nest in nests:
        printer = _NestPrinter(writer, nest, inputs, guards)
        writer.line("program = tl.program_id(0).to(tl.int64)" + ("" if first == 0 else f" - {writer.size(first)}"))
        # A replayed graph launches programs for its capacity. Past this test, no extent but a reduced one is zero.
        with writer.block(f"if (program >= 0) & (program < {writer.size(printer.programs)})"):
            printer.print()
        first, warps = first + printer.programs, max(warps, printer.tile.warps)
    return first, warps


class _NestPrinter:
    def __init__(self, writer: Writer, nest: LoopNest, inputs: int, guards: list[Guard]) -> None:
        self._writer, self._nest, self._inputs, self._guards = writer, nest, inputs, guards
        self._split = len(nest.extents) - max(nest.reduced, 1)
        """The first axis of the columns."""
        self._indices = [f"i{axis}" for axis in range(len(nest.extents))]
        self._height, self._width = dims.product(nest.extents[: self._split]), dims.product(nest.extents[self._split :])
        self.tile = choose_tile(nest, self._height, self._width)
        self._across: Dim = 1 if nest.reduced else dims.ceil_divide(self._width, self.tile.columns)
        self.programs = dims.ceil_divide(self._height, self.tile.rows) * self._across
        self._looped = bool(nest.reduced) and not dims.at_most(self._width, self.tile.columns)
        self._slots: dict[int, int] = {}

    def print(self) -> None:
        nest, tile, write = self._nest, self.tile, self._writer
        down, across = "program", "0"
        if self.programs == self._across:
            down, across = "0", "program"
        elif self._across != 1:
            down, across = "down", "across"
            write.unravel("program", (down, across), (self.programs, self._across))
        write.line(f"row = {down} * {tile.rows} + tl.arange(0, {tile.rows})[:, None].to(tl.int64)")
        write.line(f"row_mask = row < {write.size(self._height)}")
        if self._split:
            write.unravel("row", self._indices[: self._split], nest.extents[: self._split])
        if not self._looped:
            self._columns(f"{across} * {tile.columns}")
        for index in range(len(nest.steps)):
            if not (self._looped and self._by_column(index)):
                self._step(index)
        whole = [store for store in nest.stores if not store.per_row]
        for store in nest.stores:
            if store.per_row or not self._looped:
                self._store(store)
        if self._looped and whole:
            with self._sweep([store.step for store in whole]):
                for store in whole:
                    self._store(store)

    def _columns(self, start: str) -> None:
        write, extents = self._writer, self._nest.extents[self._split :]
        write.line(f"column = {start} + tl.arange(0, {self.tile.columns})[None, :].to(tl.int64)")
        write.line(f"column_mask = column < {write.size(self._width)}")
        # A reduced extent may be zero, and is no divisor then.
        write.unravel("column", self._indices[self._split :], [dims.maximum(extent, 1) for extent in extents])

    @contextmanager
    def _sweep(self, wanted: Collection[int]) -> Iterator[None]:
        """A loop along the row, in which the `wanted` steps are computed anew."""
        write, needed = self._writer, set(wanted)
        for index in reversed(range(len(self._nest.steps))):
            if index in needed and self._by_column(index):
                needed.update(loops.operands_of(self._nest.steps[index]))
        write.line("start = tl.full([], 0, tl.int64)")
        with write.block(f"while start < {write.size(self._width)}"):
            self._columns("start")
            for index in filter(self._by_column, sorted(needed)):
                self._step(index)
            yield
            write.line(f"start += {self.tile.columns}")

    def _by_column(self, index: int) -> bool:
        return any(axis >= self._split for axis in self._nest.varying[index])

    def _masks(self, index: int) -> list[str]:
        by_row = any(axis < self._split for axis in self._nest.varying[index])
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
        if index not in self._slots:
            self._slots[index] = len(self._guards)
            self._guards.append(Guard(step.size, step.origins))
        write, size, given = self._writer, self._writer.size(step.size), f"given{index}"
        write.line(f"{given} = v{step.operand}.to(tl.int64)")
        write.line(f"valid{index} = ({given} >= -{size}) & ({given} < {size})")
        faulty = " & ".join([f"(valid{index} == 0)", *self._masks(index)])
        # Evidence of 0 means none, although 0 is out of range for an empty axis.
        evidence = f"tl.where({given} == 0, -1, {given})"
        write.line(f"tl.store(evidence + {self._slots[index]} + 0 * {given}, {evidence}, mask={faulty})")
        return f"tl.where({given} < 0, {given} + {size}, {given})"

    def _reduced(self, index: int, step: loops.Reduce) -> str:
        write, tile, reduction, wide = (
            self._writer,
            self.tile,
            REDUCTIONS[step.operator],
            dtypes.accumulator(step.dtype),
        )
        identity = literal(_IDENTITIES[step.operator](wide) if step.operator in _IDENTITIES else 0, wide)
        parts, part = f"parts{index}", f"tl.where(column_mask, v{step.operand}, {identity})"
        if self._looped:
            write.line(f"{parts} = tl.broadcast_to({identity}, [{tile.rows}, {tile.columns}])")
            with self._sweep([step.operand]):
                write.line(f"part{index} = {part}")
                write.line(f"{parts} = {expression(reduction.combine, [parts, f'part{index}'], wide, wide)}")
        else:
            write.line(f"{parts} = {part}")
        total = f"{reduction.function}({parts}, 1)[:, None].to({triton_dtype(wide)})"
        if step.operator in _IDENTITIES and wide in dtypes.FLOATS:
            # `tl.max` and `tl.min` pass over NaN.
            any_nan = f"tl.sum(({parts} != {parts}).to(tl.int32), 1)[:, None] > 0"
            return f"tl.where({any_nan}, {literal(float('nan'), wide)}, {total})"
        return total

    def _store(self, store: loops.Store) -> None:
        # Adding nothing gives the addresses the shape of the tile, whatever the strides are.
        spread, mask = ("0 * row", "row_mask") if store.per_row else ("0 * (row + column)", "row_mask & column_mask")
        address = " + ".join([f"tensor{self._inputs + store.output}", *self._offset(store.access), spread])
        self._writer.line(f"tl.store({address}, v{store.step}, mask={mask})")
