"""How a program grows, other than by layers. Each move adds a few nodes that read `x`, and returns the last."""

import numpy as np
import onnx
from onnx import helper

from mindrt.backend import dtypes
from tests.fuzz.programs import RUNS, expect
from tests.onnx.making import INT64_MAX, INT64_MIN

DTYPES = sorted(dtypes.ALL, key=str)
ONES = (1,) * RUNS
MOVES = []
PLAIN_MOVES = []
"""Those that keep whole numbers whole, and on which runtimes agree."""


def move(weight=1, *, plain=False):
    def register(function):
        MOVES.extend([function] * weight)
        PLAIN_MOVES.extend([function] * plain)
        return function

    return register


def cast(p, x, dtype):
    dtype = np.dtype(dtype)
    if x.dtype in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        expect(x.satisfies(lambda array: (limits.min / 2 <= array) & (array <= limits.max / 2)))
    return x if x.dtype == dtype else p.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def as_data(p, x):
    return cast(p, x, np.float32) if p.plain else x


def floating(p, x):
    return x if x.dtype in dtypes.FLOATS else cast(p, x, np.float32)


def partner(p, x, dtype=None):
    """A tensor that is likely to broadcast with `x`. Along some axes only the run tells whether it is repeated."""
    dtype = x.dtype if dtype is None else dtype
    if p.maybe(0.35):
        return p.other(lambda other: other.dtype == dtype)
    kept = x.dimensions[p.chance.randint(0, x.rank) * p.maybe() :]
    if p.maybe(0.2):
        return p.constant(p.pick(0, 1, 2, 3) if p.plain else p.pick(0, 1, 1, -1, 2, 0.5, 3), dtype)
    if p.maybe(0.3):
        return p.weights([sizes[0] if len(set(sizes)) == 1 else 1 for sizes in kept], dtype)
    return p.input([p.pick(sizes, sizes, sizes, ONES, tuple(p.pick(it, 1) for it in sizes)) for sizes in kept], dtype)


def indices(p, shapes, limits):
    """Fed positions below the limit of each run, some of them counted from the end."""
    dtype = p.pick(np.int64, np.int32)
    pairs = zip(shapes, limits, strict=True)
    return p.given([p.numbers.integers(-limit, max(limit, 1), shape).astype(dtype) for shape, limit in pairs])


def size(p, x=None):
    """A vector of one int64 size, after some arithmetic in the manner of an exporter."""
    x = x or p.other()
    result = p.node("Gather", p.node("Shape", x), p.constant([p.axis(x)]))
    if p.maybe(0.25):
        result = cast(p, result, np.int32)
    while p.maybe(0.4):
        other = p.constant([p.pick(1, 2, 3, -1, -2)], result.dtype) if p.maybe(0.7) else cast(p, size(p), result.dtype)
        kind = p.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max")
        expect(kind not in ("Div", "Mod") or other.satisfies(lambda array: array != 0))
        result = p.node(kind, result, other)
    if p.maybe(0.1):
        scaled = p.node(p.pick("Mul", "Div"), cast(p, result, np.float32), p.constant(p.pick(0.7, 2, 1.5), np.float32))
        result = p.node(p.pick("Floor", "Ceil", "Identity"), scaled)
    return cast(p, result, np.int64)


def sizes(p, count, *numbers):
    parts = [size(p) if p.maybe(0.35) else p.constant([p.pick(*numbers)]) for _ in range(count)]
    expect(parts)
    if all(part.is_constant for part in parts):
        numbers = [part.arrays[0].item() for part in parts]
        return p.given([np.int64(numbers)] * RUNS) if p.maybe(0.2) else p.constant(numbers)
    return p.node("Concat", *parts, axis=0) if count > 1 else parts[0]


def scalar(p, vector):
    return p.node("Squeeze", vector, p.constant([0]))


