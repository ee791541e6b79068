"""Runs the nodes that can do without padding on the real tokens alone, gathered into one sentence."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Set
from dataclasses import replace
from itertools import islice

from mindrt.backend import Builder, Fusion, Graph, InputError, Node, Origin, PassContext, Value, at, dtypes
from mindrt.backend import operators as op
from mindrt_graphkernel.padding.needs import Needs, Obstacle
from mindrt_graphkernel.padding.places import Place, Places, Source
from mindrt_graphkernel.padding.regions import ATTENTIONS, is_product, rebuilt, resized, worthwhile
from mindrt_graphkernel.padding.tokens import Tokens, zero_unless

_MOST_OBSTACLES = 3
"""That `explain()` names."""
_MOST_MASKS = 4
"""Of a graph's inputs that are tried, since each takes a pass over it."""
_MOST_STEPS = 64
"""From a mask to where it is used."""
_ON_THE_WAY = (Fusion.VIEW, Fusion.ELEMENTWISE, Fusion.REDUCTION)


def skip_padding(graph: Graph, context: PassContext) -> Graph:
    if not context.outermost:
        return graph
    device = context.device
    fusion = device.fusion if device else None
    can_pack = context.options.fuse and fusion is not None and op.packed_attention in fusion.anchors
    if (name := context.options.skip_padding) is not None:
        places = Places(graph, _mask_named(graph, name))
        return _skip(graph, places, context, is_asked=True) if can_pack else _only_zeros(graph, places, context)
    # An input that is a mask of one position would hide nothing, or all.
    masks = (it for it in graph.inputs if _could_be_mask(it) and it.shape[1] != 1 and _masks_rows(graph, it))
    notes: tuple[str, ...] = ()
    for mask in islice(masks, _MOST_MASKS * can_pack):
        result = _skip(graph, Places(graph, mask), context, is_asked=False)
        if result.nodes is not graph.nodes:
            return result
        # Floats that scale rows are seldom a mask.
        if not notes and mask.dtype not in dtypes.FLOATS:
            notes = result.padding
    return replace(graph, padding=notes) if notes else graph


def _could_be_mask(value: Value) -> bool:
    return value.known_type is not None and value.rank == 2 and value.dtype in dtypes.ALL


def _mask_named(graph: Graph, name: str) -> Value:
    mask = next((value for value in graph.inputs if value.name == name), None)
    if mask is None:
        names = ", ".join(repr(value.name) for value in graph.inputs)
        raise InputError(f"skip_padding names {name!r}, but the model's inputs are {names or 'none'}.")
    if not _could_be_mask(mask):
        found = mask.known_type or "of unknown rank"
        raise InputError(f"skip_padding needs a mask of shape [sentences, positions], but input {name!r} is {found}.")
    return mask


def _masks_rows(graph: Graph, source: Value) -> bool:
    """A quick look at whether an input leads to the mask of an attention, or is repeated for the numbers of a row."""
    reached = [source]
    for value in reached:
        for node in graph.consumers.get(value, ()):
            if node.operator in ATTENTIONS and value in node.inputs[3:]:
                return True
            weighs = node.operator in (op.multiply, op.where, op.matmul) and value.rank > 2
            if weighs and any(it.producer and it not in reached for it in node.inputs):
                return True
            if node.operator.fusion in _ON_THE_WAY and len(reached) < _MOST_STEPS:
                reached += [] if node.output in reached else [node.output]
    return False


def _skip(graph: Graph, places: Places, context: PassContext, *, is_asked: bool) -> Graph:
    needs = Needs(graph, places, context, is_asked=is_asked)
    chosen = worthwhile(graph, {*needs.rowwise, *needs.attentions})
    notes = tuple(_notes(graph, places, needs, chosen))
    if not (chosen or is_asked):
        return replace(graph, padding=notes)
    with Builder(context.folder) as builder:
        outputs = _Packer(graph, places, needs, chosen, builder).outputs() if chosen else None
    if outputs is None:
        return replace(_only_zeros(graph, places, context), padding=notes)
    return replace(rebuilt(graph, builder, outputs), padding=notes)


def _only_zeros(graph: Graph, places: Places, context: PassContext) -> Graph:
    with Builder() as builder:
        builder.nodes += graph.nodes
        outputs = [_zero_at_padding(value, value, places) for value in graph.outputs]
    cause = "the device has no kernels for packed tokens" if context.options.fuse else "fusion is off"
    return replace(rebuilt(graph, builder, outputs), padding=(f"computed, and then set to zero, since {cause}",))


def _zero_at_padding(output: Value, computed: Value, places: Places) -> Value:
    if (place := places.get(output)) is None or output.dtype not in dtypes.ALL:
        return computed
    with at(Origin("the zeros of skip_padding")):
        return zero_unless(op.cast(places.mask, dtypes.BOOL), computed, place)


def _notes(graph: Graph, places: Places, needs: Needs, chosen: Set[Node]) -> Iterator[str]:
    name, is_asked = places.mask.name, needs.is_asked
    products = [node for node in graph.nodes if is_product(node) and places.get(node.outputs[0])]
    if packed := sum(node in chosen for node in products):
        yield f"left out of {packed} of {len(products)} products, where input {name!r} is 0"
    elif is_asked and not products:
        yield f"computed, since no product has the axes of input {name!r}, which is {places.mask.type}"
    # The later an obstacle is, the more it holds up.
    whole = (node for node in reversed(products) if node not in chosen)
    counts = Counter(needs.obstacles.get(node.outputs[0], Obstacle(node, "mixes positions")) for node in whole)
    obstacles = list(counts.items())
    for (node, reason), count in obstacles[:_MOST_OBSTACLES]:
        advice = "" if node or is_asked else f". skip_padding={name!r} would leave it out"
        yield f"computed in {_products(count)}, since {_name_of(node)} {reason}{advice}"
    if others := obstacles[_MOST_OBSTACLES:]:
        yield f"computed in {_products(sum(count for _, count in others))}, because of {len(others)} other nodes"


