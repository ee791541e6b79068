"""A state's caches, which a CUDA graph reads and extends where they lie, whichever state it is given.

A graph fixes addresses. So a generated kernel finds a room by a shift in its table, from the address that it was given.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mindrt.backend import Dim, LoopNest, Node, View, dtypes, loops
from mindrt.backend import operators as op
from mindrt_torch_cuda.tensors import ALIGNMENT


def rooms_among(node: Node) -> tuple[int, ...]:
    """The positions of a node's inputs that are rooms."""
    if node.operator is op.write_rows:
        return (0,)
    return tuple(index for index, it in enumerate(node.inputs) if it.producer and it.producer.operator is op.write_rows)


def loops_of_writing(node: Node) -> LoopNest:
    """`write_rows`, as a store through an index."""
    room, rows, starts = node.inputs
    axis = node.attribute("axis", int)
    strides = View.dense(room.shape).strides
    fixed: tuple[Dim, ...] = (0,) * rows.rank
    steps = (
        loops.Load(rows.dtype, 1, loops.Access(View.dense(rows.shape).strides)),
        loops.Load(dtypes.INT64, 2, loops.Access((starts.rank, *fixed[1:]))),
        loops.Position(loops.Access(fixed)),
        loops.Position(loops.Access(fixed, room.shape[axis] - rows.shape[axis])),
        loops.Compute(dtypes.INT64, op.maximum, (1, 2)),
        loops.Compute(dtypes.INT64, op.minimum, (4, 3)),
    )
    return LoopNest(rows.shape, steps, (loops.Store(0, loops.Access(strides, 0, ((5, strides[axis]),)), 0),))


class Shifts:
    """One graph's rooms. It is captured with `origins` in their stead, all at one address, and holds none of them."""

    def __init__(self, places: Mapping[int, Sequence[int]], inputs: Sequence[Tensor], device: torch.device) -> None:
        """`places` has, for the position of each room among the inputs, those of its shifts in the table."""
        origin = torch.empty(ALIGNMENT, dtype=torch.uint8, device=device)
        self.origins = {index: origin.view(inputs[index].dtype) for index in places}
        self._address = origin.data_ptr()
        self._places = np.array([place for own in places.values() for place in own], np.intp)
        self._counts = np.array([len(own) for own in places.values()], np.intp)

    def written_into(self, table: Tensor, rooms: Sequence[Tensor]) -> Tensor:
        """A copy of a host table that leads to these rooms, which are dense and aligned."""
        addresses = np.array([room.data_ptr() for room in rooms], np.int64)
        numbers = table.numpy().copy()
        numbers[self._places] = np.repeat((addresses - self._address) // ALIGNMENT, self._counts)
        return torch.from_numpy(numbers)
