"""Inputs that disagree on a size that has one name.

mindrt refuses them. onnxruntime does not look, and carelessly exported models count on that, so a session that meets
such inputs compiles its model again without the names.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from mindrt.ir.signature import TensorType
from mindrt.model import Model

SharedSizes = list[list[tuple[str, int]]]
"""For each name that several axes bear, their inputs and positions."""


def disagree(shared: SharedSizes, feeds: Mapping[str, object]) -> bool:
    return any(len({_size(feeds.get(name), axis) for name, axis in places} - {None}) > 1 for places in shared)


def shared_sizes(inputs: Mapping[str, TensorType]) -> SharedSizes:
    places = defaultdict(list)
    for name, type in inputs.items():
        for axis, size in enumerate(type.shape or ()):
            if isinstance(size, str):
                places[size].append((name, axis))
    return [group for group in places.values() if len(group) > 1]


def _size(feed: object, axis: int) -> int | None:
    """None for a feed that has no such axis, which the Model will report."""
    while isinstance(feed, list | tuple):
        if not axis or not feed:
            return None if axis else len(feed)
        feed, axis = feed[0], axis - 1
    shape = getattr(feed, "shape", ())
    return shape[axis] if axis < len(shape) else None


def without_size_names(model: Model) -> Model:
    from mindrt.frontends.onnx import OnnxSource

    source = model.source
    assert isinstance(source, OnnxSource)
    graph = source.model.graph
    declared = tuple(
        replace(type, shape=type.shape and tuple(size if isinstance(size, int) else None for size in type.shape))
        for type in graph.declared_inputs
    )
    nameless = replace(source.model, graph=replace(graph, declared_inputs=declared))
    return Model(replace(source, model=nameless), model.options)