def _name_of(node: Node | None) -> str:
    """A recognised pattern goes by its last node."""
    if node is None:
        return "an output"
    return str(node.origins[-1]) if node.origins else node.operator.name


def _products(count: int) -> str:
    return "1 product" if count == 1 else f"{count} products"


class _Packer:
    """Builds the new graph. Its methods take the old graph's nodes and values."""

    def __init__(self, graph: Graph, places: Places, needs: Needs, chosen: Set[Node], builder: Builder) -> None:
        self._graph = graph
        self._places = places
        self._needs = needs
        self._chosen = chosen
        self._builder = builder
        self._renamed: dict[Value, Value] = {}
        self._packed: dict[Value, Value] = {}

    def outputs(self) -> list[Value]:
        graph = self._graph
        self._tokens = self._find_tokens()
        for node in graph.nodes:
            with at(*node.origins):
                self._add(node)
        if not self._needs.is_asked:
            return list(map(self._padded, graph.outputs))
        return [_zero_at_padding(it, self._padded(it, zeros=False), self._places) for it in graph.outputs]

    def _find_tokens(self) -> Tokens:
        places, needs, mask = self._places, self._needs, self._places.mask
        read = {position for node, position in needs.reads.items() if node.inputs[0].producer in self._chosen}
        has_other_queries = any(node in self._chosen and not packs for node, packs in needs.attentions.items())
        # A NaN or a huge number that is fed in the padding gets past the mask, and must still do so.
        # An input that no node reads may be a state's cache, which is given without its numbers.
        fed = (it for it in self._graph.inputs if it is not mask and it.known_type and self._graph.consumers.get(it))
        numbers = [it for it in fed if it.dtype in dtypes.FLOATS and places.length in it.shape]
        with at(Origin(f"input {mask.name!r}")):
            return Tokens(
                mask,
                [] if needs.is_asked else numbers,
                read=tuple(sorted(read)),
                keeps_empty=has_other_queries,
                only_ends=needs.ranges.counts_tokens,
            )

    def _add(self, node: Node) -> None:
        if node in self._chosen and node in self._needs.attentions:
            packs_queries = self._needs.attentions[node]
            (self._packed if packs_queries else self._renamed)[node.output] = self._attend(node, packs_queries)
        elif node in self._chosen:
            place = self._place_of(node.output)
            sources = zip(node.inputs, self._needs.rowwise[node], strict=True)
            inputs = [self._operand(value, source, place, node.output.rank) for value, source in sources]
            if node.operator.fusion is Fusion.GATHER and not self._needs.is_asked:
                inputs[1] = self._checked_indices(node) or inputs[1]
            self._packed[node.output] = resized(node, inputs, place.sizes(1, self._tokens.count))
        elif node in self._needs.reads and node.inputs[0] in self._packed:
            self._renamed[node.output] = self._read(node)
        else:
            results = self._builder.append(node.clone(map(self._padded, node.inputs)))
            self._renamed.update(zip(node.outputs, results, strict=True))

    def _checked_indices(self, gather: Node) -> Value | None:
        """The real tokens' indices, from a look-up that fails if one in the padding is out of range."""
        table, indices = gather.inputs
        place = self._needs.rowwise[gather][1].place
        positions = op.iota(size=table.shape[gather.attribute("axis", int)])
        return place and self._tokens.pack(op.take(positions, self._padded(indices), axis=0), place)

    def _place_of(self, value: Value) -> Place:
        place = self._places.get(value)
        assert place
        return place

    def _operand(self, value: Value, source: Source, place: Place, rank: int) -> Value:
        if source.place:
            return self._real(value, source.place)
        is_shared = source.batch is None and source.length is None
        return self._padded(value) if is_shared else self._tokens.spread(self._padded(value), source, place, rank)

    def _real(self, value: Value, place: Place) -> Value:
        return self._packed.get(value) or self._tokens.pack(self._padded(value), place)

    def _padded(self, value: Value, *, zeros: bool = True) -> Value:
        if value not in self._packed:
            return self._renamed.get(value, value)
        place, tokens = self._place_of(value), self._tokens
        rows = tokens.unpack(self._packed[value], place, tokens.slots)
        return zero_unless(tokens.are_kept(tokens.slots), rows, place) if zeros else rows

    def _read(self, cut: Node) -> Value:
        (source,) = cut.inputs
        place, starts = self._place_of(source), cut.dims("starts")
        slots = op.narrow(self._tokens.slots, 1, starts[place.length], cut.output.shape[place.length])
        rows = self._tokens.unpack(self._packed[source], place, slots)
        return op.strided_slice(rows, **{**cut.attributes, "starts": op.with_size(starts, place.length, 0)})

    def _attend(self, node: Node, packs_queries: bool) -> Value:
        tokens, place = self._tokens, self._places.at(0, 2)
        query, key, value, *masks = node.inputs
        masks = [tokens.real_first(self._padded(mask), 3) for mask in masks]
        if packs_queries:
            masks = [tokens.real_first(mask, 2) for mask in masks]
        return op.packed_attention(
            self._real(query, place) if packs_queries else self._padded(query),
            self._real(key, place),
            self._real(value, place),
            tokens.starts,
            *masks[:2],
            *map(tokens.count_before, masks[2:]),
            length=self._places.length,
            packs_queries=packs_queries,
            **node.attributes,
        )
