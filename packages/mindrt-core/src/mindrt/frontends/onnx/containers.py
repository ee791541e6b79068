"""Sequences and optionals. The IR has tensors only, so these exist while a graph is built, and are made of tensors.

A sequence is a plain list for as long as its length is known. Through control flow, or at a position that the run
decides, it becomes two tensors. What comes from the caller or goes to the caller is in a box, on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from mindrt import operators as op
from mindrt.errors import ModelError, UnsupportedError
from mindrt.ir import Shape, Value, constant, defer, dims, dtypes, from_elements, require
from mindrt.ir.scope import current
from mindrt.ir.signature import ContainerType, TensorType

_ANYTHING = TensorType(None, None)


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
class Boxed:
    """A sequence in a box. Its elements may differ in rank."""

    box: Value
    element: TensorType = _ANYTHING
    """Only for the model's signature."""

    def __repr__(self) -> str:
        return "a sequence"


@dataclass(frozen=True)
class Map:
    """A map, which is always in a box."""

    box: Value
    type: ContainerType

    def __repr__(self) -> str:
        return "a map"


@dataclass(frozen=True)
class Maybe:
    """An optional. When nothing is `present`, its content is a stand-in of the right kind."""

    present: Value
    content: Value | Listed | Stacked | Boxed | Map

    def __repr__(self) -> str:
        return "an optional"


def when_typed(build: Callable[..., Value], *inputs: Value) -> Value:
    return defer(lambda *typed: [build(*typed)], inputs, 1)[0]


def boxed(sequence: Listed | Stacked | Boxed) -> Boxed:
    if isinstance(sequence, Listed):
        known = {element.dtype for element in sequence.elements if element.known_type}
        require(len(known) <= 1, "the elements of a sequence must have one dtype")
        return Boxed(when_typed(op.box_sequence, *sequence.elements), TensorType(next(iter(known), None), None))
    if isinstance(sequence, Stacked):
        return Boxed(when_typed(op.box_rows, sequence.data, sequence.shapes))
    return sequence


def with_boxes(item: object) -> object:
    """`item`, with any sequence in it in a box."""
    if isinstance(item, Maybe) and isinstance(item.content, Listed | Stacked):
        return Maybe(item.present, boxed(item.content))
    return boxed(item) if isinstance(item, Listed | Stacked) else item


def from_caller(value: Value, declared: TensorType) -> Value | Boxed | Map | Maybe:
    """What an input of the model stands for."""
    if not isinstance(declared, ContainerType):
        return value
    if declared.kind != "optional":
        return Boxed(value, declared.content) if declared.kind == "sequence" else Map(value, declared)
    type = declared.content
    if isinstance(type, ContainerType):
        content = from_caller(value, type)
    elif type.dtype is None or type.shape is None:
        content = op.unbox_any(value)
    else:
        shape = tuple(size if isinstance(size, int) else None for size in type.shape)
        content = op.unbox(value, dtype=type.dtype, shape=shape)
    return content if isinstance(content, Maybe) else Maybe(op.box_is_present(value), content)


def for_caller(item: object) -> tuple[Value, TensorType]:
    """The tensor or the box that takes an output of the model to the caller, and what is known to be in it."""
    match with_boxes(item):
        case Value() as tensor:
            return tensor, TensorType.of(tensor.known_type)
        case Boxed(box, element):
            return box, ContainerType("sequence", element)
        case Map(box, type):
            return box, type
        case Maybe(present, content):
            value, inner = for_caller(content)
            return when_typed(op.box_optional, present, value), ContainerType("optional", inner)
    raise ModelError(f"{current().place} has no value.")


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
    if isinstance(content, Listed | Stacked) and isinstance(like, Listed | Stacked):
        sequence = stacked(content)
        return sequence.data, sequence.shapes
    content = with_boxes(content)
    if isinstance(content, Boxed | Map):
        fits = isinstance(like, Boxed) if isinstance(content, Boxed) else getattr(like, "type", None) == content.type
        require(fits, "{} and {} of another kind cannot share one place", content, like)
        return [content.box]
    require(isinstance(content, Value), "a required input is missing")
    return [content] if isinstance(content, Value) else []


def from_tensors(tensors: Iterator[Value], likes: Iterable[object]) -> list[object]:
    """The inverse of `to_tensors`. It takes no more of `tensors` than it needs."""

    def content(like: object) -> Value | Stacked | Boxed | Map:
        if isinstance(like, Boxed | Map):
            return replace(like, box=next(tensors))
        return next(tensors) if isinstance(like, Value) else Stacked(next(tensors), next(tensors))

    return [Maybe(next(tensors), content(like.content)) if isinstance(like, Maybe) else content(like) for like in likes]