@move(3)
def overflowing_sizes(p, x):
    dtype = p.pick(dtypes.INT32, dtypes.INT32, dtypes.INT64, dtypes.INT64, dtypes.UINT8, dtypes.UINT64, dtypes.INT16)
    result = cast(p, p.node("Shape", x) if p.maybe() else size(p, x), dtype)
    greatest = np.iinfo(dtype).max
    for _ in range(p.chance.randint(1, 4)):
        number = p.constant(p.pick(greatest, greatest // 2 + 1, greatest // 7, greatest // 300, 100, 3, -5, 0), dtype)
        operands = p.chance.sample([result, p.pick(number, number, result)], 2)
        result = p.node(p.pick("Mul", "Mul", "Add", "Sub", "Div", "Mod", "Max", "Min"), *operands)
    ending = p.pick("Abs", "Neg", "ReduceProd", "ReduceSum", "Less", "Equal", None)
    if ending in ("Less", "Equal"):
        return p.node("Where", p.node(ending, result, p.constant(p.pick(0, 1, 7), dtype)), result, number)
    return p.node(ending, result) if ending else cast(p, result, p.pick(*DTYPES))


@move(2, plain=True)
def with_size(p, x):
    return p.node(p.pick("Add", "Mul"), x, cast(p, size(p), x.dtype))


@move(plain=True)
def count(p, x):
    start, limit = (scalar(p, sizes(p, 1, 0, 1, -2)), scalar(p, size(p, x)))
    return cast(p, p.node("Range", start, limit, p.constant(p.pick(1, 1, 2, -1, -3))), x.dtype)


@move(3, plain=True)
def exact_unary(p, x):
    if x.dtype == dtypes.BOOL:
        return p.node("Not", x)
    more = ("Floor", "Ceil", "Round") if x.dtype in dtypes.FLOATS else ("BitwiseNot",)
    return p.node(p.pick("Neg", "Abs", "Relu", "Sign", "Identity", *more), x)


@move(5)
def elementary(p, x):
    common = ("Exp", "Log", "Sqrt", "Tanh", "Erf", "Sigmoid", "Sin", "Cos", "Reciprocal", "Softsign", "LeakyRelu")
    rare = ("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "ThresholdedRelu", "Shrink")
    gates = ("Gelu", "Softplus", "Elu", "Selu", "Celu", "Mish", "HardSigmoid", "HardSwish")
    return p.node(p.pick(*common, *common, *rare, *gates), floating(p, x))


@move(8, plain=True)
def binary(p, x):
    kinds = ["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]
    if x.dtype == dtypes.BOOL:
        kinds = ["And", "Or", "Xor"]
    elif not p.plain:
        kinds += ["Div", "Div", "Pow", "Mod"]
        kinds += ["PRelu", "Mean"] if x.dtype in dtypes.FLOATS else ["BitwiseAnd", "BitwiseXor", "BitShift"]
    kind = p.pick(*kinds)
    attributes = {"Mod": {"fmod": p.pick(0, 1)}, "BitShift": {"direction": p.pick("LEFT", "RIGHT")}}.get(kind, {})
    return p.node(kind, *p.chance.sample([x, partner(p, x)], 2), **attributes)


@move(3, plain=True)
def choose(p, x):
    if x.dtype in dtypes.FLOATS and p.maybe(0.2):
        condition = p.node(p.pick("IsNaN", "IsInf"), x)
    elif p.maybe(0.7):
        condition = p.node(p.pick("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"), x, partner(p, x))
    else:
        condition = partner(p, x, dtypes.BOOL)
    if p.maybe(0.2) and not condition.is_constant:
        return as_data(p, condition)
    return p.node("Where", condition, *p.chance.sample([x, partner(p, x)], 2))


@move(plain=True)
def clip(p, x):
    return p.node("Clip", x, p.pick(None, p.constant(p.pick(0, 1), x.dtype)), p.constant(p.pick(0, 2, 6), x.dtype))


@move(3)
def convert(p, x):
    return cast(p, x, p.pick(*DTYPES, *[dtypes.FLOAT32] * 6))


@move(4, plain=True)
def transpose(p, x):
    expect(x.rank > 1)
    return p.node("Transpose", x, perm=p.chance.sample(range(x.rank), x.rank))


@move(3, plain=True)
def reshape(p, x):
    if p.maybe(0.3):
        shape = p.node("Concat", size(p, x), p.constant([-1]), axis=0)
        # A computed 0 or -1 is no placeholder here, as the manual says.
        expect(shape.satisfies(lambda array: array[0] > 0))
        return p.node("Reshape", x, shape)
    expect(x.rank)
    axis = p.axis(x) % x.rank
    if p.maybe():
        return p.node("Reshape", x, p.constant([0] * axis + p.pick([-1], [2, -1], [-1, 2], [-1, 1, 4])))
    front, back = p.node("Shape", x, end=axis), p.node("Shape", x, start=axis)
    shape = p.node("Concat", *p.chance.sample([front, p.node("ReduceProd", back)], 2), axis=0)
    return p.node("Reshape", x, shape, allowzero=1)


@move(2, plain=True)
def change_rank(p, x):
    if p.maybe(0.3):
        return p.node("Flatten", x, axis=p.axis(x))
    if ONES in x.dimensions and p.maybe():
        return p.node("Squeeze", x, p.constant([x.dimensions.index(ONES)]))
    return p.node("Unsqueeze", x, p.constant([p.chance.randint(0, x.rank)]))


@move(2, plain=True)
def repeat(p, x):
    if p.maybe(0.3):
        return p.node("Tile", x, sizes(p, x.rank, 1, 1, 2))
    return p.node("Expand", x, p.node("Shape", p.other()) if p.maybe() else sizes(p, p.pick(1, x.rank + 1), 1, 1, 2))


@move(3, plain=True)
def join(p, x):
    axis = p.axis(x)
    dimensions = x.dimensions
    dimensions[axis] = p.dimension()
    others = [p.pick(x, p.other(), p.input(dimensions, x.dtype)) for _ in range(p.pick(1, 1, 2))]
    # An empty vector joins anything, but only where its size is known at load.
    expect(all(other.rank == x.rank for other in others))
    return p.node("Concat", *p.chance.sample([x, *others], 1 + len(others)), axis=axis)


@move(4, plain=True)
def cut(p, x):
    far = (INT64_MIN + 1, INT64_MAX - 1) if p.plain else (INT64_MIN, INT64_MAX, 2**31 - 1, -(2**31))
    step = p.pick(1, 1, 1, 2, -1, -2, 3, *far[: 4 * p.maybe(0.1)])
    start, stop = sizes(p, 1, 0, 1, -1, -2, p.pick(*far)), sizes(p, 1, -1, 2, 1000, *far)
    return p.node("Slice", x, start, stop, p.constant([p.axis(x)]), p.constant([step]))


@move()
def split(p, x):
    first, second = p.node("Split", x, axis=p.axis(x), num_outputs=2, outputs=2)
    p.tensors.append(first)
    return second


@move(2, plain=True)
def pad(p, x):
    mode = p.pick("constant", "edge") if p.plain else p.pick("constant", "constant", "edge", "reflect", "wrap")
    return p.node("Pad", x, sizes(p, 2, 0, 1, 2, -1), p.weights((), x.dtype), p.constant([p.axis(x)]), mode=mode)


@move(plain=True)
def triangle(p, x):
    return p.node("Trilu", x, scalar(p, sizes(p, 1, 0, 1, -1)), upper=p.pick(0, 1))


@move(2, plain=True)
def gather(p, x):
    axis = p.axis(x)
    if p.maybe():
        return p.node("Gather", x, p.constant(p.pick(0, -1, [0, -1, 0], [[0], [-1]])), axis=axis)
    shapes = p.input([p.dimension() for _ in range(p.pick(0, 1, 1, 2))], np.int8).arrays
    return p.node("Gather", x, indices(p, [array.shape for array in shapes], x.dimensions[axis]), axis=axis)


@move(2)
def along_axis(p, x):
    axis = p.axis(x)
    dimensions = x.dimensions
    dimensions[axis] = p.dimension()
    updates = p.input(dimensions, x.dtype)
    positions = indices(p, [array.shape for array in updates.arrays], x.dimensions[axis])
    if p.maybe():
        return p.node("GatherElements", x, positions, axis=axis)
    return p.node("ScatterElements", x, positions, updates, axis=axis, reduction=p.pick("add", "max", "min"))


@move()
def by_rows(p, x):
    expect(x.rank)
    rows = p.dimension()
    positions = cast(p, indices(p, [(count, 1) for count in rows], x.dimensions[0]), np.int64)
    if p.maybe():
        return p.node("GatherND", x, positions)
    return p.node(
        "ScatterND", x, positions, p.input([rows, *x.dimensions[1:]], x.dtype), reduction=p.pick("add", "max")
    )


@move(5, plain=True)
def reduce(p, x):
    kinds = ["Sum", "Sum", "Max", "Min", "L1"]
    if not p.plain:
        kinds += ["Mean", "Mean", "SumSquare", *["L2", "LogSumExp"] * (x.dtype in dtypes.FLOATS)]
        kinds += ["Prod"] * (x.dtype in dtypes.INTEGERS or (x.dtype == dtypes.FLOAT32 and x.arrays[-1].size < 12))
    axes = {p.axis(x) % x.rank for _ in range(p.pick(1, 1, 2, 3))}
    return p.node("Reduce" + p.pick(*kinds), x, p.constant(sorted(axes)), keepdims=p.pick(0, 1, 1))


@move(plain=True)
def accumulate(p, x):
    return p.node("CumSum", x, p.constant(p.axis(x)), reverse=p.pick(0, 1), exclusive=p.pick(0, 1))


@move(plain=True)
def find_extreme(p, x):
    kind = p.pick("ArgMax", "ArgMin")
    return as_data(p, p.node(kind, x, axis=p.axis(x), keepdims=p.pick(0, 1), select_last_index=p.pick(0, 1)))


@move()
def order(p, x):
    elements, positions = p.node("TopK", x, sizes(p, 1, 0, 1, 1, 2), axis=p.axis(x), largest=p.pick(0, 1), outputs=2)
    return p.pick(elements, positions)


@move(plain=True)
def non_zero(p, x):
    expect(x.rank)
    return as_data(p, p.node("NonZero", x))


@move()
def select_by_data(p, x):
    if p.maybe(0.3):
        return p.node("Unique", x)
    axis = p.axis(x)
    return p.node("Compress", x, p.input([x.dimensions[axis]], bool), axis=axis)


@move()
def one_hot(p, x):
    return p.node(
        "OneHot", cast(p, x, np.int64), p.constant(p.pick(1, 5)), p.weights((2,), np.float32), axis=p.pick(0, -1)
    )


def _body(text):
    return onnx.parser.parse_graph(text)


@move()
def branch(p, x):
    condition = p.input([], bool) if p.maybe() else p.node("Less", size(p), p.constant([3]))
    expect(x.rank)
    other = p.pick(f"Abs({x.name})", f"Concat<axis = 0>({x.name}, {x.name})", f"Identity({x.name})")
    first, second = _body(f"yes () => (a) {{ a = Neg({x.name}) }}"), _body(f"no () => (b) {{ b = {other} }}")
    return p.node("If", condition, captured=[x], then_branch=first, else_branch=second)


@move()
def loop(p, x):
    other = partner(p, x)
    steps = f"t = {p.pick('Max', 'Min')}(carried, {other.name})  next = Neg(t)  again = Identity(going)"
    body = _body(f"trip (i, going, carried) => (again, next) {{ {steps} }}")
    trips = scalar(p, sizes(p, 1, 0, 1, 3))
    expect(trips.satisfies(lambda array: array < 20))
    return p.node("Loop", trips, None, x, captured=[other], body=body)


@move()
def scan(p, x):
    expect(x.rank and all(x.dimensions[0]))
    body = _body("trip (state, row) => (next, out) { next = Max(state, row)  out = Neg(next) }")
    return p.pick(*p.node("Scan", p.input(x.dimensions[1:], x.dtype), x, body=body, num_scan_inputs=1, outputs=2))
