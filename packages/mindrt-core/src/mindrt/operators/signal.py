"""The Fourier transform. A complex tensor is a real one whose last axis holds the real and the imaginary part."""

from mindrt.ir import Dim, Value, ValueType, constant, dims, dtypes, operator, require
from mindrt.operators.elementwise import multiply
from mindrt.operators.movement import concat, expand_dims, narrow, pad
from mindrt.operators.rules import common_dtype, with_size


@operator()
def fourier_transform(x: Value, *, inverse: bool = False) -> ValueType:
    """The discrete transform of complex signals, [..., length, 2]. The inverse one divides by the length.

    The last axis holds the real and the imaginary part. It takes floats, and any length, not only a power of two.
    """
    require(x.rank >= 2 and dims.equal(x.shape[-1], 2), "expected [..., length, 2], not {}", x.type)
    return ValueType(common_dtype(x, among=dtypes.FLOATS), x.shape)


@operator()
def real_fourier_transform(x: Value) -> ValueType:
    """The first half of the spectra of real signals: from [..., length] to [..., length // 2 + 1, 2].

    It takes floats, and any length above 0.
    """
    require(x.rank >= 1 and dims.less(0, x.shape[-1]), "expected [..., length], not {}", x.type)
    return ValueType(common_dtype(x, among=dtypes.FLOATS), (*x.shape[:-1], x.shape[-1] // 2 + 1, 2))


@real_fourier_transform.decomposes
def _(x: Value) -> Value:
    spectrum = fourier_transform(fit_axis(expand_dims(x, x.rank), x.rank, 2))
    return narrow(spectrum, x.rank - 1, 0, x.shape[-1] // 2 + 1)


def fit_axis(x: Value, axis: int, size: Dim) -> Value:
    """`x` cut, or lengthened with zeros, to `size` along one axis."""
    missing, nothing = dims.maximum(size - x.shape[axis], 0), (0,) * x.rank
    longer = x if missing == 0 else pad(x, 0, before=nothing, after=with_size(nothing, axis, missing))
    return narrow(longer, axis, 0, size)


def whole_spectrum(half: Value, length: Dim) -> Value:
    """The spectrum of a real signal of `length`, from its first half: the rest is the mirrored conjugate."""
    axis, mirrored = half.rank - 2, (length - 1) // 2
    half = fit_axis(half, axis, length // 2 + 1)
    return concat(half, multiply(narrow(half, axis, mirrored, mirrored, -1), constant([1, -1], half.dtype)), axis=axis)
