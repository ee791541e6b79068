"""Fourier transforms, their windows, and the mel scale."""

import math
from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import as_scalar, dim_of
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Dim, DType, Value, constant, contents, dims, dtypes, require

_FLOAT64 = dtypes.FLOAT64


def _complex(x: Value) -> Value:
    """`x`, whose last axis has a real part and perhaps an imaginary one, with both."""
    parts = x.shape[-1] if x.rank >= 2 else 0
    require(
        dims.either(dims.equal(parts, 1), dims.equal(parts, 2)), "the last axis of {} must have 1 or 2 parts", x.type
    )
    return op.fit_axis(x, x.rank - 1, 2)


def _transform(x: Value, length: Dim, inverse: bool, onesided: bool) -> Value:
    """Along the last axis but one. `onesided` means that the input, or the result if `inverse`, is real."""
    axis = x.rank - 2
    require(dims.less(0, length), "the length of a transform must be positive")
    if onesided and not inverse and x.shape[-1] == 1:
        return op.real_fourier_transform(op.fit_axis(op.squeeze(x, -1), axis, length))
    x = _complex(x)
    if inverse and onesided:
        return op.narrow(op.fourier_transform(op.whole_spectrum(x, length), inverse=True), axis + 1, 0, 1)
    spectrum = op.fourier_transform(op.fit_axis(x, axis, length), inverse=inverse)
    return op.narrow(spectrum, axis, 0, length // 2 + 1) if onesided else spectrum


@converter("DFT", since=17)
def fourier_transform_along(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: bool = False, onesided: bool = False
) -> Value:
    axis = op.positive_axis(axis, x.rank)
    require(axis != x.rank - 1, "the last axis of {} holds the parts of complex numbers, and is no signal", x.type)
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    signals = op.move_axis(x, axis, -2)
    return op.move_axis(_transform(signals, dim_of(length) if length else usual, inverse, onesided), -2, axis)


@converter("DFT", since=20)
def fourier_transform(
    x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: bool = False, onesided: bool = False
) -> Value:
    if axis:
        op.common_dtype(axis, among=dtypes.INTEGERS)
        require(dims.equal(axis.type.size, 1), "the axis must be a scalar, not {}", axis.type)
    chosen = contents(axis).item() if axis else -2
    return fourier_transform_along(x, length, axis=chosen, inverse=inverse, onesided=onesided)


@converter("STFT", since=17)
def short_time_transform(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: bool = True
) -> Value:
    # Torch's exporter leaves out the axis of parts.
    signal = op.expand_dims(signal, 2) if signal.rank == 2 else signal
    require(signal.rank == 3, "the signal must be [batch, length, parts], not {}", signal.type)
    size, hop = dim_of(length) if length else window.type.size if window else signal.shape[1], dim_of(step)
    require(dims.less(0, hop), "the step between frames must be positive")
    require(dims.less_equal(size, signal.shape[1]), "{} is shorter than one frame", signal.type)
    starts = op.expand_dims(op.arange(0, (signal.shape[1] - size) // hop + 1, hop), 1)
    frames = op.take(signal, op.add(starts, op.iota(size=size)), axis=1)
    if window:
        frames = op.multiply(frames, op.reshape(window, shape=(size, 1)))
    return _transform(frames, size, False, onesided)


def _cosine_window(size: Value, coefficients: Sequence[float], periodic: bool, dtype: DType) -> Value:
    count = dim_of(size)
    turn = op.divide(math.tau, op.scalar_of(count if periodic else count - 1, _FLOAT64))
    angles = op.multiply(op.cast(op.iota(size=count), _FLOAT64), turn)
    total = constant(coefficients[0])
    for order, coefficient in enumerate(coefficients[1:], 1):
        total = op.add(total, op.multiply(op.cos(op.multiply(angles, order)), coefficient))
    return op.cast(total, dtype)


@converter("HannWindow", since=17)
def hann_window(size: Value, *, output_datatype: DType = dtypes.FLOAT32, periodic: bool = True) -> Value:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@converter("BlackmanWindow", since=17)
def blackman_window(size: Value, *, output_datatype: DType = dtypes.FLOAT32, periodic: bool = True) -> Value:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@converter("HammingWindow", since=17)
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = dtypes.FLOAT32,
    periodic: bool = True,
    opset: int,
) -> Value:
    return _cosine_window(size, (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46), periodic, output_datatype)


@converter("MelWeightMatrix", since=17)
def mel_weights(
    bands: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: DType = dtypes.FLOAT32
) -> Value:
    """A triangle for each band, whose corners are evenly spaced in mels and then rounded down to whole bins."""
    count, size = dim_of(bands), dim_of(length)
    rate, lowest, highest = (op.cast(as_scalar(each), _FLOAT64) for each in (rate, lowest, highest))
    low, high = (op.log1p(op.divide(hertz, 700)) for hertz in (lowest, highest))
    step = op.divide(op.subtract(high, low), op.scalar_of(count + 2, _FLOAT64))
    hertz = op.multiply(op.expm1(op.add(op.multiply(op.cast(op.iota(size=count + 2), _FLOAT64), step), low)), 700)
    corners = op.floor(op.divide(op.multiply(hertz, op.scalar_of(size + 1, _FLOAT64)), rate))
    left, centre, right = (op.narrow(corners, 0, start, count) for start in range(3))
    bins = op.expand_dims(op.cast(op.iota(size=size // 2 + 1), _FLOAT64), 1)
    foot = op.where(op.less(bins, centre), left, right)
    slope = op.relu(op.divide(op.subtract(bins, foot), op.subtract(centre, foot)))
    return op.cast(op.where(op.equal(bins, centre), 1, op.where(op.equal(centre, foot), 0, slope)), output_datatype)
