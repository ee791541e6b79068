"""Operators that hold graphs or Python functions, and the functions that build them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mindrt.errors import OperandError
from mindrt.ir import (
    Builder,
    Check,
    Demand,
    Dim,
    Fusion,
    Graph,
    Symbol,
    Value,
    ValueType,
    constant,
    dims,
    dtypes,
    new_size,
    operator,
    require,
)
from mindrt.ir.builder import assumed_constant
from mindrt.ir.scope import current
from mindrt.operators.elementwise import equal

Body = Callable[..., Sequence[Value]]


@operator(Fusion.STRUCTURAL)
def branch(
    condition: Value, *captured: Value, if_true: Graph, if_false: Graph, results: "Results", equals: int | None = None
) -> Sequence[ValueType | None]:
    """Runs one body. The inputs after `condition` are those of `if_true`, then those of `if_false`.

    Given `equals`, the condition is an integer, and holds if it is that one.
    """
    return results.types()


@operator(Fusion.STRUCTURAL)
def repeat(
    limit: Value, condition: Value, *inputs: Value, body: Graph, carried: int, results: "Results"
) -> Sequence[ValueType | None]:
    """Runs `body` while `condition` holds, at most `limit` times. The first `carried` of `inputs` change each trip.

    The body maps (trip, condition, *carried, *other inputs) to (condition, *carried, *emitted). The outputs are the
    last carried values, then each emitted value stacked over the trips.
    """
    return results.types()


@operator(Fusion.STRUCTURAL, effects=True)
def python_call(
    *inputs: Value,
    function: Callable[..., object],
    count: int,
    results: "Results | None" = None,
    on_device: bool = False,
) -> Sequence[ValueType | None]:
    """Calls `function` with NumPy arrays. Without `results`, their types are known only when it has returned.

    `on_device` passes the device's own arrays both ways without a copy. The function must then leave its arguments as
    they are, and never change what it has returned.
    """
    return results.types() if results else [None] * count


@operator(Fusion.STRUCTURAL)
def any_type(*inputs: Value, template: Graph, demands: tuple[Demand, ...]) -> Sequence[None]:
    """Runs `template`, whose deferred nodes are built once a run has met the `demands` on the inputs."""
    return [None] * len(template.outputs)


@operator(Fusion.STRUCTURAL)
def transfer(x: Value, *, source: str) -> Sequence[ValueType | None]:
    """`x`, copied from the device `source` to this node's. Only the compiler adds it."""
    return [x.known_type]


@dataclass(frozen=True)
class Result:
    """What is known of one output of a body before it runs. None is a size that the run decides."""

    dtype: dtypes.DType
    shape: tuple[Dim | None, ...]

    def type(self) -> ValueType:
        return ValueType(self.dtype, tuple(new_size("size") if size is None else size for size in self.shape))


@dataclass(frozen=True)
class Results:
    """The outputs of a control-flow node; None is one whose dtype or rank the run decides."""

    each: tuple[Result | None, ...]

    def types(self) -> list[ValueType | None]:
        return [None if result is None else result.type() for result in self.each]


def _seen_outside(body: Graph, type: ValueType | None) -> Result | None:
    if type is None:
        return None
    inner = body.defines.union(*(node.defines for node in body.nodes))
    return Result(type.dtype, tuple(None if dims.symbols_of([size]) & inner else size for size in type.shape))


def _join(a: Result | None, b: Result | None) -> Result | None:
    if a is None or b is None or (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
        return None
    return Result(a.dtype, tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)))


def _require_flag(condition: Value) -> None:
    if condition.known_type:
        require(condition.dtype == dtypes.BOOL, "the condition must be a bool, not {}", condition.type)
        require(dims.equal(condition.type.size, 1), "the condition must have one element, not {}", condition.type)


