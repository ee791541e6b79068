"""Makes one definition over graph values serve both eager mode and tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from operator import attrgetter
from typing import TypeAlias, cast

import numpy as np

from mindrt.eager.dispatch import CALLS, dispatch, upload
from mindrt.eager.tensor import Tensor, as_array
from mindrt.eager.trees import Structure, flatten, rebuild
from mindrt.errors import InputError
from mindrt.frontends.tracing import Traced, TracingError, Weak, is_tracing, user_origin
from mindrt.ir import Value, at, constant, defer
from mindrt.ops.promotion import lifted, number_as

Definition: TypeAlias = Callable[..., object]
ArrayFunction: TypeAlias = Callable[..., Tensor]
"""Its signature at run time is that of its definition."""

DEFAULT_DEVICE = "cpu"


def is_array(part: object) -> bool:
    return isinstance(part, Tensor | np.ndarray | np.generic) or hasattr(part, "__dlpack__")


def _is_operand(part: object) -> bool:
    """NumPy's scalars stay in the structure, where they can also serve as axes and sizes. So do its dtypes."""
    return is_array(part) and not isinstance(part, np.generic | type)


def array_function(definition: Definition, name: str = "", *, promotes: bool = False) -> ArrayFunction:
    """The public function for a definition, which is given a `Value` for each array among its arguments.

    Under `promotes` the operands are converted to one dtype, so eager mode need not select kernels for each number.
    """
    name = name or definition.__name__

    @wraps(definition)
    def function(*arguments: Tensor, **keywords: object) -> object:
        if not keywords:
            # Not `suppress`, which would double the time of an operator on tiny tensors.
            try:
                call = CALLS[(definition, *map(_kind_of, arguments))]
            except (AttributeError, KeyError):
                pass
            else:
                return call(arguments)
        if is_tracing():
            return _trace(definition, name, arguments, keywords)
        return _run(definition, name, _numbers_as_tensors(arguments) if promotes else arguments, keywords)

    function.__name__ = function.__qualname__ = name
    return cast("ArrayFunction", function)


_kind_of = attrgetter("_kind")


def _numbers_as_tensors(arguments: Sequence[object]) -> Sequence[object]:
    peer = next((it for it in arguments if type(it) is Tensor), None)
    if peer is None:
        return arguments
    # An integer that does not fit may still do, as in `small / 1000`: the definition decides.
    with suppress(OverflowError):
        return [upload(number_as(it, peer.dtype), peer.device) if type(it) in (int, float) else it for it in arguments]
    return arguments


def _call(definition: Definition, structure: Structure, leaves: Sequence[object]) -> object:
    arguments, keywords = cast("tuple[tuple[object, ...], dict[str, object]]", rebuild(structure, iter(leaves)))
    return definition(*arguments, **keywords)


def _run(definition: Definition, name: str, arguments: Sequence[object], keywords: dict[str, object]) -> object:
    device = cast("str | None", keywords.pop("device", None))
    plain = not keywords and all(type(argument) is Tensor for argument in arguments)
    leaves, structure = (arguments, None) if plain else flatten((tuple(arguments), keywords), _is_operand)
    for leaf in leaves:
        if isinstance(leaf, Traced):
            leaf._require_in_scope()
    devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor)} | ({device} if device else set())
    if len(devices) > 1:
        raise InputError(
            f"{name}: the operands are on {' and '.join(map(repr, sorted(devices)))}. Move one with `mindrt.tensor`."
        )
    device = devices.pop() if devices else DEFAULT_DEVICE
    operands = [leaf if isinstance(leaf, Tensor) else upload(as_array(leaf), device) for leaf in leaves]
    kinds = map(_kind_of, operands)
    if plain:
        return dispatch((definition, *kinds), name, lambda values: definition(*values), operands, device)
    key = (definition, structure, device, *kinds)
    return dispatch(key, name, lambda values: _call(definition, structure, values), operands, device)


def operand_of(leaf: object) -> object:
    """What a traced function's array is to a definition. An array from outside is copied in as a constant."""
    return leaf._operand() if isinstance(leaf, Traced) else constant(as_array(leaf).copy())


def value_of(leaf: object) -> Value:
    """An array, a size or a number of a traced function as a value of its own."""
    return lifted(operand_of(leaf) if is_array(leaf) else leaf)


def _trace(definition: Definition, name: str, arguments: Sequence[object], keywords: dict[str, object]) -> object:
    keywords.pop("device", None)
    leaves, structure = flatten((tuple(arguments), keywords), _is_operand)
    operands = list(map(operand_of, leaves))
    with at(user_origin(name)):
        if all(operand.known_type for operand in operands if isinstance(operand, Value)):
            built = _call(definition, structure, operands)
        else:
            built = _call_later(definition, name, structure, operands)
    values, result_structure = flatten(built, lambda part: isinstance(part, Value))
    sources = [leaf._numbers if isinstance(leaf, Traced) else frozenset() for leaf in leaves]
    weak = all(sources) and all(isinstance(value, Value) and value.known_type and not value.rank for value in values)
    numbers = frozenset().union(*sources) if weak and name != "astype" else frozenset()
    return rebuild(result_structure, (Traced(cast("Value", value), numbers) for value in values))


def _call_later(definition: Definition, name: str, structure: Structure, operands: Sequence[object]) -> Value:
    """Stand in for the call until a run has shown the types of its operands."""

    def build(*values: Value) -> Sequence[Value]:
        typed = iter(values)
        leaves = [
            Weak(next(typed), it.numbers) if isinstance(it, Weak) else next(typed) if isinstance(it, Value) else it
            for it in operands
        ]
        built = _call(definition, structure, leaves)
        if not isinstance(built, Value):
            raise TracingError(f"{name} gives several results, so it needs operands whose types are known when traced.")
        return [built]

    inputs = [it.value if isinstance(it, Weak) else it for it in operands if isinstance(it, Value | Weak)]
    return defer(build, inputs, 1)[0]
