"""Makes objects usable in a forked child, where the threads that held their locks are gone."""

import os
from typing import Protocol
from weakref import WeakSet


class Renewable(Protocol):
    def renew(self) -> None:
        """Replace every lock, and forget whatever other threads were doing."""


_renewables: WeakSet[Renewable] = WeakSet()


def renew_now_and_after_fork(renewable: Renewable) -> None:
    renewable.renew()
    _renewables.add(renewable)


def _renew_all() -> None:
    for renewable in list(_renewables):
        renewable.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
