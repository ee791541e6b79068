"""A thin layer over LLVM IR, with which a generator reads like the loop that it emits.

```py
total = k.variable(k.constant(0, FLOAT32.times(8)))
with k.loop(0, depth) as i:
    total += left[i] * (right + i * 8).load(8)
```
"""

from mindrt_cpu.native.codegen.code import Code, Routine
from mindrt_cpu.native.codegen.pointers import CACHE_LINE, Pointer, first_lanes, is_number
from mindrt_cpu.native.codegen.types import (
    BFLOAT16,
    BFLOAT16_PAIR,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    TYPES,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    Kind,
    Type,
)
from mindrt_cpu.native.codegen.values import (
    Index,
    Operand,
    Value,
    Variable,
    alike,
    ceil_divide,
    clamp,
    intrinsic,
    joined,
    maximum,
    minimum,
    multiply_add,
    select,
    vector_of,
)

__all__ = [
    "BFLOAT16", "BFLOAT16_PAIR", "BOOL", "CACHE_LINE", "FLOAT16", "FLOAT32", "FLOAT64", "INT8", "INT16", "INT32",
    "INT64", "TYPES", "UINT8", "UINT16", "UINT32", "UINT64", "Code", "Index", "Kind", "Operand", "Pointer", "Routine",
    "Type", "Value", "Variable", "alike", "ceil_divide", "clamp", "first_lanes", "intrinsic", "is_number", "joined",
    "maximum", "minimum", "multiply_add", "select", "vector_of",
]  # fmt: skip
