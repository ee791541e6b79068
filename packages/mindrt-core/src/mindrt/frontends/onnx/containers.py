"""Sequences and optionals. The IR has tensors only, so these exist while a graph is built, and are made of tensors.

A sequence is a plain list for as long as its length is known. Through control flow, or at a position that the run
decides, it becomes two tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.ir import Shape, Value, constant, defer, dims, dtypes, from_elements, require
from mindrt.ir.scope import current


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known."""

    elements: tuple[Value, ...]

    def __repr__(self) -> str:
        return "a sequence"


@dataclass(frozen=True)
class Stacked:
    """A sequence whose length the run decides. When it is empty, its dtype and rank mean nothing."""

    data: Value
    """The elements along the first axis, each padded at its ends to the largest sizes."""
    shapes: Value
    """int64[length, rank]: each element's own sizes."""
    shortcut: Callable[[Value], Value] | None = None
    """Gives the element at a position directly, where there is a way that knows more of its shape."""

    def __repr__(self) -> str:
        return "a sequence"


@dataclass(frozen=True)
class Maybe:
    """An optional. When nothing is `present`, its content is a stand-in of the right kind."""

    present: Value
    content: Value | Listed | Stacked

    def __repr__(self) -> str:
        return "an optional"


def when_typed(build: Callable[..., Value], *inputs: Value) -> Value:
    return defer(lambda *typed: [build(*typed)], inputs, 1)[0]


def stacked(sequence: Listed | Stacked) -> Stacked:
    if isinstance(sequence, Stacked):
        return sequence
    data, shapes = defer(_stack, sequence.elements, 2)
    return Stacked(data, shapes)


def _stack(*elements: Value) -> Sequence[Value]:
    if not elements:
        return constant([], dtypes.FLOAT32), op.full((0, 0), 0, dtypes.INT64)
    if len({element.rank for element in elements}) > 1:
        raise UnsupportedError(
            f"{current().place}: a sequence that is changed or indexed at run time must have elements of one rank."
        )
    shapes = [from_elements(element.shape, (1, element.rank)) for element in elements]
    return concat_padded([op.expand_dims(element, 0) for element in elements]), op.concat(*shapes, axis=0)


def concat_padded(parts: Sequence[Value]) -> Value:
    """`parts` joined along the first axis, after padding the others to the largest sizes."""
    largest = [reduce(dims.maximum, sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    return op.concat(*(padded(part, (part.shape[0], *largest)) for part in parts), axis=0)


def padded(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    extra = tuple(wanted - size for wanted, size in zip(shape, x.shape, strict=True))
    return op.pad(x, constant(dtypes.zero(x.dtype)), before=(0,) * x.rank, after=extra)


def to_tensors(items: Iterable[object], likes: Iterable[object]) -> list[Value]:
    """The tensors that carry `items` through control flow, each in the form of its counterpart among `likes`."""
    return [tensor for item, like in zip(items, likes, strict=True) for tensor in _parts(item, like)]


def _parts(item: object, like: object) -> Sequence[Value]:
    present, content = (item.present, item.content) if isinstance(item, Maybe) else (None, item)
    if isinstance(like, Maybe):
        return present or constant(True), *_parts(content, like.content)
    require(isinstance(content, Value) == isinstance(like, Value), "a tensor and a sequence cannot share one place")
    if isinstance(content, Listed | Stacked):
        sequence = stacked(content)
        return sequence.data, sequence.shapes
    require(isinstance(content, Value), "a required input is missing")
    return [content] if isinstance(content, Value) else []


def from_tensors(tensors: Iterator[Value], likes: Iterable[object]) -> list[object]:
    """The inverse of `to_tensors`. It takes no more of `tensors` than it needs."""

    def content(like: object) -> Value | Stacked:
        return next(tensors) if isinstance(like, Value) else Stacked(next(tensors), next(tensors))

    return [Maybe(next(tensors), content(like.content)) if isinstance(like, Maybe) else content(like) for like in likes]
