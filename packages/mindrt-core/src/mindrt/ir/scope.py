"""The builder that operators add their nodes to, so that graphs can be written as plain expressions."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mindrt.ir.builder import Builder

ACTIVE: ContextVar[Builder | None] = ContextVar("mindrt_builder", default=None)


def current() -> Builder:
    builder = ACTIVE.get()
    if builder is None:
        raise RuntimeError("no graph is being built: call operators inside `with Builder():`")
    return builder
