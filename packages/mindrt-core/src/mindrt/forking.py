"""Makes objects usable in a forked child, where the threads that held their locks are gone."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class Renewable(Protocol):
    def renew(self) -> None:
        """Replace every lock, and forget whatever other threads were doing."""


_renewables: set[weakref.ref[Renewable]] = set()
"""A WeakSet would run Python code when a member goes, and a Ctrl-C that arrives in such code is lost."""


def renew_now_and_after_fork(renewable: Renewable) -> None:
    renewable.renew()
    _renewables.add(weakref.ref(renewable, _renewables.discard))


def _renew_all() -> None:
    for reference in list(_renewables):
        if (renewable := reference()) is not None:
            renewable.renew()


def after_fork(function: Callable[[], object]) -> None:
    """Have every forked child call `function`, on a system that can fork."""
    _register(after_in_child=function)


def hold_across_fork(lock: threading.RLock) -> None:
    """Make a fork wait for `lock`, so that no child finds what it guards half changed."""
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def _register(**handlers: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


after_fork(_renew_all)
