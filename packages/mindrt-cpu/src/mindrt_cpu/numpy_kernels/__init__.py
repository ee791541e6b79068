"""A NumPy kernel for every primitive operator: the complete, readable base under the native kernels."""

from importlib import import_module

from mindrt_cpu.numpy_kernels.table import NUMPY_KERNELS

for _family in ("elementwise", "indexing", "linear", "movement", "reductions", "windows"):
    import_module(f"{__name__}.{_family}")

__all__ = ["NUMPY_KERNELS"]
