"""Converters for branches and loops. Their inputs may be containers, or tensors that have no type yet."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

from mindrt import operators as op
from mindrt.frontends.onnx.bodies import Body
from mindrt.frontends.onnx.containers import Maybe, from_tensors, padded, to_tensors, when_typed
from mindrt.frontends.onnx.converters.operands import dim_of
from mindrt.frontends.onnx.registry import Ints, converter
from mindrt.ir import Value, constant, dims, dtypes, require

Directions: TypeAlias = tuple[Literal[0, 1], ...]

_NO_LIMIT = 2**63 - 1


@converter("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[object]:
    counts = len(then_branch.graph.outputs), len(else_branch.graph.outputs)
    require(counts[0] == counts[1], "the branches give {} and {} outputs", *counts)
    likes: list[object] = []

    def build(body: Body) -> Sequence[Value]:
        results = body()
        likes[:] = likes or results
        return to_tensors(results, likes)

    tensors = op.cond(condition, partial(build, then_branch), partial(build, else_branch))
    return from_tensors(iter(tensors), likes)


def repeat(
    limit: Value, condition: Value, initial: Sequence[object], step: Callable[..., Sequence[object]]
) -> Sequence[object]:
    """`op.loop`, for carried values that may be containers."""
    given: list[object] = []

    def flat_step(trip: Value, going: Value, *carried: Value) -> Sequence[Value]:
        results = step(trip, going, *from_tensors(iter(carried), initial))
        require(len(results) > len(initial), "the body must give a condition and {} carried values", len(initial))
        given[:] = results[1 : 1 + len(initial)]
        return to_tensors(results, [trip, *initial, *[trip] * (len(results) - 1 - len(initial))])

    tensors = iter(op.loop(limit, condition, to_tensors(initial, initial), flat_step))
    # An optional may enter a loop whose body always gives a value, and then the loop gives one too.
    final = [
        item.content if isinstance(item, Maybe) and not isinstance(last, Maybe) else item
        for item, last in zip(from_tensors(tensors, initial), given, strict=True)
    ]
    return [*final, *tensors]


@converter("Loop")
def loop(limit: Value | None = None, condition: Value | None = None, *initial: object, body: Body) -> Sequence[object]:
    def step(trip: Value, going: Value, *carried: object) -> Sequence[object]:
        counters = [
            op.expand_dims(counter, 0) if declared.shape == (1,) else counter
            for counter, declared in zip((trip, going), body.graph.declared_inputs, strict=False)
        ]
        results = body(*counters, *carried)
        # With a count and no condition, ONNX ignores the body's. With neither, only the body's can end the loop.
        return [constant(True), *results[1:]] if limit and not condition else results

    return repeat(limit or constant(_NO_LIMIT, dtypes.INT64), condition or constant(True), initial, step)


@converter("Scan", since=9)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Directions = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Directions = (),
) -> Sequence[Value]:
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is {}, of {} inputs", num_scan_inputs, len(inputs))
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    ways_in = _ways(scan_input_axes, scan_input_directions, len(scanned))
    sources = [when_typed(partial(_steps_first, *way), x) for x, way in zip(scanned, ways_in, strict=True)]
    length = when_typed(_common_length, *sources)

    def step(trip: Value, going: Value, *carried: Value) -> Sequence[Value]:
        results = body(*carried, *(when_typed(partial(op.take, axis=0), source, trip) for source in sources))
        return [going, *to_tensors(results, [trip] * len(results))]

    results = op.loop(length, constant(True), states, step)
    emitted = results[len(states) :]
    ways_out = _ways(scan_output_axes, scan_output_directions, len(emitted))
    outputs = [when_typed(partial(_steps_along, *way), x, sources[0]) for x, way in zip(emitted, ways_out, strict=True)]
    return [*results[: len(states)], *outputs]


def _ways(axes: Ints, directions: Ints, count: int) -> list[tuple[int, int]]:
    require({len(axes), len(directions)} <= {0, count}, "expected an axis and a direction for {} values", count)
    return list(zip(axes or (0,) * count, directions or (0,) * count, strict=True))


def _steps_first(axis: int, backward: int, x: Value) -> Value:
    moved = op.move_axis(x, op.positive_axis(axis, x.rank), 0)
    return op.flip(moved, 0) if backward else moved


def _steps_along(axis: int, backward: int, emitted: Value, source: Value) -> Value:
    steps = op.reshape(emitted, shape=op.with_size(emitted.shape, 0, source.shape[0]))
    return op.move_axis(op.flip(steps, 0) if backward else steps, 0, op.positive_axis(axis, steps.rank))


def _common_length(first: Value, *others: Value) -> Value:
    for other in others:
        facts = ("the inputs {} and {} differ in length", first.type, other.type)
        require(dims.equal(first.shape[0], other.shape[0]), *facts)
    return op.scalar_of(first.shape[0])


@converter("Scan", since=8)
def scan_batches(
    lengths: Value | None, *inputs: Value, body: Body, num_scan_inputs: int, directions: Directions = ()
) -> Sequence[Value]:
    """In opset 8 every input and output has a batch axis first, and each item may have a length of its own."""
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs is {}, of {} inputs", num_scan_inputs, len(inputs))
    states = len(inputs) - num_scan_inputs

    def one_item(item: Value, going: Value) -> Sequence[Value]:
        own = [when_typed(partial(op.take, axis=0), x, item) for x in inputs]
        if lengths:
            own[states:] = [when_typed(_cut_to_length, x, lengths, item) for x in own[states:]]
        results = scan(*own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        return [going, *results[:states], *(when_typed(_fill_to_length, x, inputs[-1]) for x in results[states:])]

    return op.loop(when_typed(_common_length, *inputs), constant(True), [], one_item)


def _cut_to_length(x: Value, lengths: Value, item: Value) -> Value:
    return op.slice_axis(x, 0, stop=dim_of(op.take(lengths, item, axis=0)))


def _fill_to_length(x: Value, batch: Value) -> Value:
    return padded(x, op.with_size(x.shape, 0, batch.shape[1]))
