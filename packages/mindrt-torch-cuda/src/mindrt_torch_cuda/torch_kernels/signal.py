"""The Fourier transform, through cuFFT."""

import torch
from torch import Tensor

from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import widened
from mindrt_torch_cuda.torch_kernels.table import kernel


@kernel(op.fourier_transform)
def fourier_transform(x: Tensor, *, inverse: bool) -> Tensor:
    signals = torch.complex(*widened(x).unbind(-1))
    return torch.view_as_real((torch.fft.ifft if inverse else torch.fft.fft)(signals)).to(x.dtype)
