"""Sequences, maps and optionals between a caller and the boxes in which they go through a run.

In a box a sequence is a tuple. Boxes share what is in them, with each other and with the feeds.
"""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np

from mindrt.device.foreign import as_array
from mindrt.errors import InputError
from mindrt.ir import Array, DType, dtypes
from mindrt.ir.signature import ContainerType, TensorType
from mindrt.ir.types import format_type


def checked_content(feed: object, declared: TensorType) -> object:
    """A feed as a box holds it. The tensors of a sequence may have any shapes, as in onnxruntime."""
    if not isinstance(declared, ContainerType):
        return _tensor(feed, declared.dtype)
    if declared.kind == "optional":
        return None if feed is None else checked_content(feed, declared.content)
    if declared.kind == "sequence" and isinstance(feed, list | tuple):
        return tuple(_element(index, element, declared.content) for index, element in enumerate(feed))
    if declared.kind == "map" and isinstance(feed, Mapping):
        keys = _scalars("keys", list(feed), declared.key)
        if isinstance(declared.content, ContainerType):
            return {key: checked_content(feed[own], declared.content) for key, own in zip(keys, feed, strict=True)}
        return dict(zip(keys, _scalars("values", list(feed.values()), declared.content.dtype), strict=True))
    form = "list" if declared.kind == "sequence" else "dict"
    raise InputError(f"the model takes {declared}, as a {form}, and not a {type(feed).__name__}.")


def _element(index: int, element: object, declared: TensorType) -> object:
    try:
        return checked_content(element, declared)
    except InputError as error:
        raise InputError(f"element {index}: {error}") from error.__cause__


def _tensor(feed: object, dtype: DType | None) -> Array:
    untyped = isinstance(feed, list | tuple | int | float | str | bytes)
    array = as_array(feed, dtype if untyped else None, dtypes.STORABLE)
    if dtype is not None and array.dtype != dtype:
        raise InputError(f"it is {format_type(array.dtype, array.shape)}, but the model takes {dtypes.name(dtype)}.")
    return array


def _scalars(what: str, parts: list[object], dtype: DType | None) -> list[object]:
    try:
        array = _tensor(parts, dtype)
    except InputError as error:
        raise InputError(f"the map's {what} must be {dtypes.name(dtype)}, but {error}") from error.__cause__
    if array.size != len(parts):
        raise InputError(f"each of the map's {what} must be a single {dtypes.name(dtype)}.")
    return list(array.ravel().tolist())


def handed_over(content: object, shared: bool) -> object:
    """What is in a box, as the caller's own. Lists and dicts are that already, unless the box is `shared`."""
    if isinstance(content, tuple):
        return [handed_over(element, True) for element in content]
    if isinstance(content, np.ndarray):
        return np.array(content, order="C")
    return deepcopy(content) if shared else content
