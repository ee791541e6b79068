"""The Fourier transform."""

import numpy as np

from mindrt.backend import Array
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.table import kernel


@kernel(op.fourier_transform, widen=True)
def fourier_transform(x: Array, *, inverse: bool) -> Array:
    if x.size == 0:
        return x.copy()
    signals = np.ascontiguousarray(x).view(np.result_type(x, np.complex64))
    spectra = (np.fft.ifft if inverse else np.fft.fft)(signals, axis=-2)
    return np.ascontiguousarray(spectra).view(x.dtype)
