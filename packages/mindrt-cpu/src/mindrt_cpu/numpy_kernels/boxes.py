"""Kernels on the boxes that hold sequences, maps and optionals."""

from collections import deque
from itertools import repeat
from operator import setitem

import numpy as np

from mindrt.backend import Array, DType, KernelError, TensorType, dtypes
from mindrt.backend import operators as op
from mindrt_cpu.numpy_kernels.movement import Index
from mindrt_cpu.numpy_kernels.table import NUMPY_KERNELS

_FEW_ROWS = 16


def _sequence_in(box: Array) -> tuple[Array, ...]:
    return tuple(dtypes.content_of(box) or ())


def _index(position: Array, count: int, *, past_end: bool = False) -> int:
    index = int(position.item())
    if not -count <= index < count + past_end:
        raise KernelError(f"position {index} is out of range for a sequence of length {count}", bad_input=True)
    return index + count if index < 0 else index


@NUMPY_KERNELS.register(op.box_sequence)
def box_sequence(*tensors: Array) -> Array:
    return dtypes.boxed(tuple(map(np.array, tensors)))


@NUMPY_KERNELS.register(op.box_rows)
def box_rows(data: Array, shapes: Array) -> Array:
    places: list[Index] = [(index, *map(slice, shape), ...) for index, shape in enumerate(shapes.tolist())]
    return box_sequence(*(data[place] for place in places))


@NUMPY_KERNELS.register(op.box_optional)
def box_optional(present: Array, content: Array) -> Array:
    if not present.item():
        return dtypes.boxed(None)
    return dtypes.boxed(dtypes.content_of(content) if content.dtype == dtypes.BOX else np.array(content))


@NUMPY_KERNELS.register(op.box_maps)
def box_maps(x: Array, *, vocabulary: op.Vocabulary) -> Array:
    if len(x) <= max(len(vocabulary.keys), _FEW_ROWS):
        return dtypes.boxed([*map(dict, map(zip, repeat(vocabulary.keys.tolist()), x.tolist()))])
    # Copying a dict and filling it by columns takes less time than building each from its row.
    maps = list(map(dict.copy, repeat(vocabulary.positions, len(x))))
    for key, column in vocabulary.positions.items():
        deque(map(setitem, maps, repeat(key), x[:, column].tolist()), maxlen=0)
    return dtypes.boxed(maps)


@NUMPY_KERNELS.register(op.box_is_present)
def box_is_present(box: Array) -> Array:
    return np.array(dtypes.content_of(box) is not None)


@NUMPY_KERNELS.register(op.box_length)
def box_length(box: Array) -> Array:
    return np.array(len(_sequence_in(box)), np.int64)


@NUMPY_KERNELS.register(op.box_element)
def box_element(box: Array, position: Array) -> Array:
    elements = _sequence_in(box)
    return dtypes.boxed(elements[_index(position, len(elements))])


@NUMPY_KERNELS.register(op.box_inserted)
def box_inserted(box: Array, x: Array, position: Array | None = None) -> Array:
    elements = _sequence_in(box)
    index = len(elements) if position is None else _index(position, len(elements), past_end=True)
    if elements and getattr(elements[0], "dtype", dtypes.BOX) != x.dtype:
        raise KernelError(f"cannot add {TensorType(x.dtype, x.shape)} to a sequence of another dtype", bad_input=True)
    return dtypes.boxed((*elements[:index], np.array(x), *elements[index:]))


@NUMPY_KERNELS.register(op.box_erased)
def box_erased(box: Array, position: Array) -> Array:
    elements = _sequence_in(box)
    index = _index(position, len(elements))
    return dtypes.boxed(elements[:index] + elements[index + 1 :])


@NUMPY_KERNELS.register(op.box_joined)
def box_joined(box: Array, *, axis: int, new_axis: bool) -> Array:
    try:
        return dtypes.boxed((np.stack if new_axis else np.concatenate)(_sequence_in(box), axis))
    except ValueError as error:
        raise KernelError(f"cannot join the sequence: {error}", bad_input=True) from error


def _tensor_in(box: Array) -> Array | None:
    content = dtypes.content_of(box)
    if not isinstance(content, np.ndarray | None):
        raise KernelError("expected a tensor, not a sequence or a map", bad_input=True)
    return content


@NUMPY_KERNELS.register(op.box_kind)
def box_kind(box: Array) -> Array:
    tensor = _tensor_in(box)
    dtype, rank = (dtypes.FLOAT32, 1) if tensor is None else (tensor.dtype, tensor.ndim)
    return np.array([op.BOXED_DTYPES.index(dtype), rank], np.int64)


@NUMPY_KERNELS.register(op.unbox)
def unbox(box: Array, *, dtype: DType, shape: tuple[int | None, ...]) -> Array:
    tensor = _tensor_in(box)
    if tensor is None:
        return np.full([size or 0 for size in shape], dtypes.zero(dtype))
    fits = all(wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=False))
    if not (fits and (tensor.dtype, tensor.ndim) == (dtype, len(shape))):
        message = f"it is {TensorType(tensor.dtype, tensor.shape)}, but the model takes {TensorType(dtype, shape)}"
        raise KernelError(message, bad_input=True)
    return np.array(tensor, order="C")


@NUMPY_KERNELS.register(op.unbox_map)
def unbox_map(box: Array, *, key: DType, value: DType) -> tuple[Array, Array]:
    entries = dtypes.content_of(box) or {}
    return np.array(list(entries), key), np.array(list(entries.values()), value)
