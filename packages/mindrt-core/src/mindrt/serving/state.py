"""Tensors that a Model keeps on its device from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mindrt.device.memory import Lease, OverLimit
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, OutOfMemoryError, RunError
from mindrt.forking import renew_now_and_after_fork
from mindrt.ir import Array, Symbol, dims, printable
from mindrt.ir.signature import ContainerType, Signature, TensorType
from mindrt.program.table import Program
from mindrt.serving.feeds import to_device, unknown_name
from mindrt.serving.rooms import Rooms
from mindrt.serving.runner import Runner


class Snapshot(NamedTuple):
    """A state's values, by the names of the inputs. A run replaces all of it at once, or nothing."""

    tensors: Mapping[str, DeviceTensor]
    rooms: Rooms | None = None

    def read(self, name: str) -> Array:
        """On the host, perhaps in the state's own memory."""
        if self.rooms and (room := self.rooms.by_name.get(name)):
            return room.read()
        return self.tensors[name].download()

    def outline(self, name: str) -> DeviceTensor:
        """A tensor of the right type, without an array."""
        if self.rooms and (room := self.rooms.by_name.get(name)):
            return DeviceTensor(None, room.buffer.dtype, room.shape, room.buffer.device)
        tensor = self.tensors[name]
        return DeviceTensor(None, tensor.dtype, tensor.shape, tensor.device)


class Carrying:
    """What a state and its copies have in common."""

    def __init__(
        self, runner: Runner, signature: Signature, program: Program, follows: object, initial: object
    ) -> None:
        if not isinstance(follows, Mapping) or not follows:
            raise InputError(f"a state needs a dict from input names to the outputs that follow them, not {follows!r}.")
        if not isinstance(initial, Mapping):
            raise InputError(f"initial must be a dict from input names to arrays, not {type(initial).__name__}.")
        for name, output in follows.items():
            _check_pair(signature, name, output)
        for name in initial:
            if name not in follows:
                raise InputError(f"initial has {name!r}, but the state carries only {', '.join(map(repr, follows))}.")
        self.runner = runner
        self.follows: dict[str, str] = dict(follows)
        """For each carried input, the output that is its next value."""
        self.inputs = tuple(signature.inputs)
        self.outputs = tuple(signature.outputs)
        followers = list(follows.values())
        self.returned = tuple(name for name in self.outputs if name not in followers)
        self.caches = tuple(
            cache
            for cache in signature.caches
            if follows.get(cache.input) == cache.output and followers.count(cache.output) == 1
        )
        self.in_rooms = frozenset(cache.input for cache in self.caches)
        symbols = dims.symbols_of(cache.added for cache in self.caches)
        self.sources = {
            size: (name, axis)
            for name, type in zip(self.inputs, program.types_of(program.inputs), strict=True)
            for axis, size in enumerate(type.shape if type else ())
            if isinstance(size, Symbol) and size in symbols
        }
        """An input and its axis for each size that decides how many rows a run adds."""
        self._lease = Lease(runner.pool)
        self.initial = Snapshot({name: self._first(name, _declared(signature, name), initial) for name in follows})

    def claim(self, name: str, size: int) -> object:
        """Count bytes against `memory_limit` for as long as the returned owner lives."""
        try:
            return self._lease.claim(size)
        except OverLimit as error:
            raise OutOfMemoryError(f"the state needs {size:,} bytes for {name!r}, but {error}.") from error

    def counted(self, name: str, tensor: DeviceTensor) -> DeviceTensor:
        owner = self.claim(name, math.prod(tensor.shape) * tensor.dtype.itemsize)
        return DeviceTensor(tensor.array, tensor.dtype, tensor.shape, tensor.device, owner)

    def _first(self, name: str, declared: TensorType, initial: Mapping[str, object]) -> DeviceTensor:
        device = self.runner.setup.device
        tensor = to_device(name, initial[name] if name in initial else _zeros(name, declared), declared, device, device)
        if not _may_be_equal(TensorType(tensor.dtype, tensor.shape), declared):
            raise InputError(f"the initial value of {name!r} is {tensor.type}, but the model takes {declared}.")
        own = self.counted(name, tensor)
        own.array = tensor.device.copy(tensor.array)
        return own


class State:
    """What a model carries from run to run, such as a decoder's cache. Make one with `Model.new_state`."""

    def __init__(self, carrying: Carrying, snapshot: Snapshot) -> None:
        self._carrying = carrying
        self._snapshot = snapshot
        self._guard = Guard()

    def __getitem__(self, name: str) -> Array:
        """A copy on the host of what the next run will get for this input."""
        if name not in self._carrying.follows:
            raise KeyError(f"the state has no input {name!r}. It has {', '.join(map(repr, self))}.")
        return np.array(self._snapshot.read(name), order="C")

    def copy(self) -> State:
        """A state that goes on from here by itself. The two share their memory until they differ."""
        return State(self._carrying, self._snapshot)

    def reset(self) -> None:
        """Go back to the initial values."""
        user = object()
        try:
            self._guard.take(user)
            self._snapshot = self._carrying.initial
        finally:
            self._guard.release(user)

    def __iter__(self) -> Iterator[str]:
        return iter(self._carrying.follows)

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, copied: object) -> State:
        return self.copy()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a State lives in one Model. Pickle {name: state[name] for name in state}, and pass `initial`.")

    def __repr__(self) -> str:
        return printable(f"<State of {', '.join(f'{name}: {self._snapshot.outline(name).type}' for name in self)}>")


class Guard:
    """Admits one user at a time, and refuses any other. Each step is one operation, which Ctrl-C cannot cut in two."""

    def __init__(self) -> None:
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._user: dict[None, object] = {}

    def take(self, user: object) -> None:
        if self._user.setdefault(None, user) is not user:
            raise RunError("another run is using this state. Wait for that, or give each run its own state.copy().")

    def release(self, user: object) -> None:
        """It does nothing for one that is not the user."""
        if self._user.get(None) is user:
            self._user = {}


def _declared(signature: Signature, name: str) -> TensorType:
    return signature.inputs[name] if name in signature.inputs else signature.optional[name]


def _check_pair(signature: Signature, name: str, output: object) -> None:
    if name not in signature.inputs and name not in signature.optional:
        raise InputError(unknown_name("input", name, signature.inputs))
    if not isinstance(output, str) or output not in signature.outputs:
        raise InputError(unknown_name("output", output, signature.outputs))
    taken = _declared(signature, name)
    given = signature.outputs[output]
    if isinstance(taken, ContainerType) or isinstance(given, ContainerType):
        raise InputError(f"a state carries only tensors, but {name!r} is {taken} and {output!r} is {given}.")
    if not _may_be_equal(taken, given):
        raise InputError(f"output {output!r} is {given}, so it cannot follow input {name!r}, which is {taken}.")


def _may_be_equal(a: TensorType, b: TensorType) -> bool:
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        return False
    if a.shape is None or b.shape is None:
        return True
    return len(a.shape) == len(b.shape) and all(
        x == y for x, y in zip(a.shape, b.shape, strict=True) if isinstance(x, int) and isinstance(y, int)
    )


def _zeros(name: str, declared: TensorType) -> Array:
    sizes = [size for size in declared.shape or () if isinstance(size, int)]
    if declared.dtype is None or declared.shape is None or len(sizes) < len(declared.shape):
        raise InputError(f"input {name!r} is {declared}, which leaves its first value open. Give that in `initial`.")
    return np.zeros(sizes, declared.dtype)
