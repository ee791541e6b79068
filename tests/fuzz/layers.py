"""Moves that add the layers of neural networks, whole or in the decomposed forms that rewrites look for."""

import numpy as np

from mindrt.backend import dtypes
from tests.fuzz.moves import ONES, cast, floating, move, partner, sizes
from tests.fuzz.programs import RUNS, expect

CHANNELS = (1, 2, 3, 4, 8, 16, 17, 32)


def fixed(size):
    return (size,) * RUNS


def with_channels(p, x, rank, axis):
    """`x` if it has that rank and a fixed size on that axis, and else a new input that has."""
    if x.rank == rank and len(set(x.dimensions[axis])) == 1 and x.fixed(axis):
        return floating(p, x)
    expect(len(p.steps) < 3 or p.maybe(0.3))
    dimensions = [p.dimension() for _ in range(rank)]
    dimensions[axis] = fixed(p.pick(*CHANNELS))
    return p.input(dimensions, x.dtype if x.dtype in dtypes.FLOATS else np.float32)


def image(p, x):
    return with_channels(p, x, x.rank if x.rank > 2 else p.pick(3, 4, 4, 4), 1)


def window(p, x):
    space = range(x.rank - 2)
    side = p.pick(1, 2, 3, 3)
    kernel = [p.pick(side, side, side, 1, 5) for _ in space]
    strides = [p.pick(1, 1, 1, 2, 3) for _ in space]
    pads = [p.pick(size // 2, size // 2, size - 1, 0) for size in kernel * 2]
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}


@move(4, plain=True)
def product(p, x):
    expect(x.rank)
    if p.maybe():
        return p.node("MatMul", x, p.weights((x.fixed(-1), p.pick(1, 4, 17, 64)), x.dtype))
    if p.maybe(0.3) and x.rank > 1:
        return p.node("MatMul", x, p.node("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    batch = [p.pick(sizes, ONES) for sizes in x.dimensions[p.pick(0, 1) : -2]]
    return p.node("MatMul", x, p.input([*batch, x.dimensions[-1], p.dimension()], x.dtype))


@move()
def siblings(p, x):
    x = floating(p, x)
    first, second = (p.node("MatMul", x, p.weights((x.fixed(-1), 8), x.dtype)) for _ in range(2))
    return p.node(p.pick("Mul", "Add"), p.node(p.pick("Sigmoid", "Identity"), first), second)


@move()
def general_product(p, x):
    x = with_channels(p, x, 2, 1)
    columns = p.pick(*CHANNELS)
    weights, bias = p.weights((columns, x.fixed(1)), x.dtype), p.weights((columns,), x.dtype)
    return p.node("Gemm", x, weights, p.pick(bias, None), transB=1, alpha=p.pick(1.0, 0.5), beta=p.pick(1.0, 2.0))


@move()
def einsum(p, x):
    letters = "abcde"[: x.rank]
    chosen = p.chance.sample(range(x.rank), min(x.rank, 2))
    other = p.input([*(x.dimensions[axis] for axis in chosen), p.dimension()], x.dtype)
    kept = "".join(p.chance.sample(letters + "z", p.chance.randint(0, x.rank)))
    # Where an axis is summed before the product, infinities of both signs meet in another order.
    expect(x.satisfies(np.isfinite) and other.satisfies(np.isfinite))
    return p.node("Einsum", x, other, equation=f"{letters},{''.join(letters[axis] for axis in chosen)}z->{kept}")


@move(4)
def convolution(p, x):
    x = image(p, x)
    channels = x.fixed(1)
    groups = p.pick(1, 1, channels, 2 if channels % 2 == 0 else 1)
    filters = groups * (p.pick(*CHANNELS) if groups < 3 else p.pick(1, 1, 2))
    attributes = {**window(p, x), "group": groups, "dilations": [p.pick(1, 1, 1, 2)] * (x.rank - 2)}
    if p.maybe(0.15):
        x = p.node("Pad", x, p.constant([1, p.pick(0, 1)]), None, p.constant([-1]))
    transposed = p.maybe(0.2)
    shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    weights = p.weights((*shape, *attributes["kernel_shape"]), x.dtype)
    if p.maybe(0.15):
        weights = p.given(weights.arrays)
    bias = p.pick(None, p.weights((filters,), x.dtype))
    result = p.node("ConvTranspose" if transposed else "Conv", x, weights, bias, **attributes)
    return batch_norm(p, result) if p.maybe(0.3) else result


@move()
def batch_norm(p, x):
    x = image(p, x)
    scale, bias, mean = (p.weights((x.fixed(1),), x.dtype) for _ in range(3))
    return p.node(
        "BatchNormalization", x, scale, bias, mean, p.constant(p.numbers.uniform(0.5, 2, x.fixed(1)), x.dtype)
    )


@move(2)
def pool(p, x):
    x = image(p, x)
    kind = p.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool")
    if kind.startswith("Global"):
        return p.node(kind, x)
    counting = {"count_include_pad": p.pick(0, 1)} if kind == "AveragePool" else {}
    return p.node(kind, x, **window(p, x), ceil_mode=p.pick(0, 1), **counting)


@move()
def resize(p, x):
    x = image(p, x)
    mode = p.pick("nearest", "linear", "cubic")
    coordinates = p.pick("half_pixel", "asymmetric", "align_corners")
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": list(range(2, x.rank))}
    if p.maybe():
        # An axis that is known at load to keep its size is copied. Weighed with zeros, an infinity gives NaN.
        expect(mode == "nearest" or x.satisfies(np.isfinite))
        return p.node("Resize", x, None, None, sizes(p, x.rank - 2, 1, 4, 7), **attributes)
    scales = p.constant([p.pick(2, 2, 0.5, 1.5, 1) for _ in range(x.rank - 2)], np.float32)
    return p.node("Resize", x, None, scales, **attributes)


@move()
def rearrange_pixels(p, x):
    x = with_channels(p, x, 4, 1)
    if p.maybe():
        return p.node("DepthToSpace", x, blocksize=2, mode=p.pick("DCR", "CRD"))
    grid = p.input([x.dimensions[0], p.dimension(), fixed(3), fixed(2)], x.dtype, ordinary=True)
    return p.node("GridSample", x, grid, padding_mode=p.pick("zeros", "border", "reflection"))


@move(2)
def softmax(p, x):
    x = floating(p, x)
    axis = p.pick(-1, p.axis(x))
    if p.maybe(0.7):
        return p.node(p.pick("Softmax", "Softmax", "LogSoftmax", "Hardmax"), x, axis=axis)
    raised = p.node("Exp", p.node("Sub", x, p.node("ReduceMax", x, p.constant([axis]))))
    return p.node("Div", raised, p.node("ReduceSum", raised, p.constant([axis])))


@move(2)
def normalise(p, x):
    x = floating(p, x)
    scale, bias = (p.input(x.dimensions[-1:], x.dtype, ordinary=True) for _ in range(2))
    if p.maybe(0.3):
        return p.node("LayerNormalization", x, scale, p.pick(bias, None))
    if p.maybe(0.3):
        return p.node("RMSNormalization", x, scale)
    axes = p.constant([p.pick(-1, p.axis(x))])
    centred = p.node("Sub", x, p.node("ReduceMean", x, axes)) if p.maybe() else x
    variance = p.node("ReduceMean", p.node("Pow", centred, p.constant(2, x.dtype)), axes)
    result = p.node("Div", centred, p.node("Sqrt", p.node("Add", variance, p.constant(0.01, x.dtype))))
    return p.node("Mul", result, p.pick(scale, partner(p, x))) if p.maybe() else result


@move()
def normalise_channels(p, x):
    x = image(p, x)
    scale, bias = (p.weights((x.fixed(1),), x.dtype) for _ in range(2))
    if p.maybe(0.2):
        return p.node("LRN", x, size=3)
    if p.maybe():
        return p.node("InstanceNormalization", x, scale, bias)
    return p.node("GroupNormalization", x, scale, bias, num_groups=p.pick(1, 2))


@move()
def gate(p, x):
    x = floating(p, x)
    one = p.constant(1, x.dtype)
    if p.maybe():
        return p.node("Div", p.pick(x, one), p.node("Add", p.node("Exp", p.node("Neg", x)), one))
    share = p.node("Add", p.node("Erf", p.node("Div", x, p.constant(2**0.5, x.dtype))), one)
    return p.node("Mul", p.node("Mul", x, share), p.constant(0.5, x.dtype))


@move(2)
def attention(p, x):
    whole = p.maybe()
    query = with_channels(p, x, 4 if whole else p.pick(2, 3, 4), -1)
    *batch, queries, depth = query.dimensions
    keys = p.pick(queries, p.dimension())
    if whole and p.maybe(0.3):
        batch[1] = ONES
    key, value = (p.input([*batch, keys, width], query.dtype) for width in (depth, p.pick(depth, fixed(5))))
    mask = p.input([p.pick(queries, ONES), keys], p.pick(bool, query.dtype), ordinary=True) if p.maybe() else None
    causal = whole and p.maybe(0.4)
    # The manual lists how a hidden key differs if it is not finite.
    expect(not (mask or causal) or all(part.satisfies(np.isfinite) for part in (query, key, value)))
    # It also says that a weight below 1e-37 becomes 0, which makes a NaN of an infinite value.
    expect(value.satisfies(np.isfinite) or all(part.satisfies(lambda array: abs(array) < 4) for part in (query, key)))
    if whole:
        return p.node("Attention", query, key, value, mask, is_causal=int(causal))
    turned = p.node("Transpose", key, perm=[*range(key.rank - 2), key.rank - 1, key.rank - 2])
    scores = p.node(p.pick("Mul", "Div"), p.node("MatMul", query, turned), p.constant(p.pick(0.25, 2), query.dtype))
    if mask and mask.dtype == dtypes.BOOL:
        scores = p.node("Where", mask, scores, p.constant(-np.inf, query.dtype))
    elif mask:
        scores = p.node("Add", scores, mask)
    return p.node("MatMul", p.node("Softmax", scores), value)


@move()
def recurrent(p, x):
    x = with_channels(p, x, 3, 2)
    kind, gates = p.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction = p.pick("forward", "reverse", "bidirectional")
    count, hidden = 1 + (direction == "bidirectional"), p.pick(1, 4, 17)
    shapes = [(count, gates * hidden, x.fixed(2)), (count, gates * hidden, hidden), (count, 2 * gates * hidden)]
    # Small weights keep the recurrence from magnifying a rounding at every step.
    weights = [p.constant(p.numbers.uniform(-1, 1, shape) / hidden, x.dtype) for shape in shapes]
    lengths = p.given([p.numbers.integers(0, len(array) + 1, array.shape[1], np.int32) for array in x.arrays])
    results = p.node(kind, x, *weights, p.pick(None, lengths), hidden_size=hidden, direction=direction, outputs=2)
    return p.pick(*results)


def _quantised(p, x):
    expect(x.satisfies(np.isfinite))
    scale = p.constant(p.pick(0.05, 0.25), np.float32)
    zero = p.pick(p.constant(p.pick(0, 128, 7), np.uint8), p.constant(p.pick(0, -3), np.int8))
    return p.node("QuantizeLinear", cast(p, x, np.float32), scale, zero), scale, zero


@move(2)
def quantised(p, x):
    convolves = p.maybe(0.3)
    x = image(p, x) if convolves else x
    codes, scale, zero = _quantised(p, x)
    if p.maybe(0.25):
        return _quantised(p, p.node(p.pick("Sigmoid", "Tanh"), p.node("DequantizeLinear", codes, scale, zero)))[0]
    attributes = window(p, x) if convolves else {}
    count = p.pick(*CHANNELS)
    shape = (count, x.fixed(1), *attributes["kernel_shape"]) if convolves else (x.fixed(-1), count)
    weights = p.constant(p.numbers.integers(-128, 128, shape), np.int8)
    kind = "Conv" if convolves else "MatMul"
    if p.maybe():
        return p.node(f"{kind}Integer", codes, weights, zero, p.constant(p.pick(0, 3), np.int8), **attributes)
    real_weights = p.node("DequantizeLinear", weights, p.constant(0.01, np.float32))
    return p.node(kind, p.node("DequantizeLinear", codes, scale, zero), real_weights, **attributes)


@move()
def spectrum(p, x):
    expect(x.rank and x.dtype == dtypes.FLOAT32 and x.satisfies(np.isfinite))
    return p.node("DFT", p.node("Unsqueeze", x, p.constant([-1])), onesided=p.pick(0, 1))


@move()
def suppress(p, x):
    expect(x.rank == 3 and x.dtype == dtypes.FLOAT32)
    # Whole corners and this threshold leave no overlap within a rounding of it.
    corners = [p.numbers.integers(0, 8, (len(array), array.shape[2], 4)).astype(np.float32) for array in x.arrays]
    return p.node("NonMaxSuppression", p.given(corners), x, p.constant([3]), p.constant([0.4321], np.float32))
