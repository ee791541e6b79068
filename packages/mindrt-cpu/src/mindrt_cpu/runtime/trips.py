"""A loop whose body is a tape, which the walker runs trip after trip.

Between two trips it copies what is emitted, and then lets each carried value change places with its successor.
"""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from mindrt.backend import Array, LoopWiring, RunControl, Trips
from mindrt_cpu.runtime.tape import Tape, TapeFault
from mindrt_cpu.runtime.words import Loop

_FIRST_CARRIED = 2


class TapeLoop:
    """A `RunTrips`. The tape's arrays are the loop's operands, the kernel's outputs and its workspaces."""

    def __init__(
        self, tape: Tape, sizes: array[int], wiring: LoopWiring, error_for: Callable[[TapeFault], Exception]
    ) -> None:
        self._tape = tape
        self._sizes = sizes
        self._wiring = wiring
        self._error_for = error_for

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
        wiring = self._wiring
        carried = range(_FIRST_CARRIED, _FIRST_CARRIED + len(wiring.carried))
        arrays = [*map(np.ascontiguousarray, operands), *outputs, *workspaces]
        for written in (0, *carried):
            arrays[written] = arrays[written].copy()

        def added(buffer: Array) -> int:
            arrays.append(buffer)
            return len(arrays) - 1

        # Each copy is its source, its target, its bytes, and how far the target moves on with every trip.
        copies = [
            (source, added(stack), arrays[source].nbytes, arrays[source].nbytes)
            for source, stack in zip(wiring.emitted, stacks, strict=True)
        ]
        swaps: dict[int, int] = {}
        for place, successor in zip(carried, wiring.carried, strict=True):
            if successor >= wiring.operands and successor not in swaps:
                swaps[successor] = place
            elif successor != place:
                spare = added(np.empty_like(arrays[place]))
                copies.append((successor, spare, arrays[place].nbytes, 0))
                swaps[spare] = place

        loop = array("q", [most, 0, 0, wiring.condition, len(copies), len(swaps), *chain(*copies, *swaps.items())])
        objects = array("q", map(id, arrays))
        try:
            self._tape.run(self._sizes, objects, control.threads or sys.maxsize, control.check, loop.buffer_info()[0])
        except TapeFault as fault:
            raise self._error_for(fault) from None
        by_id = {id(buffer): buffer for buffer in arrays}
        last = [by_id[objects[place]].reshape(operands[place].shape) for place in carried]
        return Trips(loop[Loop.MADE], bool(loop[Loop.GOES_ON]), last)
