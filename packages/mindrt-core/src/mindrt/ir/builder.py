"""Builds a graph node by node: checks types, evaluates shape arithmetic, folds constants and merges repeats."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from mindrt.errors import OperandError
from mindrt.ir import dims, dtypes, intrinsics, overflow
from mindrt.ir.dims import Shape
from mindrt.ir.dtypes import Array, DType
from mindrt.ir.expressions import LARGEST_SIZE, Dim, Expression, Symbol, terms_of
from mindrt.ir.graph import Check, Graph, Node, Origin, Value, name_origins
from mindrt.ir.operator import Fusion, Operand, Operator
from mindrt.ir.scope import ACTIVE, current
from mindrt.ir.types import ValueType, View

Folder: TypeAlias = Callable[[Node], Sequence[Array] | None]
"""Computes a node whose inputs are all constant, or returns None to leave it in the graph."""

MOST_ELEMENTS = 64
"""Integer tensors up to this size are followed element by element."""
MOST_AXES = 32


class Builder:
    """A graph under construction. Within `with builder:`, operators add their nodes to it.

    A builder with a `parent` builds a body: each outer value that it reads becomes one more input.
    """

    def __init__(self, folder: Folder | None = None, parent: Builder | None = None) -> None:
        self.folder: Folder | None = parent.folder if parent else folder
        self.parent = parent
        self.origins: tuple[Origin, ...] = parent.origins if parent else ()
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.checks: dict[Dim, Check] = {}
        self.captured: dict[Value, Value] = {}
        """Each outer value that this body reads, and the input that stands for it."""
        self._own: set[Value] = set()
        self._entry_symbols: set[Symbol] = set()
        self._new_symbols: list[Symbol] = []
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._read: dict[Value, Shape] = {}
        self._operator = ""

    def __enter__(self) -> Builder:
        self._token = ACTIVE.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        ACTIVE.reset(self._token)

    @property
    def place(self) -> str:
        return name_origins(self.origins) if self.origins else self._operator

    def input(self, type: ValueType | None, name: str = "", defines: Iterable[Symbol] | None = None) -> Value:
        """Add an input. A run binds `defines` from its shape: by default, every symbol that is a size of it."""
        if type and (excess := _excess(type.shape)):
            raise OperandError(f"input {name!r} has {excess}.")
        if defines is None:
            defines = [size for size in type.shape if isinstance(size, Symbol)] if type else []
        self._entry_symbols.update(defines)
        self.inputs.append(Value(type, name))
        self._own.add(self.inputs[-1])
        return self.inputs[-1]

    def constant(self, array: Array, name: str = "") -> Value:
        array = array.view()
        array.flags.writeable = False
        value = Value(ValueType(array.dtype, array.shape), name, constant=array)
        if array.size > MOST_ELEMENTS:
            return value
        return self._known.setdefault((array.dtype, array.shape, array.tobytes()), (value,))[0]

    def add(
        self, operator: Operator, operands: Sequence[Operand | None], attributes: Mapping[str, object]
    ) -> tuple[Value, ...]:
        """Add a node, unless its outputs are known already or can be computed now."""
        self._operator = operator.name
        inputs = self._lift(operands)
        attributes = {**operator.defaults, **attributes}
        self._new_symbols = []
        result = operator.type_rule(*inputs, **attributes)
        node = Node(operator, inputs, attributes, (), self.origins, tuple(self._new_symbols))
        node.outputs = tuple(Value(type, "", node) for type in ([result] if isinstance(result, ValueType) else result))
        for output in node.outputs:
            if output.known_type and (excess := _excess(output.shape)):
                raise OperandError(f"{self.place}: the result has {excess}.")
        if node.defines and operator.fusion is Fusion.OPAQUE and not (operator.effects or operator.random):
            # Nothing speaks of its new sizes yet, so an earlier twin can stand in for it, sizes and all.
            key = (operator, inputs, frozenset(attributes.items()))
            if key not in self._known:
                self._known[key] = self._keep(node)
            return self._known[key]
        return self.append(node)

    def append(self, node: Node) -> tuple[Value, ...]:
        """Add a node whose outputs are already typed. A node with a selected kernel is added as it is."""
        operator = node.operator
        if not (
            node.info or node.defines or operator.effects or operator.random or operator.fusion is Fusion.STRUCTURAL
        ):
            key = (operator, node.inputs, frozenset(node.attributes.items()))
            if key not in self._known:
                self._known[key] = self._evaluate(node) or self._keep(node)
            return self._known[key]
        return self._keep(node)

    def require(self, check: Check) -> None:
        self.checks.setdefault(check.condition, check)

    def new_size(self, name: str) -> Symbol:
        self._new_symbols.append(Symbol(name, self.place))
        return self._new_symbols[-1]

    def read(self, value: Value, count: int) -> Shape:
        """Symbols for the `count` elements of an integer tensor that is computed at run time."""
        if value not in self._read:
            bounds = overflow.RANGES[value.dtype]
            source = f"input {value.name!r}" if value.name and not value.producer else f"an input of {self.place}"
            symbols = tuple(Symbol(f"{value.name or 'value'}[{index}]", source, bounds) for index in range(count))
            self._keep(
                Node(intrinsics.read_sizes, (self.local(value),), {"symbols": symbols}, (), self.origins, symbols)
            )
            self._read[value] = symbols
        return self._read[value]

    def local(self, value: Value) -> Value:
        """What stands for `value` in this graph."""
        if self.parent is None or value.constant is not None or value in self._own:
            return value
        if value.producer and value.producer.operator is intrinsics.sizes:
            return self.append(value.producer.clone(()))[0]
        if value not in self.captured:
            self.captured[value] = Value(value.known_type, value.name)
            self._own.add(self.captured[value])
        return self.captured[value]

    def finish(self, outputs: Iterable[Value]) -> Graph:
        results = tuple(map(self.local, outputs))
        inputs = (*self.inputs, *self.captured.values())
        return Graph(inputs, results, tuple(self.nodes), tuple(self.checks.values()), frozenset(self._entry_symbols))

    def _keep(self, node: Node) -> tuple[Value, ...]:
        self.nodes.append(node)
        self._own.update(node.outputs)
        return node.outputs

    def _lift(self, operands: Sequence[Operand | None]) -> tuple[Value, ...]:
        present = [operand for operand in operands if operand is not None]
        if any(operand is None for operand in operands[: len(present)]):
            raise OperandError(f"{self.place}: a required input is missing.")
        values = []
        for operand in present:
            if isinstance(operand, Value):
                values.append(self.local(operand))
            elif isinstance(operand, np.ndarray | np.generic):
                values.append(self.constant(np.asarray(operand)))
            else:
                peer = next(other for other in reversed(present) if isinstance(other, Value))
                with np.errstate(over="ignore"):
                    values.append(self.constant(np.asarray(operand, peer.dtype)))
        return tuple(values)

    def _evaluate(self, node: Node) -> tuple[Value, ...] | None:
        if node.operator.fusion is Fusion.VIEW and _changes_nothing(node):
            return node.inputs
        if node.operator.element_rule and (evaluated := self._evaluate_elements(node, node.operator.element_rule)):
            return (evaluated,)
        if self.folder and node.operator.folds and all(value.constant is not None for value in node.inputs):
            arrays = None if node.symbols else self.folder(node)
            return None if arrays is None else tuple(map(self.constant, arrays))
        return None

    def _evaluate_elements(self, node: Node, rule: Callable[..., Array | Dim | None]) -> Value | None:
        result = node.output.type
        known = []
        for value in node.inputs:
            if (found := elements_of(value)) is None:
                return None
            known.append(found)
        if (
            result.dtype not in dtypes.BITS
            or not dims.is_static(result.shape)
            or dims.symbols_of(node.attributes.values())
        ):
            return None
        if any(size > MOST_ELEMENTS for size in (*result.shape, np.prod(result.shape, dtype=float))):
            return None
        computed = _apply_to_elements(node, partial(rule, **node.attributes), known)
        if computed is None:
            return None
        elements = tuple(np.asarray(computed, object).flat)
        if result.dtype in overflow.WRAPPING or all(_is_passable(element, result.dtype) for element in elements):
            return from_elements(elements, result.shape, result.dtype)
        return None


def _apply_to_elements(node: Node, rule: Callable[..., Array | Dim | None], known: list[Array]) -> Array | Dim | None:
    """An element rule's result. Its arithmetic is unbounded, so each element is brought into the output's dtype."""
    dtype = node.output.dtype

    def combine(*operands: Dim) -> Dim:
        return _only(rule(*(np.array(operand, object) for operand in operands)))

    def reduce(*elements: Dim) -> Dim:
        return _only(rule(np.array(elements, object).reshape(known[0].shape)))

    try:
        if node.operator.fusion is Fusion.ELEMENTWISE:
            return np.asarray(np.frompyfunc(partial(overflow.follow, combine, dtype), len(known), 1)(*known), object)
        if node.operator.fusion is Fusion.REDUCTION:
            return overflow.follow(reduce, dtype, *known[0].flat)
    except _Declined:
        return None
    return rule(*known)


class _Declined(Exception):
    """An element rule has no result for these operands."""


def _only(result: Array | Dim | None) -> Dim:
    elements = np.asarray(result, object)
    if result is None or elements.size != 1:
        raise _Declined
    element: Dim = elements.item()
    return element


def _is_passable(element: Dim, dtype: DType) -> bool:
    """Kernels are given a tensor of sizes as int64 numbers, whatever its dtype."""
    return overflow.surely_fits(element, dtype) and overflow.surely_fits(element, dtypes.INT64)


def _excess(shape: Shape) -> str | None:
    """What is past the limits in a shape. Within them, strides fit 64 bits even for an empty tensor."""
    if len(shape) > MOST_AXES:
        return f"{len(shape)} axes, and the limit is {MOST_AXES}"
    elements = 1
    for size in shape:
        elements *= (size or 1) if isinstance(size, int) else max(map(abs, terms_of(size).values()))
    return f"the shape {shape}, and the limit is {LARGEST_SIZE:,} elements" if elements > LARGEST_SIZE else None


def _changes_nothing(node: Node) -> bool:
    """Whether a view operator's output is its input."""
    rule, source = node.operator.view_rule, node.inputs[0]
    if rule is None or source.type != node.output.type:
        return False
    dense = View.dense(source.shape)
    result = rule(dense, **node.attributes)
    if result is None or result.offset != 0:
        return False
    return all(size == 1 or a == b for size, a, b in zip(dense.shape, dense.strides, result.strides, strict=True))


