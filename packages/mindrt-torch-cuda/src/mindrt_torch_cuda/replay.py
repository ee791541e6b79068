"""Launches a recording as a CUDA graph once its sizes have come up twice, and step by step until then.

A graph fixes every address and every grid. It is captured for sizes rounded up, and reads the true ones from a table in
device memory, so one graph serves a range of shapes. It is kept only if its first replay gives the uncaptured result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from mindrt.backend import (
    DEFAULT_LAYOUT,
    Arrays,
    Kernel,
    Launch,
    Layout,
    Recording,
    RunControl,
    Sizes,
    Value,
    ValueType,
    dims,
    dtypes,
)
from mindrt.backend import operators as op
from mindrt_torch_cuda.capacity import Capacities
from mindrt_torch_cuda.capturing import graph_lock
from mindrt_torch_cuda.faults import watch
from mindrt_torch_cuda.graphs import Captured, GraphCache, Key, Place
from mindrt_torch_cuda.queues import Queue
from mindrt_torch_cuda.rooms import Shifts
from mindrt_torch_cuda.sequence import StepSequence
from mindrt_torch_cuda.step import layouts_of
from mindrt_torch_cuda.tensors import TORCH_DTYPES, Buffer, agree, copy_all, dense

_FEWEST_STEPS = 4
"""With fewer, the copies into and out of a graph cost more than the launches that it saves."""
_MOST_REMEMBERED = 4096
_DROPPED = "a graph was dropped, since its first replay differed from the uncaptured result"


class _Mismatch(Exception):
    """A graph's first replay did not give the uncaptured result."""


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


class _Forms:
    """The types and layouts of some tensors. A decoder's caches are dozens of one form, which is resolved once."""

    def __init__(self, forms: Sequence[tuple[ValueType, Layout]]) -> None:
        self._distinct = list(dict.fromkeys(forms))
        numbers = {form: number for number, form in enumerate(self._distinct)}
        self._numbers = [numbers[form] for form in forms]

    def buffers(self, sizes: Sizes) -> list[Buffer]:
        distinct = [Buffer.of(type, layout, sizes) for type, layout in self._distinct]
        return [distinct[number] for number in self._numbers]