def cond(condition: Value, if_true: Body, if_false: Body) -> Sequence[Value]:
    """The results of one of two functions, which take no arguments and may read any value built so far."""
    _require_flag(condition)
    if (known := assumed_constant(condition)) is not None:
        return (if_true if known.item() else if_false)()
    bodies: list[Graph | OperandError] = []
    captured: list[Value] = []
    for build in (if_true, if_false):
        try:
            with Builder(parent=current()) as builder:
                bodies.append(builder.finish(build()))
            captured.extend(builder.captured)
        except OperandError as error:
            bodies.append(error)
    sound = [body for body in bodies if isinstance(body, Graph)]
    if not sound:
        raise OperandError(f"neither branch fits its inputs. {bodies[0]} {bodies[1]}")
    first, last = sound[0], sound[-1]
    require(
        len(first.outputs) == len(last.outputs),
        "the branches give {} and {} results",
        len(first.outputs),
        len(last.outputs),
    )
    pairs = zip(first.outputs, last.outputs, strict=True)
    results = Results(
        tuple(_join(_seen_outside(first, a.known_type), _seen_outside(last, b.known_type)) for a, b in pairs)
    )
    # A branch that cannot take these types is often the one that the condition rules out: it fails only if taken.
    yes, no = (body if isinstance(body, Graph) else _failing(body, len(first.outputs)) for body in bodies)
    subject, equals = _as_switch(condition)
    return branch.many(subject, *captured, if_true=yes, if_false=no, results=results, equals=equals)


def _as_switch(condition: Value) -> tuple[Value, int | None]:
    """The host has to read a condition anyway. If it compares an integer with a constant, that then needs no launch."""
    node = condition.producer
    if node and node.operator is equal and node.inputs[0].dtype in dtypes.INTEGERS:
        for subject, other in (node.inputs, node.inputs[::-1]):
            if other.scalar is not None:
                return subject, int(other.scalar)
    return condition, None


def _failing(error: OperandError, count: int) -> Graph:
    return Graph((), (constant(False),) * count, (), (Check(0, "{}", (str(error).rstrip("."),), current().origins),))


def loop(limit: Value, condition: Value, initial: Sequence[Value], step: Body) -> Sequence[Value]:
    """Build a `repeat` node. `step(trip, condition, *carried)` may read any value built so far.

    It is built again, with less assumed of the carried types, until they hold from one trip to the next.
    """
    _require_flag(condition)
    if limit.known_type:
        require(limit.dtype in dtypes.INTEGERS, "the trip count must be an integer, not {}", limit.type)
        require(dims.equal(limit.type.size, 1), "the trip count must have one element, not {}", limit.type)
    assumed = [Result(value.dtype, value.shape) if value.known_type else None for value in initial]
    while True:
        with Builder(parent=current()) as builder:
            trip, going = builder.input(ValueType(dtypes.INT64, ())), builder.input(ValueType(dtypes.BOOL, ()))
            body = builder.finish(step(trip, going, *(_carried_input(builder, result) for result in assumed)))
        require(len(body.outputs) > len(initial), "the body must give a condition and {} carried values", len(initial))
        given = [_seen_outside(body, value.known_type) for value in body.outputs[1:]]
        holding = [_join(before, after) for before, after in zip(assumed, given, strict=False)]
        if holding == assumed:
            break
        assumed = holding
    stacked = [result and Result(result.dtype, (None, *result.shape)) for result in given[len(initial) :]]
    results = Results((*assumed, *stacked))
    return repeat.many(limit, condition, *initial, *builder.captured, body=body, carried=len(initial), results=results)


def _carried_input(builder: Builder, result: Result | None) -> Value:
    if result is None:
        return builder.input(None)
    shape = tuple(Symbol("carried", builder.place) if size is None else size for size in result.shape)
    changing = [
        size for size, known in zip(shape, result.shape, strict=True) if known is None and isinstance(size, Symbol)
    ]
    return builder.input(ValueType(result.dtype, shape), defines=changing)
