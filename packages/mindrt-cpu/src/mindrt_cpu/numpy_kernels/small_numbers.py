"""The kernel that converts to and from the numbers of 8 bits or fewer, which ml_dtypes has taught NumPy."""

from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.elementwise import convert
from mindrt_cpu.numpy_kernels.table import kernel

kernel(op.convert_small)(convert)
