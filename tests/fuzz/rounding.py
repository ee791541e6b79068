"""Decides whether a result differs from the reference by no more than rounding can explain.

No fixed tolerance does that: one last bit may tip a comparison or be all that a cancellation leaves. So the reference
is run again and again with each node's rounding drawn at random, and an element has to lie near the range of its own
samples. An element that no rounding reaches must be equal.
"""

import ml_dtypes
import numpy as np

from mindrt import MindrtError
from mindrt.backend import dtypes

MOST_SAMPLES = 200
_NOISE = {dtypes.FLOAT64: 2.0**-50, dtypes.FLOAT32: 2.0**-21, dtypes.FLOAT16: 2.0**-10, dtypes.BFLOAT16: 2.0**-7}
"""Four units in the last place, and one for 16-bit floats, whose kernels work in float32."""
_LONG_SUM = 8
"""How much more noise a sum may gather in its own precision."""

_MOVING = {
    "Cast", "Compress", "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "If", "Neg", "OneHot", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu",
    "Unsqueeze", "Where", "Abs", "Floor", "Ceil", "Round",
}  # fmt: skip
"""Exact, down to the sign of a zero."""
_CHOOSING = {
    "ArgMax", "ArgMin", "Clip", "Equal", "GlobalMaxPool", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "IsNaN",
    "Less", "LessOrEqual", "Loop", "Max", "MaxPool", "Min", "NonMaxSuppression", "NonZero", "ReduceMax", "ReduceMin",
    "Relu", "Scan", "Shape", "Sign", "TopK", "Unique",
}  # fmt: skip
"""Exact, but either zero may be chosen."""
_SINGLE_STEP = {
    "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "DequantizeLinear", "Div", "Erf", "Exp",
    "LeakyRelu", "Log", "Mod", "Mul", "PRelu", "Pow", "Reciprocal", "Sigmoid", "Sin", "Sinh", "Softsign", "Sqrt", "Sub",
    "Tan", "Tanh",
}  # fmt: skip
"""Each element is right to its own last bits. Any other operator is only right for operands that are as near."""
_WITHOUT_CANCELLATION = {"Softmax", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare", "QuantizeLinear"}
"""Among those others, the ones whose small results do not suffer from the rounding of large ones."""


@np.errstate(all="ignore")
def unexplained(steps, output, run, result):
    """A mask of the wrong elements of `result`. Where rounding decides even the shape, none can be called wrong."""
    expected = output.arrays[run]
    random = np.random.default_rng(0)
    envelope = _Envelope(expected)
    wrong = ~_same(result, expected) if result.shape == expected.shape else np.True_
    for _ in range(MOST_SAMPLES):
        if not wrong.any():
            break
        sample = _sample(steps, output, run, random)
        if sample is None or sample.shape != expected.shape:
            return np.False_
        envelope.add(sample)
        if result.shape == expected.shape:
            wrong &= ~envelope.holds(result)
    return wrong


def _same(first, second):
    return np.asarray((first == second) | ((first != first) & (second != second)))


class _Envelope:
    def __init__(self, expected):
        self.expected = expected
        self.low = self.high = expected.astype(np.float64)
        self.unstable = np.zeros(expected.shape, bool)
        """Where rounding changes an integer, or whether a float is finite."""

    def add(self, sample):
        wide = sample.astype(np.float64)
        smooth = np.isfinite(wide) & np.isfinite(self.low) & (sample.dtype in dtypes.FLOATS)
        self.unstable |= ~smooth & ~_same(sample, self.expected)
        self.low = np.minimum(self.low, wide)
        self.high = np.maximum(self.high, wide)

    def holds(self, result):
        if result.dtype not in dtypes.FLOATS:
            return self.unstable
        width, wide = self.high - self.low, result.astype(np.float64)
        return self.unstable | ((self.low - width <= wide) & (wide <= self.high + width))


def _sample(steps, output, run, random):
    """`output` under one draw of the roundings, or None if that makes a node invalid."""
    known = {}
    for step in steps:
        kind = step.node.op_type
        is_composite = kind not in _MOVING and kind not in _CHOOSING and kind not in _SINGLE_STEP
        feeds = {x.name: known.get(x, x.arrays[run]) for x in step.fed}
        if is_composite:
            feeds = {name: _shaken(array, random) for name, array in feeds.items()}
        try:
            results = step.alone.run(feeds)
        except MindrtError:
            return None
        for tensor, array in zip(step.results, results.values(), strict=True):
            if is_composite:
                scale = 0 if kind in _WITHOUT_CANCELLATION else max(map(_magnitude, (array, *feeds.values())))
                array = _shaken(array, random, scale, 1 if array.dtype in dtypes.HALVES else _LONG_SUM)
            elif kind not in _MOVING:
                array = _shaken(array, random, times=kind in _SINGLE_STEP)
            known[tensor] = array
    return known[output]


def _magnitude(array):
    wide = np.abs(array.astype(np.float64))
    return wide[np.isfinite(wide)].max(initial=0) if array.dtype in dtypes.FLOATS else 0


def _shaken(array, random, scale=0, times=1):
    """Each finite float with an error relative to itself or to `scale`, and each zero with either sign."""
    if array.dtype not in dtypes.FLOATS:
        return array
    wide = array.astype(np.float64)
    draws = random.uniform(-1, 1, array.shape)
    error = times * _NOISE[array.dtype] * np.maximum(abs(wide), scale)
    # Below the normal numbers the steps get no finer.
    error = np.maximum(error, times * (wide != 0) * float(ml_dtypes.finfo(array.dtype).smallest_subnormal))
    # What has cancelled to below its error may as well have come to nothing, and be a later node's pole.
    shaken = np.where((abs(wide) < error) & (abs(draws) < 0.1), 0, wide + draws * error)
    shaken = np.where(shaken == 0, np.copysign(0, draws), shaken)
    return np.where(np.isfinite(wide), shaken, wide).astype(array.dtype)
