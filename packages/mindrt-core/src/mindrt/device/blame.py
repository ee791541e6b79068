"""Turns what a backend or a user's function raised into an error that names its place in the model."""

from collections.abc import Sequence
from typing import NoReturn

from mindrt.device.kernel import KernelError
from mindrt.errors import InputError, MindrtError, OutOfMemoryError, RunError
from mindrt.ir import Origin
from mindrt.ir.graph import name_origins


def blame(error: Exception, place: str, doing: str, origins: Sequence[Origin] = ()) -> Exception:
    """An error of mindrt's own, with `error` as its cause. One that names its place already is returned as it is."""
    from concurrent.futures import CancelledError

    if isinstance(error, MindrtError | CancelledError):
        return error
    blamed: MindrtError
    if isinstance(error, KernelError):
        origins = error.origins or origins
        read = ", ".join(map(repr, origins[0].inputs)) if len(origins) == 1 else ""
        place = (name_origins(origins) if origins else place) + (f", which reads {read}" if read else "")
        blamed = (InputError if error.bad_input else RunError)(f"{place}: {error}.")
    else:
        kind = OutOfMemoryError if isinstance(error, MemoryError) else RunError
        blamed = kind(f"{place}: {doing} failed with {type(error).__name__}: {error}")
    blamed.__cause__ = error
    return blamed


def raise_blamed(error: Exception, place: str, doing: str, origins: Sequence[Origin] = ()) -> NoReturn:
    """For a handler, where `raise ... from error` would make an error of mindrt's own the cause of itself."""
    raise blame(error, place, doing, origins)
