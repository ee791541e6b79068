"""Launches a recording as a CUDA graph once its sizes have come up twice, and step by step until then.

A graph fixes every address and every grid. Where all steps are elastic, it is captured for sizes rounded up, and reads
the true ones from a table in device memory, so one graph serves a range of shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from mindrt.backend import (
    Arrays,
    Kernel,
    Launch,
    Layout,
    Recording,
    RunControl,
    Sizes,
    Value,
    dims,
)
from mindrt_torch_cuda.faults import watch
from mindrt_torch_cuda.graphs import GraphCache, Key, graph_lock
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.sequence import StepSequence
from mindrt_torch_cuda.step import layouts_of
from mindrt_torch_cuda.tensors import Buffer

_FEWEST_STEPS = 4
"""With fewer, the copies into and out of a graph cost more than the launches that it saves."""
_MOST_REMEMBERED = 4096

Place = tuple[int, tuple[int, ...]]
"""A tensor's address and strides."""


def round_up(size: int) -> int:
    """The next of four steps to each doubling, so that at most a fifth of a product's rows are wasted."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step if size > 0 else size


@dataclass(eq=False)
class Captured:
    """A graph, and the tensors at the addresses that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
    """By position, those that are copied in."""
    residents: dict[int, Place]
    """By position, the inputs that it reads where they lie."""
    table: Tensor
    outputs: Sequence[Tensor]
    evidence: Tensor
    table_source: Tensor | None = None
    """The host's table that was copied in last."""

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs.values())


@dataclass(frozen=True)
class _Plan:
    """The recording at one shape."""

    sizes: Sizes
    capacity: Sizes
    """What its graph is captured for."""
    key: Key
    table: Tensor
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]