def constant(data: npt.ArrayLike, dtype: DType | None = None) -> Value:
    with np.errstate(over="ignore"):
        return current().constant(np.asarray(data, dtype))


def from_elements(elements: Sequence[Dim], shape: tuple[int, ...] | None = None, dtype: DType = dtypes.INT64) -> Value:
    """A tensor of dimensions that fit `dtype`, by default a vector."""
    flat, shape = tuple(elements), (len(elements),) if shape is None else shape
    if dims.is_static(flat):
        return constant(np.array(flat, dtype).reshape(shape))
    return intrinsics.sizes(elements=flat, shape=shape, dtype=dtype)


def elements_of(value: Value) -> Array | None:
    """The elements of a small integer or bool tensor as an object array of dimensions, if they are known."""
    if value.constant is not None:
        if value.dtype not in dtypes.BITS or value.constant.size > MOST_ELEMENTS:
            return None
        elements: Sequence[Dim] = [int(element) for element in value.constant.flat]
    elif value.producer and value.producer.operator is intrinsics.sizes:
        elements = value.producer.dims("elements")
    else:
        return None
    return np.array(elements, object).reshape(dims.Sizes().of(value.shape))


def require(condition: Dim, message: str, *facts: object) -> None:
    """State what the operands must satisfy: an error now if it is false, a check at run time if it is unknown."""
    if isinstance(condition, Expression):
        builder = current()
        builder.require(Check(condition, message, facts, builder.origins or (Origin(builder.place),)))
    elif not condition:
        raise OperandError(f"{current().place}: {message.format(*facts)}.")


