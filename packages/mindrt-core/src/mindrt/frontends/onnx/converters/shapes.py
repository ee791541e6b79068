"""Converters for the operators that read shapes, or that move elements by their positions alone."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import as_scalar, axes_of, dim_of
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import Dim, Shape, Value, constant, contents, defer, dims, dims_of, dtypes, from_elements, require
from mindrt.ir.expressions import Expression
from mindrt.operators.movement import is_from_data

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
BlockOrder: TypeAlias = Literal["DCR", "CRD"]


@converter("Identity")
def identity(x: object) -> object:
    return x


@converter("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return from_elements(x.shape[start:end])


@converter("Size")
def size_of(x: Value) -> Value:
    return op.scalar_of(x.type.size)


@converter("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: bool = False) -> Value:
    sizes = dims_of(shape)
    if not allowzero:
        sizes = tuple(_copying_zero(x, axis, size) for axis, size in enumerate(sizes))
    return op.reshape_inferring(x, sizes)


def _copying_zero(x: Value, axis: int, size: Dim) -> Dim:
    """A 0 in Reshape's shape stands for the input's size on that axis."""
    if axis >= x.rank:
        require(size != 0, "the 0 on axis {} of the shape copies no size of {}", axis, x.type)
        return size
    # A size made from the input's own is 0 only when the input is empty, and then it is meant as 0.
    if isinstance(size, Expression) and not is_from_data(size) and size.symbols & x.type.symbols:
        return size
    return dims.select(dims.equal(size, 0), x.shape[axis], size)


@converter("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, "axis {} is out of range for {}", axis, x.type)
    return op.reshape(x, shape=(dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converter("Squeeze")
def squeeze_by_attribute(x: Value, *, axes: Ints = ()) -> Value:
    if axes:
        return op.squeeze(x, *{op.positive_axis(axis, x.rank) for axis in axes})
    # The rank depends on which sizes are 1. Waiting for just that saves a compilation for each shape.
    ones = from_elements([dims.equal(size, 1) for size in x.shape], dtype=dtypes.BOOL)
    return defer(lambda x, ones: [op.squeeze(x, *np.flatnonzero(contents(ones)))], [x, ones], 1)[0]


@converter("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    return squeeze_by_attribute(x, axes=() if axes is None else axes_of(axes))


@converter("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Ints) -> Value:
    return op.expand_dims(x, *axes)


@converter("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return op.expand_dims(x, *axes_of(axes))


@converter("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return op.transpose(x, permutation=tuple(reversed(range(x.rank))) if perm is None else perm)


@converter("Expand")
def expand(x: Value, shape: Value) -> Value:
    return op.broadcast_to(x, shape=op.broadcast_shapes(x.shape, dims_of(shape)))


@converter("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    return op.tile(x, dims_of(repeats))


@converter("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    parts = [first, *others]
    # PyTorch lets an empty vector stand for "nothing yet" whatever the others' rank, and its exports keep that.
    parts = [part for part in parts if part.shape != (0,) or part.dtype != first.dtype] or parts
    axis = op.positive_axis(axis, parts[0].rank)
    return op.concat(*parts, axis=axis) if len(parts) > 1 else parts[0]


@converter("Split")
def split_by_attribute(x: Value, *, axis: int = 0, split: Ints = (), outputs: int) -> Sequence[Value]:
    axis = op.positive_axis(axis, x.rank)
    require(len(split) in (0, outputs), "it has {} outputs for the sizes {}", outputs, split)
    return op.split(x, axis, split or (x.shape[axis] // outputs,) * outputs)


@converter("Split", since=13)
def split(
    x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Sequence[Value]:
    axis = op.positive_axis(axis, x.rank)
    if sizes is not None and sizes.shape != (0,):
        require(dims.equal(sizes.type.size, outputs), "it has {} outputs for the sizes {}", outputs, sizes.type)
        return op.split(x, axis, dims_of(op.reshape(sizes, shape=(outputs,))))
    if num_outputs is None:
        return split_by_attribute(x, axis=axis, outputs=outputs)
    require(num_outputs >= max(outputs, 1), "it has {} outputs, but num_outputs is {}", outputs, num_outputs)
    total = x.shape[axis]
    chunk = dims.ceil_divide(total, num_outputs)
    return [op.slice_axis(x, axis, index * chunk, (index + 1) * chunk) for index in range(outputs)]


@converter("Slice")
def slice_by_attributes(x: Value, *, starts: Ints, ends: Ints, axes: Ints = ()) -> Value:
    return _slice(x, starts, ends, axes, ())


@converter("Slice", since=10)
def slice_by_inputs(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    return _slice(x, dims_of(starts), dims_of(ends), axes_of(axes) if axes else (), dims_of(steps) if steps else ())


def _slice(x: Value, starts: Shape, ends: Shape, axes: Ints, steps: Shape) -> Value:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "the starts, ends, axes and steps differ in number")
    op.positive_axes(axes, x.rank)
    for axis, start, end, step in zip((axis % x.rank for axis in axes), starts, ends, steps, strict=True):
        # Going backwards from before the first element, Python takes nothing, but ONNX takes that element.
        first = dims.select(dims.less(step, 0), dims.maximum(start, -x.shape[axis]), start)
        x = op.slice_axis(x, axis, start if start == -1 else first, end, step)
    return x


@converter("Pad", since=2)
def pad_by_attributes(x: Value, *, pads: Ints, mode: PadMode = "constant", value: float = 0.0) -> Value:
    return _pad(x, pads, constant(value, x.dtype), range(x.rank), mode)


@converter("Pad", since=11)
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: PadMode = "constant"
) -> Value:
    fill = constant(dtypes.zero(x.dtype)) if fill is None or 0 in fill.shape else as_scalar(fill)
    return _pad(x, dims_of(pads), fill, range(x.rank) if axes is None else axes_of(axes), mode)


def _pad(x: Value, pads: Shape, fill: Value, axes: Sequence[int], mode: PadMode) -> Value:
    """A negative amount cuts elements off. What a mode repeats is what is left after that."""
    require(len(pads) == 2 * len(axes), "expected two amounts for each of {} axes, not {}", len(axes), pads)
    op.positive_axes(axes, x.rank)
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = low, high

    shape = tuple(low + size + high for low, size, high in zip(before, x.shape, after, strict=True))
    lows, highs = (tuple(dims.maximum(amount, 0) for amount in side) for side in (before, after))
    cuts = tuple(dims.maximum(-amount, 0) for amount in before)

    def widen(x: Value) -> Value:
        return x if {*lows, *highs} <= {0} else op.pad(x, fill, before=lows, after=highs, mode=mode)

    def cut(x: Value, sizes: Shape) -> Value:
        for size in sizes:
            require(dims.less_equal(0, size), "the amounts {} cut off more than there is", pads)
        return op.strided_slice(x, starts=cuts, shape=sizes, steps=(1,) * x.rank)

    if mode == "constant":
        return cut(widen(x), shape)
    kept = tuple(size - low - high for size, low, high in zip(shape, lows, highs, strict=True))
    return op.reshape(widen(cut(x, kept)), shape=shape)


@converter("CenterCropPad")
def center_crop_pad(x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    chosen = range(x.rank) if axes is None else [op.positive_axis(axis, x.rank) for axis in axes]
    sizes = dims_of(op.reshape(shape, shape=(len(chosen),)))
    growth = [size - x.shape[axis] for axis, size in zip(chosen, sizes, strict=True)]
    before = [dims.maximum(extra, 0) // 2 - dims.maximum(-extra, 0) // 2 for extra in growth]
    after = [extra - low for extra, low in zip(growth, before, strict=True)]
    return _pad(x, (*before, *after), constant(dtypes.zero(x.dtype)), chosen, "constant")


def _image_sizes(x: Value, blocksize: int) -> Shape:
    require(x.rank == 4, "expected the shape [batch, channels, height, width], not {}", x.type)
    require(blocksize > 0, "the block size must be positive, not {}", blocksize)
    return x.shape


@converter("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    batch, channels, height, width = _image_sizes(x, blocksize)
    depth = channels // blocksize**2
    parts = (blocksize, blocksize, depth) if mode == "DCR" else (depth, blocksize, blocksize)
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    blocks = op.transpose(op.reshape(x, shape=(batch, *parts, height, width)), permutation=order)
    return op.reshape(blocks, shape=(batch, depth, height * blocksize, width * blocksize))


@converter("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: BlockOrder = "DCR") -> Value:
    batch, channels, height, width = _image_sizes(x, blocksize)
    rows, columns = height // blocksize, width // blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = op.reshape(x, shape=(batch, channels, rows, blocksize, columns, blocksize))
    return op.reshape(op.transpose(blocks, permutation=order), shape=(batch, channels * blocksize**2, rows, columns))


@converter("Trilu")
def triangle(x: Value, diagonal: Value | None = None, *, upper: bool = True) -> Value:
    require(x.rank >= 2, "expected matrices, not {}", x.type)
    offset = 0 if diagonal is None else dims.clamp(dim_of(diagonal), -(2**48), 2**48)
    rows, columns = op.expand_dims(op.arange(offset, x.shape[-2]), 1), op.arange(0, x.shape[-1])
    return op.where(op.less_equal(rows, columns) if upper else op.less_equal(columns, rows), x, dtypes.zero(x.dtype))