class ReplayedSequence(Kernel):
    """A recording on a GPU."""

    name = "CUDA graph"

    def __init__(self, queue: Queue, recording: Recording, graphs: GraphCache, remark: str) -> None:
        self._queue, self._graphs, self._remark = queue, graphs, remark
        self._sequence = StepSequence(queue, recording)
        self._inputs, self._outputs = recording.inputs, recording.outputs
        self._layouts: dict[Value, Layout] = {}
        for node, _ in recording.steps:
            read, written = layouts_of(node)
            self._layouts.update(zip((*node.inputs, *node.outputs), (*read, *written), strict=True))
        fixed = [value for value in self._inputs if dims.is_static(value.shape)]
        self._fixed = {value: Buffer.of(value.type, self._layouts[value], Sizes()) for value in fixed}
        self._symbols = tuple(dims.symbols_of(node for node, _ in recording.steps))
        self._token = object()
        self._fits: dict[Key, bool] = {}
        """The keys that have come up, and whether there may be memory enough to capture them."""
        self._resident: dict[int, Place | None] = {
            index: None for index, value in enumerate(self._inputs) if value in self._fixed
        }
        """The inputs that have never moved, such as a module's live weights, and where they lie."""
        self._obstacle = ""
        if not graphs.most_graphs:
            self._obstacle = "the device option 'graphs' is 0"
        elif len(recording.steps) < _FEWEST_STEPS:
            self._obstacle = "so few kernels are quicker without"

    @property
    def note(self) -> str:  # type: ignore[override]  # core only reads it
        if self._obstacle:
            state = f"runs uncaptured: {self._obstacle}"
        else:
            count = sum(key[0] is self._token for key in list(self._graphs.entries))
            state = f"{count} captured, each for {'a range of shapes' if self._sequence.elastic else 'one shape'}"
        lacking = "" if all(list(self._fits.values())) else "a capture failed for lack of memory"
        return "; ".join(filter(None, (state, lacking, self._remark)))

    def resize(self, sizes: Sizes) -> Launch:
        capacity = self._capacity(sizes)
        key = (self._token, *capacity.of(self._symbols))
        inputs, outputs = self._buffers(self._inputs, sizes), self._buffers(self._outputs, sizes)
        plan = _Plan(sizes, capacity, key, self._sequence.host_table(sizes), inputs, outputs)
        # Binding each step is most of the cost of a new shape, and one that a graph serves never needs it.
        return partial(self._launch, plan, cache(partial(self._sequence.resize, sizes)))

    def _capacity(self, sizes: Sizes) -> Sizes:
        if not self._sequence.elastic:
            return sizes
        rounded = Sizes({symbol: min(round_up(sizes[symbol]), symbol.bounds[1]) for symbol in self._symbols})
        # Not every size grows with the symbols: what is left of a table of fixed length shrinks.
        return rounded if all(sizes[limit] <= rounded[limit] for limit in self._sequence.limits) else sizes

    def _buffers(self, values: Sequence[Value], sizes: Sizes) -> list[Buffer]:
        return [self._fixed.get(value) or Buffer.of(value.type, self._layouts[value], sizes) for value in values]

    def _launch(
        self,
        plan: _Plan,
        uncaptured: Callable[[], Launch],
        inputs: Arrays,
        outputs: Arrays,
        workspaces: Arrays,
        control: RunControl,
    ) -> Arrays:
        if not self._obstacle:
            with graph_lock, self._queue.selected():
                if captured := self._find(plan, inputs):
                    return self._replay(captured, plan, inputs, control)
        return uncaptured()(inputs, outputs, workspaces, control)

    def _find(self, plan: _Plan, inputs: Arrays) -> Captured | None:
        captured = self._graphs.entries.get(plan.key)
        if captured and all(_place_of(inputs[index]) == place for index, place in captured.residents.items()):
            return captured
        self._graphs.entries.pop(plan.key, None)
        places = {index: _place_of(inputs[index]) for index in self._resident}
        self._resident = {index: place for index, place in places.items() if self._resident[index] in (None, place)}
        if plan.key not in self._fits:
            if len(self._fits) >= _MOST_REMEMBERED:
                self._fits.clear()
            self._fits[plan.key] = True
            return None
        try:
            return self._graphs.admit(plan.key, partial(self._capture, plan, inputs)) if self._fits[plan.key] else None
        except torch.OutOfMemoryError:
            self._fits[plan.key] = False
            self._graphs.clear()
        except Exception as error:
            # If the fault is not the capture's own, the uncaptured launch meets it again and reports it.
            headline = str(error).partition("\n")[0]
            self._obstacle = f"a capture failed with {type(error).__name__}: {headline}"
        return None

    def _capture(self, plan: _Plan, inputs: Arrays) -> Captured:
        queue, call = self._queue, self._sequence.bind(plan.capacity)
        # A tensor that is made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            buffers = enumerate(self._buffers(self._inputs, plan.capacity))
            copied = {index: buffer.allocate(queue.device) for index, buffer in buffers if index not in self._resident}
            table = queue.upload(plan.table)

            def work() -> tuple[Sequence[Tensor], Tensor]:
                # At least one word, since Torch warns of a graph with no kernel in it, as one of views alone would be.
                evidence = queue.no_words.new_zeros(max(len(self._sequence.guards), 1))
                return call([copied.get(index, given) for index, given in enumerate(inputs)], table, evidence), evidence

            # Libraries make their handles and plans on first use, which they cannot do within a capture.
            _copy_in(copied, plan, inputs)
            work()
            graph, (results, evidence) = self._graphs.capture(work)
        residents = {index: _place_of(inputs[index]) for index in self._resident}
        return Captured(graph, copied, residents, table, results, evidence, plan.table)

    def _replay(self, captured: Captured, plan: _Plan, inputs: Arrays, control: RunControl) -> Arrays:
        _copy_in(captured.inputs, plan, inputs)
        if captured.table_source is not plan.table:
            captured.table.copy_(plan.table, non_blocking=True)
            captured.table_source = plan.table
        captured.graph.replay()
        if self._sequence.guards:
            watch(self._queue, control, captured.evidence, self._sequence.guards, plan.sizes)
        return [buffer.within(tensor).clone() for buffer, tensor in zip(plan.outputs, captured.outputs, strict=True)]


def _copy_in(copied: dict[int, Tensor], plan: _Plan, inputs: Arrays) -> None:
    for index, tensor in copied.items():
        plan.inputs[index].within(tensor).copy_(inputs[index])


def _place_of(tensor: Tensor) -> Place:
    return tensor.data_ptr(), tensor.stride()
