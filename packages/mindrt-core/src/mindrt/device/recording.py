"""A sequence of kernels that a device may launch as one, and the plan of the arena that they work in."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mindrt.device.kernel import DeviceArray, Kernel
from mindrt.ir import Dim, Node, Value, dims

TensorT = TypeVar("TensorT", bound=Hashable)

ALIGNMENT = 64
_LONGEST_MAXIMUM = 8
"""How deep a slot's size may grow by taking maxima, since each new shape has to evaluate it."""


@dataclass(frozen=True)
class Recording:
    """Recordable kernels in launch order. The recorded kernel takes `inputs` and gives `outputs`."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    """Distinct, and none is produced by a kernel that aliases its input."""
    steps: tuple[tuple[Node, Kernel], ...]
    weights: Mapping[Value, DeviceArray]
    """The constants that the kernels read and have not absorbed, already on the device."""


@dataclass(frozen=True)
class Arena:
    """Where a recording's intermediate values lie within one buffer. Offsets and the size count bytes."""

    homes: Mapping[Value, Value]
    """For each alias and each joined value, the value whose bytes it shares."""
    offsets: Mapping[Value, Dim]
    workspace_offsets: Mapping[Node, tuple[Dim, ...]]
    size: Dim

    def home(self, value: Value) -> Value:
        """An input, an output, a weight, or a key of `offsets`."""
        return self.homes.get(value, value)


class _Slots:
    """Reuses the room of dead values. Sizes are symbolic, so one assignment serves every shape."""

    def __init__(self) -> None:
        self.sizes: list[Dim] = []
        self._free: list[int] = []

    def take(self, size: Dim) -> int:
        slot = self._best_fit(size)
        if slot is None:
            self.sizes.append(size)
            return len(self.sizes) - 1
        self._free.remove(slot)
        self.sizes[slot] = dims.maximum(self.sizes[slot], size)
        return slot

    def give(self, slot: int) -> None:
        # The slot freed last is tried first: its bytes are the likeliest to be in the cache.
        self._free.insert(0, slot)

    def _best_fit(self, size: Dim) -> int | None:
        same = next((slot for slot in self._free if self.sizes[slot] == size), None)
        if same is not None:
            return same
        wanted = dims.typical(size)
        usable = [
            slot
            for slot in self._free[:32]
            if getattr(self.sizes[slot], "depth", 0) <= getattr(size, "depth", 0) + _LONGEST_MAXIMUM
        ]
        spare = {slot: dims.typical(self.sizes[slot]) - wanted for slot in usable}
        return min(usable, key=lambda slot: (spare[slot] < 0, abs(spare[slot])), default=None)


def last_uses(uses: Sequence[Iterable[TensorT]], kept: Iterable[TensorT] = ()) -> list[list[TensorT]]:
    """Given what each step reads and writes, what each is the last to use. Those that are `kept` never end."""
    last = {tensor: step for step, tensors in enumerate(uses) for tensor in tensors}
    for tensor in kept:
        last.pop(tensor, None)
    dying: list[list[TensorT]] = [[] for _ in uses]
    for tensor, step in last.items():
        dying[step].append(tensor)
    return dying


def plan_arena(recording: Recording, joined: Mapping[Value, Value] | None = None) -> Arena:
    """Give each intermediate value and workspace a slot that it holds from its kernel to its last reader.

    `joined` has, for some intermediate values, a later result of the same size whose bytes they are to be written to.
    """
    homes = dict(joined or {})
    for value in reversed([value for node, _ in recording.steps for value in node.outputs if value in homes]):
        homes[value] = homes.get(homes[value], homes[value])
    for node, kernel in recording.steps:
        if kernel.aliases_input:
            homes[node.output] = homes.get(node.inputs[0], node.inputs[0])
    uses = [[homes.get(value, value) for value in (*node.inputs, *node.outputs)] for node, _ in recording.steps]

    slots = _Slots()
    outputs = set(recording.outputs)
    held: dict[Value, int] = {}
    scratch: dict[Node, list[int]] = {}
    for (node, kernel), dying in zip(recording.steps, last_uses(uses), strict=True):
        for home in (homes.get(value, value) for value in node.outputs if not kernel.aliases_input):
            if home not in outputs and home not in held:
                held[home] = slots.take(home.type.byte_size)
        scratch[node] = [slots.take(size) for size in kernel.workspaces]
        for slot in (*scratch[node], *(held[value] for value in dying if value in held)):
            slots.give(slot)

    starts: list[Dim] = [0]
    for size in slots.sizes:
        starts.append(starts[-1] + dims.ceil_divide(size, ALIGNMENT) * ALIGNMENT)
    offsets = {value: starts[slot] for value, slot in held.items()}
    workspaces = {node: tuple(starts[slot] for slot in taken) for node, taken in scratch.items()}
    return Arena(homes, offsets, workspaces, starts[-1])
