"""The nodes that need more than their arguments' values: control flow, assertions, and views of raw memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import fx

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.frontends.torch.origins import origin_of
from mindrt.frontends.torch.registry import Number, Unconvertible, operand, reshaped
from mindrt.frontends.torch.scalars import hint
from mindrt.frontends.torch.storage import as_memory, base_of, in_logical_order, is_dense, memory_order
from mindrt.ir import Dim, Layout, Value, constant, dims, dims_of, dtypes, require

if TYPE_CHECKING:
    from mindrt.frontends.torch.importer import Importer

Handler = Callable[["Importer", fx.Node], object]

STRUCTURAL: dict[str, Handler] = {}
"""By the full name of an overload, or of a higher-order operator."""

_NO_LIMIT = 2**63 - 1


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        STRUCTURAL.update(dict.fromkeys(names, handler))
        return handler

    return register


def _call(importer: Importer, body: object, arguments: Sequence[object]) -> list[Value]:
    graph = cast("fx.GraphModule", body).graph
    with importer.scalars.scope():
        returned = importer.run(graph, dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True)))
    return [importer.tensor(result) for result in returned]


def _require_plain(*bodies: object) -> None:
    """Refuse bodies that return numbers."""
    for body in bodies:
        for result in cast("fx.GraphModule", body).graph.output_node().all_input_nodes:
            if not isinstance(result.meta.get("val"), torch.Tensor):
                raise Unconvertible("its body returns a number")


@_handles("cond")
def _cond(importer: Importer, node: fx.Node) -> Sequence[Value]:
    condition, if_true, if_false, arguments = cast("list[Sequence[object]]", importer.resolve(node.args))
    _require_plain(if_true, if_false)
    flag = operand(cast("Number", condition), dtypes.BOOL)
    return op.cond(flag, lambda: _call(importer, if_true, arguments), lambda: _call(importer, if_false, arguments))


@_handles("while_loop")
def _while_loop(importer: Importer, node: fx.Node) -> Sequence[Value]:
    test, body, initial, others = cast("list[Sequence[Value]]", importer.resolve(node.args))
    _require_plain(test, body)

    def step(trip: Value, going: Value, *carried: Value) -> list[Value]:
        # Torch keeps each carried shape, but may name its sizes anew inside the body.
        results = _call(importer, body, [*carried, *others])
        advanced = [reshaped(result, before.shape) for result, before in zip(results, carried, strict=True)]
        return [*_call(importer, test, [*advanced, *others]), *advanced]

    (going,) = _call(importer, test, [*initial, *others])
    return op.loop(constant(_NO_LIMIT), going, initial, step)


@_handles("aten._local_scalar_dense.default", "aten.item.default")
def _item(importer: Importer, node: fx.Node) -> Value:
    return importer.tensor(node.args[0])


@_handles("aten.view_as_real.default", "aten.view_as_complex.default")
def _same_carrier(importer: Importer, node: fx.Node) -> Value:
    return importer.tensor(node.args[0])


@_handles("aten._assert_scalar.default", "aten._assert_async.default", "aten._assert_async.msg")
def _assertion(importer: Importer, node: fx.Node) -> None:
    claim, *message = cast("list[Value | Dim]", importer.resolve(node.args))
    holds = dims_of(op.cast(claim, dtypes.BOOL))[0] if isinstance(claim, Value) else claim
    require(holds, "{}", str(message[0] if message else "an assertion failed").rstrip("."))


@_handles(
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range.default",
    "aten.sym_constrain_range_for_size.default",
)
def _settled_by_tracing(importer: Importer, node: fx.Node) -> None:
    """Types cannot change after tracing, and Torch states each range again as an assertion."""


def _window_on_memory(importer: Importer, node: fx.Node, view: torch.Tensor) -> tuple[torch.Tensor, Value, Dim]:
    """The base of a node's first argument, that base's memory, and the place in it at which `view` starts."""
    base = base_of(node.all_input_nodes[0])
    whole = base.meta["val"]
    offset = view.storage_offset() - whole.storage_offset()
    reach = sum((hint(size) - 1) * hint(stride) for size, stride in zip(view.shape, view.stride(), strict=True))
    if whole.is_complex() or not (is_dense(whole) and 0 <= hint(offset) <= hint(whole.numel()) - reach):
        raise UnsupportedError(f"{origin_of(node)} addresses memory that lies outside its tensor.")
    return whole, as_memory(importer.tensor(base), whole), importer.scalars.shape([offset])[0]


def _positions(shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim) -> Value:
    positions = op.scalar_of(offset)
    for size, stride in zip(shape, strides, strict=True):
        positions = op.add(op.expand_dims(positions, -1), op.arange(0, size, stride))
    return positions


@_handles("aten.as_strided.default")
def _as_strided(importer: Importer, node: fx.Node) -> Value:
    view = node.meta["val"]
    _, memory, offset = _window_on_memory(importer, node, view)
    shape, strides = importer.scalars.shape(view.shape), importer.scalars.shape(view.stride())
    layout = Layout(memory_order(view))
    if any(size != 1 and a != b for size, a, b in zip(shape, strides, layout.strides(shape), strict=True)):
        return op.take(memory, _positions(shape, strides, offset), axis=0)
    block = op.narrow(memory, 0, offset, dims.product(shape))
    return in_logical_order(reshaped(block, layout.physical_shape(shape)), view)


@_handles("aten.as_strided_scatter.default")
def _as_strided_scatter(importer: Importer, node: fx.Node) -> Value:
    target = node.all_input_nodes[0]
    whole = target.meta["val"]
    if base_of(target) is not target or whole.is_complex() or not is_dense(whole) or hint(whole.storage_offset()):
        raise UnsupportedError(f"{origin_of(node)} addresses memory that lies outside its tensor.")
    x, part = importer.tensor(target), importer.tensor(node.args[1])
    shape, strides, offset, *_ = cast("list[Sequence[Dim]]", importer.resolve([*node.args[2:], None]))
    positions = _positions(shape, strides, 0 if offset is None else cast("Dim", offset))
    flat = (positions.type.size,)
    updates = reshaped(op.cast(part, x.dtype), flat)
    memory = op.scatter_along_axis(as_memory(x, whole), reshaped(positions, flat), updates, axis=0)
    return in_logical_order(reshaped(memory, Layout(memory_order(whole)).physical_shape(x.shape)), whole)