class ReplayedSequence(Kernel):
    """A recording on a GPU."""

    name = "CUDA graph"

    def __init__(self, queue: Queue, recording: Recording, graphs: GraphCache, remark: str) -> None:
        self._queue = queue
        self._graphs = graphs
        self._remark = remark
        self._sequence = StepSequence(queue, recording)
        layouts: dict[Value, Layout] = {}
        for node, _ in recording.steps:
            read, written = layouts_of(node)
            layouts.update(zip((*node.inputs, *node.outputs), (*read, *written), strict=True))
        self._inputs = _Forms([(value.type, layouts[value]) for value in recording.inputs])
        self._outputs = _Forms([(value.type, layouts[value]) for value in recording.outputs])
        # Under other sizes a library may add in another order, which spoils fewer than half of the digits.
        floats = {value.dtype for value in layouts} & dtypes.FLOATS
        self._tolerance = max((torch.finfo(TORCH_DTYPES[dtype]).eps for dtype in floats), default=0.0) ** 0.5
        symbols = dims.symbols_of(node for node, _ in recording.steps)
        new_rows = [node.inputs[1].shape for node, _ in recording.steps if node.operator is op.write_rows]
        growing = symbols - dims.symbols_of(new_rows) if new_rows else ()
        self._capacities = Capacities(self._sequence, sorted(symbols, key=lambda symbol: symbol.serial), growing)
        self._result_homes = self._sequence.result_homes
        self._token = object()
        self._seen: dict[Key, str] = {}
        """The keys that have come up, each with the reason, if there is one, not to capture it again."""
        self._resident: dict[int, Place | None] = {
            index: None for index, value in enumerate(recording.inputs) if dims.is_static(value.shape)
        }
        """The inputs that have never moved, such as a module's live weights, and where they lie."""
        self._obstacle = ""
        if not graphs.most_graphs:
            self._obstacle = "the device option 'graphs' is 0"
        elif len(recording.steps) < _FEWEST_STEPS:
            self._obstacle = "so few kernels are quicker without"

    @property
    def note(self) -> str:  # type: ignore[override]  # core only reads it
        count = sum(key[0] is self._token for key in list(self._graphs.entries))
        state = f"runs uncaptured: {self._obstacle}" if self._obstacle else f"{count} captured, each for {self._reach}"
        return "; ".join(filter(None, (state, *dict.fromkeys(list(self._seen.values())), self._remark)))

    @property
    def _reach(self) -> str:
        symbols = self._capacities.symbols
        exact = [symbol for symbol in symbols if symbol in self._sequence.exact]
        if len(exact) == len(symbols):
            return "one shape"
        return "a range of shapes" + (f" at one {' and '.join(map(str, exact))}" if exact else "")

    def resize(self, sizes: Sizes) -> Launch:
        capacity = self._capacities.of(sizes)
        plan = _Plan(
            sizes=sizes,
            capacity=capacity,
            key=(self._token, *capacity.of(self._capacities.symbols)),
            table=self._sequence.host_table(sizes),
            inputs=self._inputs.buffers(sizes),
            outputs=self._outputs.buffers(sizes),
        )
        # Binding each step is most of the cost of a new shape, and one that a graph serves never needs it.
        return partial(self._launch, plan, cache(partial(self._sequence.resize, sizes)))

    def _launch(
        self,
        plan: _Plan,
        uncaptured: Callable[[], Launch],
        inputs: Arrays,
        outputs: Arrays,
        workspaces: Arrays,
        control: RunControl,
    ) -> Arrays:
        if self._obstacle:
            return uncaptured()(inputs, outputs, workspaces, control)
        with graph_lock, self._queue.selected():
            if captured := self._find(plan, inputs):
                results = self._replay(captured, plan, inputs)
                if self._sequence.guards:
                    watch(self._queue, control, captured.fault_words, self._sequence.guards, plan.sizes)
                return results
            is_due = self._comes_again(plan.key)
        # This also has the libraries make their handles and plans, which they cannot do within a capture.
        expected = uncaptured()(inputs, outputs, workspaces, control)
        if is_due:
            with graph_lock, self._queue.selected():
                try:
                    self._try_to_capture(plan, inputs, expected)
                except _Mismatch:
                    self._seen[plan.key] = _DROPPED
                    # The replay has written to the rooms as well.
                    return uncaptured()(inputs, outputs, workspaces, control)
        return expected

    def _find(self, plan: _Plan, inputs: Arrays) -> Captured | None:
        captured = self._graphs.entries.get(plan.key)
        if captured and all(_place_of(inputs[index]) == place for index, place in captured.residents.items()):
            return captured
        self._graphs.entries.pop(plan.key, None)
        places = {index: _place_of(inputs[index]) for index in self._resident}
        self._resident = {index: place for index, place in places.items() if self._resident[index] in (None, place)}
        return None

    def _comes_again(self, key: Key) -> bool:
        if key in self._seen:
            return True
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen[key] = ""
        return False

    def _try_to_capture(self, plan: _Plan, inputs: Arrays, expected: Arrays) -> None:
        if self._obstacle or self._seen.get(plan.key) or plan.key in self._graphs.entries:
            return
        try:
            self._graphs.admit(plan.key, partial(self._capture, plan, inputs, expected))
        except _Mismatch:
            raise
        except torch.OutOfMemoryError:
            self._seen[plan.key] = "a capture failed for lack of memory"
            self._graphs.clear()
        except Exception as error:
            headline = str(error).partition("\n")[0]
            self._obstacle = f"a capture failed with {type(error).__name__}: {headline}"

    def _capture(self, plan: _Plan, inputs: Arrays, expected: Arrays) -> Captured:
        queue, call = self._queue, self._sequence.bind(plan.capacity)
        # A tensor that is made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            shifts = Shifts(self._sequence.shifted_inputs(plan.capacity), inputs, queue.device)
            copied = {
                index: buffer.allocate(queue.device)
                for index, buffer in enumerate(self._inputs.buffers(plan.capacity))
                if index not in self._resident and index not in shifts.origins
            }
            read = list((dict(enumerate(inputs)) | copied | shifts.origins).values())
            table = queue.upload(plan.table)

            def work() -> tuple[Sequence[Tensor], Tensor]:
                # At least one word, since Torch warns of a graph with no kernel in it, as one of views alone would be.
                fault_words = queue.no_words.new_zeros(max(len(self._sequence.guards), 1))
                return call(read, table, fault_words), fault_words

            graph, (results, fault_words) = self._graphs.capture(work)
        residents = {index: _place_of(inputs[index]) for index in self._resident}
        captured = Captured(graph, copied, residents, shifts, table, results, fault_words, plan.table)
        if not agree(self._replay(captured, plan, inputs), expected, self._tolerance):
            raise _Mismatch
        return captured

    def _replay(self, captured: Captured, plan: _Plan, inputs: Arrays) -> Arrays:
        copy_all((plan.inputs[index].within(tensor), inputs[index]) for index, tensor in captured.inputs.items())
        rooms = {index: dense(inputs[index], DEFAULT_LAYOUT) for index in captured.shifts.origins}
        table = captured.shifts.written_into(plan.table, list(rooms.values())) if rooms else plan.table
        if captured.table_source is not table:
            captured.table.copy_(table, non_blocking=True)
            captured.table_source = table
        captured.graph.replay()
        results, copies = [], []
        for home, buffer, tensor in zip(self._result_homes, plan.outputs, captured.outputs, strict=True):
            if home in rooms:
                results.append(rooms[home])
            else:
                results.append(buffer.allocate(self._queue.device))
                copies.append((results[-1], buffer.within(tensor)))
        copy_all(copies)
        return results


def _place_of(tensor: Tensor) -> Place:
    return tensor.data_ptr(), tensor.stride()
