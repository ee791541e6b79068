"""Operators on Tensors, under the names of the Python array API standard. They run at once, or are traced by `jit`.

They also take NumPy arrays, nested lists and numbers, and mix dtypes as NumPy does. Those that make a tensor from
nothing take `device`.
"""

from math import e, inf, nan, pi

from mindrt.frontends.python import control, elementwise, indexing, reductions, shaping
from mindrt.frontends.python.control import *
from mindrt.frontends.python.elementwise import *
from mindrt.frontends.python.indexing import *
from mindrt.frontends.python.indexing import subscript as _subscript  # noqa: F401 (it is Tensor's `__getitem__`)
from mindrt.frontends.python.reductions import *
from mindrt.frontends.python.shaping import *
from mindrt.ir import dtypes as _dtypes

bool = _dtypes.BOOL
int8, int16, int32, int64 = _dtypes.INT8, _dtypes.INT16, _dtypes.INT32, _dtypes.INT64
uint8, uint16, uint32, uint64 = _dtypes.UINT8, _dtypes.UINT16, _dtypes.UINT32, _dtypes.UINT64
float16, bfloat16, float32, float64 = _dtypes.FLOAT16, _dtypes.BFLOAT16, _dtypes.FLOAT32, _dtypes.FLOAT64
newaxis = None

__all__ = [
    "bfloat16", "bool", "e", "float16", "float32", "float64", "inf", "int8", "int16", "int32", "int64", "nan",
    "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip
__all__ += control.__all__
__all__ += elementwise.__all__
__all__ += indexing.__all__
__all__ += reductions.__all__
__all__ += shaping.__all__
