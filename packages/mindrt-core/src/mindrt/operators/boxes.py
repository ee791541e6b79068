"""Operators on boxes, which hold what is no tensor: a sequence, a map, or an optional.

A box is a scalar of `dtypes.BOX`. In it a sequence is a tuple, a map a dict, a tensor a NumPy array, and an absent
optional None, which counts as empty. Boxes lie on the host, so a backend needs no kernel for these. None is ever a
constant, since it could not be saved.
"""

from collections.abc import Sequence

from mindrt.ir import DType, Value, ValueType, contents, defer, dims, dtypes, new_size, operator, require
from mindrt.ir.vocabulary import Vocabulary
from mindrt.operators.rules import common_dtype

BOXED_DTYPES = tuple(sorted(dtypes.STORABLE, key=str))
"""What `box_kind` counts in."""
_BOX = ValueType(dtypes.BOX, ())


def _require_position(position: Value) -> None:
    common_dtype(position, among=dtypes.INTEGERS)
    require(dims.equal(position.type.size, 1), "expected a single position, not {}", position.type)


@operator(folds=False)
def box_sequence(*tensors: Value) -> ValueType:
    """A box with the sequence of these tensors."""
    return _BOX


@operator(folds=False)
def box_rows(data: Value, shapes: Value) -> ValueType:
    """A box with the sequence of the tensors along the first axis of `data`, each cut to its row of `shapes`."""
    return _BOX


@operator(folds=False)
def box_optional(present: Value, content: Value) -> ValueType:
    """A box with `content`, which is a tensor or a box, if the bool `present` holds. Otherwise it has None."""
    return _BOX


@operator(folds=False)
def box_maps(x: Value, *, vocabulary: Vocabulary) -> ValueType:
    """A box with a list of one dict for each row of a matrix, from `vocabulary.keys` to that row's numbers."""
    common_dtype(x)
    facts = ("expected rows with a number for each of {} labels, not {}", len(vocabulary.keys), x.type)
    require(x.rank == 2, *facts)
    require(dims.equal(x.shape[1], len(vocabulary.keys)), *facts)
    return _BOX


@operator()
def box_is_present(box: Value) -> ValueType:
    """Whether a box holds anything but None."""
    return ValueType(dtypes.BOOL, ())


@operator()
def box_length(box: Value) -> ValueType:
    """The length of the sequence in a box, as int64."""
    return ValueType(dtypes.INT64, ())


@operator()
def box_element(box: Value, position: Value) -> ValueType:
    """A box with one element of the sequence in `box`. A negative position counts from the end."""
    _require_position(position)
    return _BOX


@operator()
def box_inserted(box: Value, x: Value, position: Value | None = None) -> ValueType:
    """A box with the sequence in `box`, and the tensor `x` before `position`, or else at the end."""
    if position:
        _require_position(position)
    return _BOX


@operator()
def box_erased(box: Value, position: Value) -> ValueType:
    """A box with the sequence in `box`, but for its element at `position`."""
    _require_position(position)
    return _BOX


@operator()
def box_joined(box: Value, *, axis: int, new_axis: bool) -> ValueType:
    """A box with one tensor: those of the sequence in `box`, concatenated, or stacked along a `new_axis`.

    Since their rank is not known, `axis` may count from the end.
    """
    return _BOX


@operator()
def box_kind(box: Value) -> ValueType:
    """Two int64 numbers about the tensor in a box: the position of its dtype in `BOXED_DTYPES`, and its rank."""
    return ValueType(dtypes.INT64, (2,))


@operator()
def unbox(box: Value, *, dtype: DType, shape: tuple[int | None, ...]) -> ValueType:
    """The tensor in a box, which must fit `dtype` and `shape`. A size that is None may be any. None becomes zeros."""
    return ValueType(dtype, tuple(new_size("size") if size is None else size for size in shape))


@operator()
def unbox_map(box: Value, *, key: DType, value: DType) -> Sequence[ValueType]:
    """The keys and the values of the map in a box, as two vectors of these dtypes."""
    count = new_size("entries")
    return ValueType(key, (count,)), ValueType(value, (count,))


def unbox_any(box: Value) -> Value:
    """The tensor in a box. Its readers are compiled for each dtype and rank that a run finds there."""

    def build(box: Value, kind: Value) -> Sequence[Value]:
        position, rank = contents(kind).tolist()
        return [unbox(box, dtype=BOXED_DTYPES[position], shape=(None,) * rank)]

    (kind,) = defer(lambda box: [box_kind(box)], [box], 1)
    return defer(build, [box, kind], 1)[0]
