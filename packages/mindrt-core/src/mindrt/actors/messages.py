"""The links between actors, and what travels along them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mindrt.actors.actor import OpActor


class DataArrow(NamedTuple):
    """Leads from one of an actor's outputs to an input of another."""

    output: int
    destination: OpActor
    input: int


class ControlArrow(NamedTuple):
    """Only orders: the destination does not fire before the source has."""

    destination: OpActor


@dataclass(slots=True)
class OpData:
    """One value on its way to an input: a tensor, or the plan that an infer actor made."""

    input: int
    value: object
