"""Finds a graph's caches, and rewrites it to extend them in buffers with room to spare.

    present = concat(past, rows)     becomes     room = write_rows(room, rows, at the length of past)
                                                 present = the first rows of room

The room takes the place of `present` among the outputs. `past` stays among the inputs, but only for its shape.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from mindrt import operators as op
from mindrt.device.context import DeviceContext
from mindrt.ir import (
    Builder,
    Dim,
    Folder,
    Graph,
    Node,
    Renaming,
    Symbol,
    Value,
    ValueType,
    decompose,
    dims,
    dtypes,
    from_elements,
    require,
    rewrite,
)
from mindrt.ir.caches import FILLED, MARKS, OUTGROWN, Cache
from mindrt.ir.signature import Signature, TensorType


def with_caches(
    graph: Graph, signature: Signature, in_rooms: Collection[str], device: DeviceContext, folder: Folder | None
) -> tuple[Graph, Signature]:
    """The signature lists the graph's caches. If any inputs are to be kept `in_rooms`, it lists only those."""
    caches = tuple(_find_caches(graph, signature, device))
    if caches and not _is_typed(graph):
        caches = ()
    if in_rooms:
        chosen = tuple(cache for cache in caches if cache.input in in_rooms)
        graph, signature = _Rooms(graph, signature, chosen).rewritten(folder)
    else:
        signature = replace(signature, caches=caches)
    if any(node.operator is op.continue_cache for node in graph.nodes):
        # Passes can then share among the layers what they all compute alike.
        graph = rewrite(graph, lambda node: decompose(node) if node.operator is op.continue_cache else None, folder)
    return graph, signature


def _find_caches(graph: Graph, signature: Signature, device: DeviceContext) -> Iterator[Cache]:
    names = dict(zip(graph.inputs, signature.inputs, strict=True))
    shapes = [value.shape for value in graph.inputs if value.known_type]
    bound = {size for shape in shapes for size in shape if isinstance(size, Symbol)}
    for output, present in zip(signature.outputs, graph.outputs, strict=True):
        node = present.producer
        if not (node and node.operator in (op.concat, op.continue_cache) and len(node.inputs) > 1):
            continue
        past, *rest = node.inputs
        if past not in names or len(graph.consumers[past]) > 1 or past in graph.outputs:
            continue
        revised = node.operator is op.continue_cache
        axis = _axis_of(node)
        added = sum(rows.shape[axis] for rows in (rest[:1] if revised else rest))
        is_known_ahead = dims.symbols_of([added]) <= bound
        # A concatenation onto an input of one fixed length cannot be fed back.
        can_follow = revised or not isinstance(past.shape[axis], int)
        if is_known_ahead and can_follow and graph.outputs.count(present) == 1 and _can_write(device, node):
            yield Cache(names[past], output, axis, added, revised)


def _axis_of(node: Node) -> int:
    return node.attribute("axis", int) if node.operator is op.concat else 2


def _can_write(device: DeviceContext, node: Node) -> bool:
    past, rows, *_ = node.inputs
    if past.dtype not in dtypes.ALL or not (device.stores(past.dtype) and device.stores(dtypes.INT64)):
        return False
    starts = Value(ValueType(dtypes.INT64, () if node.operator is op.concat else past.shape[:1]))
    write = Node(op.write_rows, (past, rows, starts), {"axis": _axis_of(node)}, (Value(past.type),))
    return device.declines(write) is None


class _Rooms:
    """Builds the graph anew. After its own inputs come the rooms and `FILLED`, and after its outputs `MARKS`."""

    def __init__(self, graph: Graph, signature: Signature, caches: Sequence[Cache]) -> None:
        self._graph = graph
        self._signature = replace(signature, caches=tuple(caches))
        inputs = dict(zip(signature.inputs, graph.inputs, strict=True))
        self._caches = {inputs[cache.input]: cache for cache in caches}
        self._rooms: dict[Value, Value] = {}
        self._capacities: dict[tuple[Dim, Dim], Symbol] = {}
        self._first_sequences: dict[Value, Dim] = {}
        """For each revised cache, where its part of `FILLED` begins."""
        sequences: Dim = 0
        for past, cache in self._caches.items():
            # Caches that grow alike share their capacity, so that their layers stay alike.
            growth = (past.shape[cache.axis], cache.added)
            capacity = self._capacities.setdefault(growth, Symbol("capacity", cache.room))
            self._rooms[past] = Value(ValueType(past.dtype, op.with_size(past.shape, cache.axis, capacity)), cache.room)
            if cache.revised:
                self._first_sequences[past] = sequences
                sequences += past.shape[0]
        self._filled = Value(ValueType(dtypes.INT64, (sequences,)), FILLED)
        self._starts: dict[Value, Value] = {}
        self._lengths: dict[Value, Dim] = {}

    def rewritten(self, folder: Folder | None) -> tuple[Graph, Signature]:
        graph = self._graph
        renamed = Renaming()
        written: dict[Value, Value] = {}
        with Builder(folder) as builder:
            for check in graph.checks:
                builder.require(check)
            for old in graph.nodes:
                node = renamed.clone(old)
                builder.origins = node.origins
                if node.inputs and node.inputs[0] in self._caches:
                    written[old.output], renamed[old.output] = self._write(node)
                else:
                    renamed.replace_outputs(old, builder.append(node))
            inputs = {room.name: room for room in self._rooms.values()}
            outputs = {}
            if revised := self._first_sequences:
                inputs[FILLED] = self._filled
                lengths = from_elements([self._lengths[past] for past in revised])
                outputs[MARKS] = op.concat(*(self._starts[past] for past in revised), lengths, axis=0)
        graph = replace(
            graph,
            inputs=(*graph.inputs, *inputs.values()),
            outputs=(*(written.get(it) or renamed.get(it, it) for it in graph.outputs), *outputs.values()),
            nodes=tuple(builder.nodes),
            checks=tuple(builder.checks.values()),
            defines=graph.defines.union(self._capacities.values()),
        )
        signature = self._signature
        return graph, replace(
            signature,
            inputs={**signature.inputs, **{name: TensorType.of(it.type) for name, it in inputs.items()}},
            outputs={**signature.outputs, **{name: TensorType.of(it.type) for name, it in outputs.items()}},
        )

    def _write(self, node: Node) -> tuple[Value, Value]:
        """The room with the new rows, and the part of it that stands for the node's result."""
        past, *rest = node.inputs
        axis = self._caches[past].axis
        room = self._rooms[past]
        length = node.output.shape[axis]
        require(dims.less_equal(length, room.shape[axis]), OUTGROWN)
        if node.operator is op.concat:
            rows = op.concat(*rest, axis=axis) if len(rest) > 1 else rest[0]
            starts = op.scalar_of(past.shape[axis])
        else:
            rows, wanted = rest
            self._starts[past] = op.broadcast_to(wanted, shape=past.shape[:1])
            self._lengths[past] = length
            # A run that would change filled rows has to be made again without rooms, and must do no harm before.
            filled = op.narrow(self._filled, 0, self._first_sequences[past], past.shape[0])
            starts = op.maximum(self._starts[past], filled)
        room = op.write_rows(room, rows, starts, axis=axis)
        shape = node.output.shape
        return room, op.strided_slice(room, starts=(0,) * len(shape), shape=shape, steps=(1,) * len(shape))


def _is_typed(graph: Graph) -> bool:
    nodes_are = all(it.operator is not op.deferred and all(map(_is_typed, it.bodies.values())) for it in graph.nodes)
    return nodes_are and all(value.known_type for value in graph.inputs)
