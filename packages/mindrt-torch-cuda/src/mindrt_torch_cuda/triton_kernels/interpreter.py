"""Runs sources on host tensors in Triton's interpreter: far too slowly for anything but checking them.

`TRITON_INTERPRET=1` would do so for the whole process, and would lack CUDA's library of functions.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import numpy as np
from torch import Tensor
from triton import language
from triton.runtime.interpreter import FunctionRewriter, GridExecutor, TensorHandle

from mindrt.backend import Array, dtypes
from mindrt_torch_cuda.triton_kernels.expressions import LIBRARY_FUNCTIONS
from mindrt_torch_cuda.triton_kernels.programs import Program, Programs, defined
from mindrt_torch_cuda.triton_kernels.source import Source, Target

_H100 = Target(capability=90, processors=132)
_running = threading.Lock()
"""The interpreter patches Triton's language while it runs."""


def _on_arrays(function: Callable[..., Array], *operands: language.tensor) -> language.tensor:
    arrays = np.broadcast_arrays(*(operand.handle.data for operand in operands))
    type = next((operand.type for operand in operands if operand.type.is_block()), operands[0].type)
    type = language.block_type(type.scalar, list(arrays[0].shape)) if type.is_block() else type
    return language.tensor(TensorHandle(function(*arrays).astype(arrays[0].dtype), type.scalar), type)


class _Language:
    """Triton's language, with its reductions as plain functions: as they are, only the compiler can call them."""

    def __getattr__(self, name: str) -> object:
        found = getattr(language, name)
        return found.fn if name in ("sum", "max", "min", "cumsum") else found


_LIBRARY = {
    name: partial(_on_arrays, np.vectorize(math.erf) if name == "erf" else getattr(np, name))
    for name in (*(function.name for function in LIBRARY_FUNCTIONS), "sqrt", "fmod", "pow", "atan2")
}
_NAMES = {
    "tl": _Language(),
    "libdevice": SimpleNamespace(**_LIBRARY),
    # Triton 3.6 cannot turn its own scalar into an integer under NumPy 2.4.
    "range": lambda *bounds: range(*(it if isinstance(it, int) else it.handle.data.item() for it in bounds)),
    # The interpreter patches the modules that it finds among a kernel's globals.
    "language": language,
    "core": language.core,
}


class Interpreter(Programs):
    dtypes = dtypes.ALL - {dtypes.BFLOAT16}
    """It truncates to bfloat16 where a GPU rounds, and multiplies its bits as integers."""

    def __init__(self) -> None:
        super().__init__(_H100)

    def _start(self, source: Source) -> Future[Program]:
        with defined(source, _NAMES) as function:
            rewritten = FunctionRewriter(function).rewrite_ast()

        def launch(programs: int, *arguments: Tensor) -> None:
            # The interpreter writes every argument back, which a read-only input would not survive.
            pointers = [SimpleNamespace(data_ptr=tensor.data_ptr, dtype=tensor.dtype) for tensor in arguments]
            with _running, np.errstate(all="ignore"):
                _InPlace(rewritten, source.parameters, (programs,))(*pointers)

        done: Future[Program] = Future()
        done.set_result(lambda programs: partial(launch, programs))
        return done


class _InPlace(GridExecutor):  # type: ignore[misc]  # Triton has no types
    """Leaves out the copies to the host and back."""

    def _init_args_hst(self, arguments: object, keywords: object) -> tuple[object, object]:
        return arguments, keywords

    def _restore_args_dev(self, *unused: object) -> None:
        pass