def require_fit(size: Dim, dtype: DType) -> None:
    """Require that an integer dtype holds a number which was computed without bounds, as Python computes."""
    require(overflow.fits(size, dtype), "{} does not fit {}", size, dtype)


def as_size(element: Dim) -> Dim:
    """One of `elements_of` in its simplest form. A run in which that is not its value fails."""
    _, assumed, *conditions = overflow.forms_of(element)
    for condition in conditions:
        require(condition, "a size is computed from {}, which does not fit {}", *overflow.subject_of(condition))
    return assumed


def assumed_constant(value: Value) -> Array | None:
    """The contents of a constant, or of a tensor of sizes that is the same in any run where they do not overflow."""
    known = elements_of(value) if value.constant is None else None
    if known is None or not all(isinstance(overflow.forms_of(element)[1], int) for element in known.flat):
        return value.constant
    return np.array(list(map(as_size, known.flat)), value.dtype).reshape(known.shape)


def new_size(name: str) -> Symbol:
    """For a type rule: a size of an output that is known only after the launch."""
    return current().new_size(name)


@contextmanager
def at(*origins: Origin) -> Iterator[None]:
    """Attribute the nodes that are added meanwhile to `origins`."""
    builder = current()
    outer, builder.origins = builder.origins, origins
    try:
        yield
    finally:
        builder.origins = outer
