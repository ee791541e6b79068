"""Turns what a caller passes into tensors of the types that a model takes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mindrt.device.context import DeviceContext
from mindrt.device.foreign import as_array, is_on_accelerator
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError
from mindrt.ir import dtypes
from mindrt.ir.signature import ContainerType, Signature, TensorType, is_optional
from mindrt.serving.tensor import Tensor, is_foreign


def overridden_by(feeds: Mapping[str, object], signature: Signature) -> frozenset[str]:
    """Check the names of the feeds, and return those that replace a weight."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must be a dict from input names to arrays, not {type(feeds).__name__}.")
    for name in feeds:
        if name not in signature.inputs and name not in signature.optional:
            raise InputError(unknown_name("input", name, signature.inputs))
    required = {name: type for name, type in signature.inputs.items() if not is_optional(type)}
    if missing := [f"{name!r} ({type})" for name, type in required.items() if name not in feeds]:
        subject = "input {} is" if len(missing) == 1 else "the inputs {} are"
        raise InputError(f"{subject.format(', '.join(missing))} missing.")
    return frozenset(name for name in feeds if name not in signature.inputs)


def unknown_name(kind: str, name: object, known: Mapping[str, TensorType]) -> str:
    import difflib

    close = difflib.get_close_matches(str(name), known, 1)
    advice = f" Did you mean {close[0]!r}?" if close else ""
    return f"the model has no {kind} {name!r}.{advice} Its {kind}s are {', '.join(map(repr, known)) or 'none'}."


def detached(name: str, feed: object) -> object:
    """A feed that the caller can no longer change, unless it lies on another device than the host."""
    if isinstance(feed, Tensor | int | float | str | bytes | None) or is_on_accelerator(feed):
        return feed
    if isinstance(feed, list | tuple):
        return [detached(name, part) for part in feed]
    if isinstance(feed, Mapping):
        return {key: detached(name, part) for key, part in feed.items()}
    try:
        return as_array(feed, among=dtypes.STORABLE).copy()
    except InputError as error:
        raise _naming(name, error) from error.__cause__


def _naming(name: str, error: InputError) -> InputError:
    return InputError(f"input {name!r}: {error}")


def to_device(
    name: str, feed: object, declared: TensorType, device: DeviceContext, main: DeviceContext
) -> DeviceTensor:
    """An array must have the declared dtype already. Lists and scalars take it, where that changes no value's kind.

    `device` reads the feed first, and `main` is the Model's, on which another library's array may lie.
    """
    wanted = declared.dtype
    # Bools and strings have elements that need checking.
    if type(feed) is np.ndarray and wanted is not None and feed.dtype == wanted and wanted.kind in "fiu":
        return DeviceTensor.upload(feed, device)
    try:
        tensor = _convert(feed, declared, device, main)
    except InputError as error:
        raise _naming(name, error) from error.__cause__
    if declared.dtype is not None and tensor.dtype != declared.dtype:
        raise InputError(f"input {name!r} is {tensor.type}, but the model takes {declared}. Convert it to that dtype.")
    return tensor


def _convert(feed: object, declared: TensorType, device: DeviceContext, main: DeviceContext) -> DeviceTensor:
    if isinstance(declared, ContainerType):
        from mindrt.serving.containers import checked_content

        return DeviceTensor.upload(dtypes.boxed(checked_content(feed, declared)), device)
    if isinstance(feed, Tensor) and feed.device == device.name:
        return feed._as_device_tensor(device)
    if is_foreign(feed) and (adopted := main.adopt(feed)) is not None:
        tensor = DeviceTensor.wrap(adopted, main)
        if tensor.dtype not in dtypes.ALL:
            raise InputError(f"{tensor.dtype} is not a dtype that mindrt has.")
        return tensor if device is main else DeviceTensor.upload(tensor.download(), device)
    untyped = isinstance(feed, list | tuple | int | float | str | bytes)
    return DeviceTensor.upload(as_array(feed, declared.dtype if untyped else None, dtypes.STORABLE), device)
