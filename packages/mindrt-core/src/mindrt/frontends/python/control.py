"""Branches, loops and calls to Python. Outside a traced function each is plain Python."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mindrt import operators as op
from mindrt.device.foreign import as_array
from mindrt.errors import InputError
from mindrt.frontends.python.definition import DEFAULT_DEVICE, is_array, operand_of, value_of
from mindrt.frontends.python.eager import upload
from mindrt.frontends.python.promotion import Operand, converted, is_weak, joined, lifted
from mindrt.frontends.python.tracing import COMPUTED, Traced, TracingError, Weak, is_tracing, user_location, user_origin
from mindrt.frontends.python.trees import Structure, flatten, rebuild
from mindrt.ir import Builder, Value, at, constant, defer, dtypes
from mindrt.ir.scope import current
from mindrt.serving.tensor import Tensor

__all__ = ["cond", "python_call", "while_loop"]

Function = Callable[..., Any]
"""The user's own, over tensors in any nesting of tuples, lists and dicts."""

_BODY_MISFIT = "a loop's body must return as many tensors as it takes"


def is_result(part: object) -> bool:
    return is_array(part) or isinstance(part, int | float)


def _flag(condition: object) -> Value:
    return defer(lambda value: [op.cast(value, dtypes.BOOL)], [value_of(condition)], 1)[0]


def _operands(tree: object, expected: Structure, complaint: str) -> list[Operand]:
    leaves, structure = flatten(tree, is_result)
    if structure != expected:
        raise TracingError(f"{user_location()}: {complaint}, in the same nesting.")
    return [operand_of(leaf) if is_array(leaf) else leaf for leaf in leaves]


def _tree(structure: Structure, values: Iterable[Value], weak: Iterable[bool]) -> object:
    """What was a Python number stays weak, as it does outside a traced function."""
    pairs = zip(values, weak, strict=True)
    return rebuild(structure, (Traced(it, COMPUTED) if flag and it.known_type else Traced(it) for it, flag in pairs))


def cond(predicate: object, if_true: Function, if_false: Function, *operands: object) -> Any:
    """`if_true(*operands) if predicate else if_false(*operands)`. The two may give different shapes and dtypes."""
    if not is_tracing() or not is_array(predicate):
        return (if_true if predicate else if_false)(*operands)
    structures: list[Structure] = []
    given: list[list[Operand]] = []

    def body(function: Function) -> Sequence[Value]:
        result = function(*operands)
        structures.append(flatten(result, is_result)[1])
        given.append(_operands(result, structures[0], "the two branches of `cond` must return as many tensors"))
        return list(map(lifted, given[-1]))

    with at(user_origin("cond")):
        results = op.cond(_flag(predicate), lambda: body(if_true), lambda: body(if_false))
    return _tree(structures[0], results, (all(map(is_weak, either)) for either in zip(*given, strict=True)))


def while_loop(condition: Function, body: Function, initial: object) -> Any:
    """`while condition(state): state = body(state)`, from `initial`. The state's shapes may change as it goes."""
    if not is_tracing():
        state = initial
        while condition(state):
            state = body(state)
        return state
    structure = flatten(initial, is_result)[1]

    def step(trip: Value, going: Value, *carried: Value) -> Sequence[Value]:
        following = list(map(lifted, _operands(body(_tree(structure, carried, weak)), structure, _BODY_MISFIT)))
        return [_flag(condition(_tree(structure, following, weak))), *following]

    with at(user_origin("while_loop")):
        operands = _settled(_operands(initial, structure, _BODY_MISFIT), structure, body)
        first, weak = list(map(lifted, operands)), list(map(is_weak, operands))
        endless = constant(dtypes.highest(dtypes.INT64), dtypes.INT64)
        going = _flag(condition(_tree(structure, first, weak)))
        return _tree(structure, op.loop(endless, going, first, step), weak)


def _settled(state: list[Operand], structure: Structure, body: Function) -> list[Operand]:
    """A loop's first state, with each Python number in the dtype that the body gives it.

    So a total that starts at 0 and adds float32 is a float32 throughout, and a counter stays a number.
    """
    while any(map(is_weak, state)):
        types = [lifted(operand).known_type for operand in state]
        with Builder(parent=current()) as trial:
            inputs = [trial.input(type, defines=()) for type in types]
            following = _operands(body(_tree(structure, inputs, map(is_weak, state))), structure, _BODY_MISFIT)
        state, before = list(map(_like, state, following)), state
        if all(map(operator.is_, state, before)):
            break
    return state


def _like(number: Operand, successor: Operand) -> Operand:
    if not is_weak(number):
        return number
    if isinstance(successor, Value):
        return converted(number, joined(number, successor)) if successor.known_type else lifted(number)
    dtype = joined(number, successor)
    return number if dtype == joined(number) else Weak(converted(number, dtype), COMPUTED)


def python_call(function: Function, *operands: object, results: int = 1) -> Any:
    """Call `function` with NumPy arrays each time the graph runs, in order with the other such calls.

    It returns one array, or a tuple of `results` of them, of any dtype and shape. With `results=0` it is called for
    its effect alone.
    """
    if not callable(function) or not isinstance(results, int) or results < 0:
        raise InputError(f"python_call takes a function and a count of results, not {function!r} and {results!r}.")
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
