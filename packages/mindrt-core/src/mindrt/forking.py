"""Makes objects usable in a forked child, where the threads that held their locks are gone."""

import os
import weakref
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
