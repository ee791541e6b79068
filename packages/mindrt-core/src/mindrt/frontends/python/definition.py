"""Makes one definition over graph values serve both eager mode and tracing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache, partial, wraps
from types import EllipsisType
from typing import TypeAlias, cast

import numpy as np

from mindrt.device.foreign import as_array
from mindrt.errors import InputError
from mindrt.frontends.python.eager import CALLS, host_array, select_and_call, upload
from mindrt.frontends.python.promotion import lifted, number_as
from mindrt.frontends.python.tracing import Traced, TracingError, Weak, is_tracing, user_origin
from mindrt.frontends.python.trees import Structure, flatten, rebuild, rebuild_call
from mindrt.ir import DType, Value, at, constant, defer
from mindrt.serving.tensor import Tensor

Definition: TypeAlias = Callable[..., object]
ArrayFunction: TypeAlias = Callable[..., Tensor]
"""Its signature at run time is that of its definition."""

DEFAULT_DEVICE = "cpu"
_MOST_SPELT = 64


def is_array(part: object) -> bool:
    return isinstance(part, Tensor | np.ndarray | np.generic) or hasattr(part, "__dlpack__")


def _is_operand(part: object) -> bool:
    """All else is spelt out in the key. NumPy's scalars are among that, so that they can serve as axes and sizes."""
    return not isinstance(part, int | float | str | np.generic | np.dtype | type | EllipsisType | None)


def array_function(definition: Definition, name: str = "", *, promotes: bool = False) -> ArrayFunction:
    """The public function for a definition, which is given a `Value` for each array among its arguments.

    Under `promotes` the operands are converted to one dtype, so eager mode need not select kernels for each number.
    """
    name = name or definition.__name__
    # Python words a call with the wrong arguments by this.
    definition.__qualname__ = name

    @wraps(definition)
    def function(*arguments: Tensor, **keywords: object) -> object:
        # The way of a repeated call on Tensors, on which every tenth of a microsecond shows.
        if not keywords and 0 < len(arguments) <= 2 and type(arguments[0]) is Tensor is type(arguments[-1]):
            call = CALLS.get((definition, len(arguments), arguments[0]._kind, arguments[-1]._kind))
            if call:
                return call(arguments)
        if is_tracing():
            return _trace(definition, name, arguments, keywords)
        if promotes and len(arguments) == 2 and (operands := _beside_a_number(*arguments)):
            return function(*operands, **keywords)
        return _run(definition, name, arguments, keywords)

    function.__name__ = function.__qualname__ = name
    return cast("ArrayFunction", function)


def _beside_a_number(first: object, second: object) -> tuple[Tensor, Tensor] | None:
    """A Tensor and a Python number, in either order, as two Tensors."""
    # An integer that does not fit may still do, as in `small / 1000`: the definition decides.
    with suppress(OverflowError):
        if type(first) is Tensor and type(second) in (int, float):
            return first, _number_tensor(second, repr(second), first.dtype, first.device)
        if type(second) is Tensor and type(first) in (int, float):
            return _number_tensor(first, repr(first), second.dtype, second.device), second
    return None


@lru_cache(256)
def _number_tensor(number: float, spelling: str, peer: DType, device: str) -> Tensor:
    """`spelling` keeps apart the numbers that Python takes for equal: 1 and 1.0, or 0.0 and -0.0."""
    return upload(number_as(number, peer), device)


def _call(definition: Definition, structure: Structure, leaves: Sequence[object]) -> object:
    arguments, keywords = rebuild_call(structure, leaves)
    return definition(*arguments, **keywords)


def _spell(part: object, operands: list[Tensor]) -> object:
    """An argument as part of a key. Its arrays are added to `operands`, in the order of `flatten`."""
    kind = type(part)
    if isinstance(part, Tensor) and kind is Tensor:
        operands.append(part)
        return part._kind
    if kind is int or part is None:
        return part
    if isinstance(part, tuple | list):
        if _is_table(part):
            raise _Foreign
        return kind, *[_spell(each, operands) for each in part]
    if isinstance(part, slice):
        return kind, _spell(part.start, operands), _spell(part.stop, operands), _spell(part.step, operands)
    if _is_operand(part):
        raise _Foreign
    return kind, repr(part)


def _is_table(part: object) -> bool:
    """Whether it is nested lists of so many numbers that they are data, and too much for a key."""
    count = 1
    while isinstance(part, list) and part:
        count, part = count * len(part), part[0]
    return count > _MOST_SPELT and isinstance(part, int | float | np.generic)


class _Foreign(Exception):
    """An operand is not a Tensor yet."""


def _run(definition: Definition, name: str, arguments: Sequence[object], keywords: dict[str, object]) -> object:
    operands: list[Tensor] = []
    try:
        spelled = [_spell(part, operands) for part in (*arguments, *keywords.values())]
    except _Foreign:
        return _run(definition, name, *_with_tensors(name, arguments, keywords))
    if len(operands) == len(arguments) in (1, 2) and not keywords and spelled == [it._kind for it in operands]:
        key: Hashable = (definition, len(spelled), spelled[0], spelled[-1])
    else:
        key = (definition, tuple(keywords), *spelled)
    if call := CALLS.get(key):
        return call(operands)
    device = _device_for(name, operands, keywords.pop("device", None))
    structure = flatten((tuple(arguments), keywords), _is_operand)[1]
    return select_and_call(key, name, partial(_call, definition, structure), operands, device)


def _with_tensors(
    name: str, arguments: Sequence[object], keywords: dict[str, object]
) -> tuple[Sequence[object], dict[str, object]]:
    """The arguments with a Tensor for each other kind of array."""
    arrays = (tuple(map(_with_arrays, arguments)), {keyword: _with_arrays(it) for keyword, it in keywords.items()})
    leaves, structure = flatten(arrays, _is_operand)
    for leaf in leaves:
        if isinstance(leaf, Traced):
            leaf._require_in_scope()
    device = _device_for(name, leaves, keywords.get("device"))
    tensors = (leaf if isinstance(leaf, Tensor) else upload(host_array(leaf, device), device) for leaf in leaves)
    return rebuild_call(structure, tensors)


def _with_arrays(part: object) -> object:
    """An argument in which every table has become an array. A dict goes the same way, to be refused."""
    if isinstance(part, dict):
        return as_array(part)
    if isinstance(part, list) and _is_table(part):
        try:
            return as_array(part)
        except InputError:  # rows of unlike lengths, as `concat` takes them
            return list(map(as_array, part))
    if isinstance(part, slice):
        return slice(*map(_with_arrays, (part.start, part.stop, part.step)))
    if isinstance(part, tuple | list):
        return (tuple if isinstance(part, tuple) else list)(map(_with_arrays, part))
    return part


def _device_for(name: str, operands: Sequence[object], asked: object) -> str:
    devices = {it.device for it in operands if isinstance(it, Tensor)} | ({str(asked)} if asked else set())
    if len(devices) > 1:
        listed = " and ".join(map(repr, sorted(devices)))
        raise InputError(f"{name}: the operands are on {listed}. Move one with `mindrt.tensor`.")
    return devices.pop() if devices else DEFAULT_DEVICE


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
    results, result_structure = flatten(built, lambda part: isinstance(part, Value))
    values = [value for value in results if isinstance(value, Value)]
    sources = [leaf._numbers if isinstance(leaf, Traced) else frozenset() for leaf in leaves]
    weak = all(sources) and all(value.known_type and not value.rank for value in values)
    numbers = frozenset().union(*sources) if weak and name != "astype" else frozenset()
    return rebuild(result_structure, (Traced(value, numbers) for value in values))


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
