"""Clusters of nodes, kept in an order in which they can run, so that no merge can create a cycle."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from mindrt.backend import Node, Value

_MOST_READERS = 64
"""A cluster that more read is never moved, since finding out whether it may be would make the pass quadratic."""


@dataclass(eq=False)
class Cluster:
    """Nodes that will be one kernel. Each runs after its `sources` and before its `readers`, by `position`."""

    nodes: list[Node]
    position: int
    floor: int
    """The position of the last node before it that binds a size or has an effect. It cannot move above that."""
    inputs: set[Value]
    """What its nodes read through their free views, and do not compute."""
    sources: set[Cluster] = field(default_factory=set)
    readers: set[Cluster] = field(default_factory=set)


class Clustering:
    """Starts with a cluster for each node, in the graph's order, and merges neighbours."""

    def __init__(self) -> None:
        self._of: dict[Node, Cluster] = {}
        self._floor = -1

    def of(self, value: Value) -> Cluster | None:
        """The cluster that computes `value`."""
        return self._of.get(value.producer) if value.producer else None

    def add(self, node: Node, inputs: Iterable[Value]) -> Cluster:
        cluster = self._of[node] = Cluster([node], len(self._of), self._floor, set(inputs))
        cluster.sources.update(filter(None, map(self.of, cluster.inputs)))
        for source in cluster.sources:
            source.readers.add(cluster)
        if node.defines or node.has_effects:
            self._floor = cluster.position
        return cluster

    @staticmethod
    def meeting_point(source: Cluster, reader: Cluster) -> int | None:
        """The position at which the two could run as one, if either can move to the other.

        A path from one to the other through a third cluster, which would become a cycle, holds both in place.
        """
        if source.position >= reader.position:
            return None
        others = (other.position for other in reader.sources if other is not source)
        if max(others, default=-1) < source.position and reader.floor < source.position:
            return source.position
        if len(source.readers) <= _MOST_READERS and all(other.position >= reader.position for other in source.readers):
            return reader.position
        return None

    def merge(self, source: Cluster, reader: Cluster) -> Cluster:
        """Make `reader` part of `source`, at their meeting point."""
        position = self.meeting_point(source, reader)
        if position is None:
            raise ValueError("merging these clusters would create a cycle")
        source.nodes += reader.nodes
        source.position, source.floor = position, max(source.floor, reader.floor)
        self._of.update(dict.fromkeys(reader.nodes, source))
        source.inputs = {value for value in source.inputs | reader.inputs if self.of(value) is not source}
        for other in reader.sources:
            other.readers.discard(reader)
            if other is not source:
                other.readers.add(source)
                source.sources.add(other)
        for other in reader.readers:
            other.sources.discard(reader)
            other.sources.add(source)
            source.readers.add(other)
        return source

    def in_order(self) -> list[Cluster]:
        return sorted(set(self._of.values()), key=lambda cluster: cluster.position)
