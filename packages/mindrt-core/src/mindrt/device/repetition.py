"""A loop whose body is one launch, for a device that can run trip after trip by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mindrt.device.control import RunControl
from mindrt.ir import Array


class LoopWiring(NamedTuple):
    """Where a trip's tensors come from. Each number is a place among the loop's operands, then the kernel's outputs.

    The operands are the trip's number (an int64), the constant True, the carried values, and whatever else is read.
    """

    operands: int
    inputs: tuple[int | None, ...]
    """For each of the kernel's inputs. None for one that it has absorbed."""
    condition: int
    """One bool: whether there is another trip."""
    carried: tuple[int, ...]
    """What each carried value is on the next trip. It has as many bytes as on this one."""
    emitted: tuple[int, ...]


class Trips(NamedTuple):
    """How far some trips came."""

    made: int
    goes_on: bool
    """The last condition."""
    carried: Sequence[Array]
    """New arrays, in the shapes of the operands that they follow."""


class RunTrips(Protocol):
    def __call__(
        self,
        operands: Sequence[Array],
        *,
        outputs: Sequence[Array],
        workspaces: Sequence[Array],
        stacks: Sequence[Array],
        most: int,
        control: RunControl,
    ) -> Trips:
        """Run `most` trips, which is at least 1, or fewer if the condition fails. No operand is written to.

        `outputs` are buffers for the kernel. Trip `n` of this call writes each emitted value to row `n` of its stack.
        """
