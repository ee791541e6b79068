"""Pattern recognition and kernel fusion for mindrt. Models give the same results without it, only more slowly.

This is the entry point. It imports the passes only when a model is compiled.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from mindrt.backend import hookimpl

if TYPE_CHECKING:
    from mindrt.backend import Pass
    from mindrt_graphkernel.callback import Callback, CallbackImpl, CallbackImplWithInferShape

__all__ = ["Callback", "CallbackImpl", "CallbackImplWithInferShape"]

INTERFACE_VERSION = 1


@hookimpl
def mindrt_passes_before_selection() -> list[Pass]:
    from mindrt_graphkernel.passes import before_selection

    return before_selection()


@hookimpl
def mindrt_passes_after_selection() -> list[Pass]:
    from mindrt_graphkernel.passes import after_selection

    return after_selection()


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("mindrt_graphkernel.callback"), name)
