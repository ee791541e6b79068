"""The table of NumPy kernels, and what is done around every one of them."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from mindrt.backend import (
    Array,
    Arrays,
    Declined,
    FunctionKernel,
    KernelTable,
    Launch,
    Node,
    Operator,
    RunControl,
    Sizes,
    dtypes,
)

Function: TypeAlias = Callable[..., Array | np.generic | tuple[Array, ...]]
FunctionT = TypeVar("FunctionT", bound=Function)

_STOPPABLE: set[Operator] = set()


class _StoppableKernel(FunctionKernel):
    """Its function loops in Python, and so is given the run's `control` to check."""

    def resize(self, sizes: Sizes) -> Launch:
        call = self.bind(sizes)

        def launch(inputs: Arrays, outputs: Arrays, workspaces: Arrays, control: RunControl) -> Arrays:
            result = call(*inputs, control=control)
            return result if isinstance(result, tuple) else (result,)

        return launch


class _NumpyTable(KernelTable):
    def kernel(self, node: Node) -> FunctionKernel | Declined:
        found = super().kernel(node)
        if isinstance(found, Declined) or node.operator not in _STOPPABLE:
            return found
        return _StoppableKernel(node, found.function, found.name)


NUMPY_KERNELS = _NumpyTable("numpy")


def kernel(operator: Operator, *, widen: bool = False, stoppable: bool = False) -> Callable[[FunctionT], FunctionT]:
    """Make a function the kernel of `operator`. Under `widen` it is given, and returns, float32 for 16-bit floats."""
    if stoppable:
        _STOPPABLE.add(operator)

    def register(function: FunctionT) -> FunctionT:
        NUMPY_KERNELS.register(operator)(_quiet(_in_float32(function) if widen else function))
        return function

    return register


def _quiet(function: Function) -> Function:
    # An infinity or a NaN is a result like any other, and NumPy gives a scalar where an array of rank 0 is due.
    @np.errstate(all="ignore")
    def run(*inputs: Array, **attributes: object) -> Array | tuple[Array, ...]:
        result = function(*inputs, **attributes)
        return result if isinstance(result, tuple) else _as_array(result)

    return run


def _as_array(result: object) -> Array:
    return np.asarray(result, dtypes.STRING if isinstance(result, str) else None)


def _in_float32(function: Function) -> Function:
    def run(*inputs: Array, **attributes: object) -> Array | np.generic | tuple[Array, ...]:
        half = inputs[0].dtype
        if half not in dtypes.HALVES:
            return function(*inputs, **attributes)

        def narrowed(result: Array | np.generic) -> Array:
            return np.asarray(result, half if result.dtype == dtypes.FLOAT32 else None)

        result = function(*(x.astype(np.float32) if x.dtype == half else x for x in inputs), **attributes)
        return tuple(map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)

    return run
