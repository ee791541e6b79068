"""Branches, loops and calls to Python. Outside a traced function each is plain Python."""

from collections.abc import Callable, Sequence
from typing import Any

from mindrt import operators as op
from mindrt.eager.dispatch import upload
from mindrt.eager.tensor import Tensor, as_array
from mindrt.eager.trees import Structure, flatten, rebuild
from mindrt.errors import InputError
from mindrt.frontends.tracing import Traced, TracingError, is_tracing, user_origin
from mindrt.ir import Value, at, constant, defer, dtypes
from mindrt.ops.definition import DEFAULT_DEVICE, is_array, value_of

__all__ = ["cond", "python_call", "while_loop"]

Function = Callable[..., Any]
"""The user's own, over tensors in any nesting of tuples, lists and dicts."""


def is_result(part: object) -> bool:
    return is_array(part) or isinstance(part, int | float)


def _flag(condition: object) -> Value:
    return defer(lambda value: [op.cast(value, dtypes.BOOL)], [value_of(condition)], 1)[0]


def _values(tree: object, expected: Structure, complaint: str) -> list[Value]:
    leaves, structure = flatten(tree, is_result)
    if structure != expected:
        raise TracingError(f"{user_origin('ops').location}: {complaint}, in the same nesting.")
    return list(map(value_of, leaves))


def cond(predicate: object, if_true: Function, if_false: Function, *operands: object) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. The two may give different shapes and dtypes."""
    if not is_tracing() or not is_array(predicate):
        return (if_true if predicate else if_false)(*operands)
    structures: list[Structure] = []

    def body(function: Function) -> Sequence[Value]:
        result = function(*operands)
        structures.append(flatten(result, is_result)[1])
        return _values(result, structures[0], "the two branches of `cond` must return as many tensors")

    with at(user_origin("cond")):
        results = op.cond(_flag(predicate), lambda: body(if_true), lambda: body(if_false))
    return rebuild(structures[0], map(Traced, results))


def while_loop(condition: Function, body: Function, initial: object) -> Any:
    """`while condition(state): state = body(state)`, from `initial`. The state's shapes may change as it goes."""
    if not is_tracing():
        state = initial
        while condition(state):
            state = body(state)
        return state
    leaves, structure = flatten(initial, is_result)

    def state_of(values: Sequence[Value]) -> object:
        return rebuild(structure, map(Traced, values))

    def step(trip: Value, going: Value, *carried: Value) -> Sequence[Value]:
        following = _values(body(state_of(carried)), structure, "a loop's body must return as many tensors as it takes")
        return [_flag(condition(state_of(following))), *following]

    with at(user_origin("while_loop")):
        first = list(map(value_of, leaves))
        endless = constant(dtypes.highest(dtypes.INT64), dtypes.INT64)
        return state_of(op.loop(endless, _flag(condition(state_of(first))), first, step))


def python_call(function: Function, *operands: object, results: int = 1) -> Any:
    """Call `function` with NumPy arrays each time the graph runs, in order with the other such calls.

    It returns one array, or a tuple of `results` of them, of any dtype and shape. With `results=0` it is called for
    its effect alone.
    """
    if is_tracing():
        with at(user_origin("python_call")):
            values = op.python_call.many(*map(value_of, operands), function=function, count=results)
        tensors: Sequence[Tensor] = list(map(Traced, values))
    else:
        returned = function(*(as_array(operand).copy() for operand in operands))
        arrays = () if results == 0 else returned if isinstance(returned, tuple) else (returned,)
        if len(arrays) != results:
            raise InputError(f"python_call: the function returned {len(arrays)} results, but `results` is {results}.")
        device = next((operand.device for operand in operands if isinstance(operand, Tensor)), DEFAULT_DEVICE)
        tensors = [upload(as_array(array), device) for array in arrays]
    return None if results == 0 else tensors[0] if results == 1 else tuple(tensors)
