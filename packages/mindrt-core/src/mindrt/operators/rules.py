"""Pieces that type rules share."""

from collections.abc import Iterable, Set
from itertools import zip_longest

from mindrt.ir import Dim, DType, Shape, Value, dims, dtypes, require

_KINDS = {
    dtypes.FLOATS: "floating-point numbers",
    dtypes.INTEGERS: "integers",
    dtypes.NUMBERS: "numbers",
    dtypes.BITS: "integers or bools",
    dtypes.ALL: "numbers or bools",
    frozenset({dtypes.STRING}): "strings",
}


def common_dtype(*values: Value, among: Set[DType] = dtypes.ALL) -> DType:
    """The one dtype of all `values`. Operators never promote: front ends cast first."""
    first = values[0]
    for value in values[1:]:
        require(value.dtype == first.dtype, "the operands {} and {} differ in dtype", first.type, value.type)
    if first.dtype not in among:
        require(
            False,
            "expected {}, not {}",
            _KINDS.get(frozenset(among)) or " or ".join(sorted(map(dtypes.name, among))),
            first.type,
        )
    return first.dtype


def same_size(a: Dim, b: Dim, message: str, *facts: object) -> Dim:
    """Require two sizes to be equal, and return the simpler one."""
    require(dims.equal(a, b), message, *facts)
    return min(a, b, key=lambda size: 0 if isinstance(size, int) else size.depth)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result, *others = shapes
    for shape in others:
        if shape == result:
            continue
        pairs = list(zip_longest(reversed(result), reversed(shape), fillvalue=1))
        for a, b in pairs:
            if a != b and a != 1 and b != 1:
                require(dims.can_broadcast(a, b), "cannot broadcast the shapes {} and {}", result, shape)
        result = tuple(dims.broadcast(a, b) for a, b in reversed(pairs))
    return result


def require_broadcasts_to(shape: Shape, target: Shape) -> None:
    require(len(shape) <= len(target), "cannot broadcast the shape {} to {}", shape, target)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        fits = dims.either(dims.equal(size, wanted), dims.equal(size, 1))
        require(fits, "cannot broadcast the shape {} to {}", shape, target)


def require_shape(shape: Shape) -> None:
    for size in shape:
        require(dims.less_equal(0, size), "the shape {} has a negative size", shape)


def positive_axis(axis: int, rank: int) -> int:
    """An axis that may count from the end, as operators take it: from the front."""
    require(-rank <= axis < rank, "axis {} is out of range for a tensor of rank {}", axis, rank)
    return axis % rank


def positive_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front and sorted."""
    given = tuple(map(int, axes))
    result = tuple(sorted({positive_axis(axis, rank) for axis in given}))
    require(len(result) == len(given), "the axes {} name one axis twice", given)
    return result


def require_axes(x: Value, *axes: int) -> None:
    """Require axes in the form of `positive_axes`."""
    valid = all(0 <= axis < x.rank for axis in axes) and list(axes) == sorted(set(axes))
    require(valid, "the axes {} do not fit {}", axes, x.type)


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def require_exact_shape(x: Value, shape: Shape, what: str) -> None:
    facts = ("{} must have the shape {}, not {}", what, shape, x.type)
    require(x.rank == len(shape), *facts)
    for size, wanted in zip(x.shape, shape, strict=True):
        require(dims.equal(size, wanted), *facts)


def name_dtypes(among: Set[DType]) -> str:
    """Such as "floats, integers, bool", for an operator's docstring."""
    families = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}
    whole = {name: family for name, family in families.items() if family <= among}
    return ", ".join([*whole, *sorted(map(str, set(among).difference(*whole.values())))])
