"""Reads other libraries' arrays, and Python's lists, with the values that they have there.

Memory alone does not tell those values: Torch keeps a pending negation beside it, and NumPy a mask.
"""

import sys
from collections.abc import Set
from typing import Any

import numpy as np

from mindrt.errors import InputError
from mindrt.ir import Array, DType, dtypes

_HOST_DEVICES = (1, 3, 11)
"""DLPack's numbers for ordinary memory, and for that which CUDA or ROCm has pinned."""
_NUMBERS = frozenset({bool, int, float})
_UNREADABLE = (BufferError, RuntimeError, TypeError, ValueError)
"""What libraries raise for an array that they will not hand over."""


def is_on_accelerator(data: Any) -> bool:
    try:
        return hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] not in _HOST_DEVICES
    except _UNREADABLE:
        return False  # It lies nowhere, which `as_array` will report.


def as_array(data: object, dtype: DType | None = None, among: Set[DType] = dtypes.ALL) -> Array:
    """Whatever is like an array, on the host, perhaps in shared memory.

    `dtype` is for lists and scalars, which have none of their own: a value that it cannot hold is refused.
    So is an array whose own dtype is not `among` those given.
    """
    try:
        plain = _plain(data)
        array = np.asarray(plain, object if dtype is dtypes.STRING else None)
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"this {type(data).__name__} cannot be read as an array on the host: {error}") from error
    if array.dtype.kind in "OSTU" and dtypes.STRING in among and (dtype is None or dtype is dtypes.STRING):
        return _as_strings(array)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    if array.dtype not in among or array.dtype == dtypes.STRING:
        raise InputError(f"this {type(data).__name__} holds {array.dtype}, and not numbers or bools that mindrt has.")
    if array.dtype == dtypes.BOOL and array.view(np.uint8).max(initial=0) > 1:
        # Kernels rely on a bool's byte being 0 or 1, and Pillow's true is 255.
        array = np.asarray(array.view(np.uint8) != 0)
    if dtype is None or dtype == array.dtype:
        return array
    if dtype in dtypes.FLOATS or dtype in dtypes.SMALL_FLOATS:
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    if array.size and not _all_fit(array, dtype):
        raise InputError(f"these {array.dtype} values do not all fit {dtype}.")
    # A float in a list has made floats of the integers beside it, and rounded the large ones.
    return np.asarray(plain if array.dtype in dtypes.FLOATS and dtype in dtypes.ALL else array, dtype)


def _as_strings(array: Array) -> Array:
    strings = array.astype(object, copy=False)
    if {str}.issuperset(map(type, strings.flat)):
        return strings
    return np.array(list(map(_as_string, strings.flat)), object).reshape(array.shape)


def _as_string(element: object) -> str:
    if isinstance(element, str):
        return str.__str__(element)
    if not isinstance(element, bytes):
        raise InputError(f"it holds a {type(element).__name__}, and an array of objects may hold only strings.")
    try:
        return element.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"it holds bytes that are not UTF-8: {error}.") from error


def _all_fit(array: Array, dtype: DType) -> bool:
    """Whether the values are whole, and within the range of an integer dtype or of bool."""
    if array.dtype in dtypes.FLOATS and not np.array_equal(array, np.trunc(array)):
        return False
    return bool(dtypes.lowest(dtype) <= array.min().item() and array.max().item() <= dtypes.highest(dtype))


def _plain(data: Any) -> Any:
    """The same values, in a form that `np.asarray` reads rightly."""
    if isinstance(data, list | tuple):
        return data if _NUMBERS.issuperset(map(type, data)) else [_plain(part) for part in data]
    # Whoever holds one of these has imported its module.
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(data):
        raise InputError("this array has masked elements, and tensors have no mask. Give them a value with `filled`.")
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.Tensor):
        tensor = data.detach().to_dense().resolve_conj().resolve_neg()
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "bfloat16" or name.startswith("float8"):
            return tensor.view(torch.int16 if name == "bfloat16" else torch.uint8).numpy().view(name)
        return tensor.numpy()
    # A library's own conversion comes first, since NumPy takes no bfloat16 through DLPack.
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array__"):
        return np.from_dlpack(data)
    return data
