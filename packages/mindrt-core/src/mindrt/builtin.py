"""Core's own plugin: the built-in front ends come in through the same hooks as anyone's."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from mindrt.hooks.markers import hookimpl
from mindrt.options import Options

if TYPE_CHECKING:
    from mindrt.hooks.records import FrontEnd, Source

# An ONNX file has no mark to know it by, so that front end takes what the others leave.
_PRIORITIES = {"graph": -1, "torch": -2, "onnx": -3}


@hookimpl
def mindrt_front_ends() -> Iterable[FrontEnd]:
    from mindrt.hooks.records import FrontEnd

    return [FrontEnd(name, partial(_open_with, name), priority) for name, priority in _PRIORITIES.items()]


def _open_with(front_end: str, source: object, options: Options) -> Source | None:
    found: Source | None = import_module(f"mindrt.frontends.{front_end}").open_source(source, options)
    return found
