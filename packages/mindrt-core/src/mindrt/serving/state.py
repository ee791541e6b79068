"""Tensors that a Model keeps on its device from one run to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mindrt.device.memory import Lease, OverLimit
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, OutOfMemoryError, RunError
from mindrt.forking import renew_now_and_after_fork
from mindrt.ir import Array, printable
from mindrt.ir.signature import Signature, TensorType
from mindrt.serving.feeds import detached, to_device, unknown_name

if TYPE_CHECKING:
    from mindrt.program.table import Program
    from mindrt.serving.runner import Runner

Contents = Mapping[str, DeviceTensor]
"""By the name of the input. A run replaces all of it at once, or nothing."""


class Carrying(NamedTuple):
    """What a state and its copies have in common."""

    runner: Runner
    follows: Mapping[str, str]
    """For each carried input, the output that is its next value."""
    returned: tuple[str, ...]
    """The other outputs."""
    initial: Contents
    lease: Lease


class State:
    """What a model carries from run to run, such as a decoder's cache. Make one with `Model.new_state`."""

    def __init__(self, carrying: Carrying, contents: Contents) -> None:
        self._carrying = carrying
        self._contents = contents
        renew_now_and_after_fork(self)

    def renew(self) -> None:
        self._user: dict[None, object] = {}
        """The run that has the state, if any. `setdefault` decides between threads, and Ctrl-C cannot cut it in two."""

    def __getitem__(self, name: str) -> Array:
        """A copy on the host of what the next run will get for this input."""
        if name not in self._contents:
            raise KeyError(f"the state has no input {name!r}. It has {', '.join(map(repr, self._contents))}.")
        return np.array(self._contents[name].download(), order="C")

    def copy(self) -> State:
        """A state that goes on from here by itself. The two share their memory until they differ."""
        return State(self._carrying, self._contents)

    def reset(self) -> None:
        """Go back to the initial values."""
        turn = Turn(self)
        try:
            turn.begin()
            self._contents = self._carrying.initial
        finally:
            turn.end()

    def __iter__(self) -> Iterator[str]:
        return iter(self._carrying.follows)

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, copied: object) -> State:
        return self.copy()

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a State lives in one Model. Pickle {name: state[name] for name in state}, and pass `initial`.")

    def __repr__(self) -> str:
        return printable(f"<State of {', '.join(f'{name}: {it.type}' for name, it in self._contents.items())}>")


class Turn:
    """One run's use of a state, which changes only in `commit`."""

    __slots__ = ("_next", "_state", "carrying", "contents")

    def __init__(self, state: State) -> None:
        self._state = state
        self.carrying = state._carrying
        self.contents = self._next = state._contents

    @staticmethod
    def of(state: object, runner: Runner) -> Turn:
        if not isinstance(state, State):
            raise InputError(f"state must be what the model's new_state returned, not {type(state).__name__}.")
        if state._carrying.runner is not runner:
            raise InputError("this state belongs to another Model. Make one with this model's new_state.")
        return Turn(state)

    def begin(self) -> None:
        if self._state._user.setdefault(None, self) is not self:
            raise RunError("another run is using this state. Wait for that, or give each run its own state.copy().")
        self.contents = self._next = self._state._contents

    def joined(self, feeds: Mapping[str, object]) -> Mapping[str, object]:
        """The caller's feeds and the carried ones."""
        if not isinstance(feeds, Mapping):
            return feeds
        if not self.contents.keys().isdisjoint(feeds):
            name = next(name for name in feeds if name in self.contents)
            raise InputError(f"input {name!r} is carried by the state, so it cannot be fed too.")
        return {**feeds, **self.contents}

    def computed_for(self, wanted: tuple[str, ...], outputs: tuple[str, ...]) -> tuple[str, ...]:
        """Of a model's outputs, those that the caller or the state wants."""
        if wanted is self.carrying.returned:
            return outputs
        needed = {*wanted, *self.carrying.follows.values()}
        return tuple(name for name in outputs if name in needed)

    def inputs_for(self, signature: Signature, program: Program, feeds: Mapping[str, object]) -> list[DeviceTensor]:
        setup = self.carrying.runner.setup
        inputs = []
        for (name, declared), reader in zip(signature.inputs.items(), program.input_devices, strict=True):
            device = setup.devices[reader]
            if (held := self.contents.get(name)) is None:
                inputs.append(to_device(name, feeds.get(name), declared, device, setup.device))
            elif held.device is device.holder_of(held.dtype) and (
                declared.dtype is None or declared.dtype == held.dtype
            ):
                # Without its owner, so that a result which is a view of it gets copied.
                inputs.append(DeviceTensor(held.array, held.dtype, held.shape, held.device))
            else:
                inputs.append(to_device(name, held.download(), declared, device, setup.device))
        return inputs

    def propose(self, outputs: Sequence[DeviceTensor]) -> None:
        """The run's carried outputs, which nobody else may hold. They count against `memory_limit` from here on."""
        lease = self.carrying.lease
        self._next = {name: _counted(name, it, lease) for name, it in zip(self.carrying.follows, outputs, strict=True)}

    def commit(self) -> None:
        self._state._contents = self._next

    def end(self) -> None:
        """It may be called again, and without `begin`."""
        if self._state._user.get(None) is self:
            self._state._user = {}


def new_state(runner: Runner, signature: Signature, follows: object, initial: object) -> State:
    if not isinstance(follows, Mapping) or not follows:
        raise InputError(f"a state needs a dict from input names to the outputs that follow them, not {follows!r}.")
    if not isinstance(initial, Mapping):
        raise InputError(f"initial must be a dict from input names to arrays, not {type(initial).__name__}.")
    for name, output in follows.items():
        _check_pair(signature, name, output)
    for name in initial:
        if name not in follows:
            raise InputError(f"initial has {name!r}, but the state carries only {', '.join(map(repr, follows))}.")
    lease = Lease(runner.pool)
    device = runner.setup.device
    contents = {}
    for name in follows:
        declared = _declared(signature, name)
        feed = detached(name, initial[name]) if name in initial else _zeros(name, declared)
        tensor = to_device(name, feed, declared, device, device)
        if not _may_be_equal(TensorType(tensor.dtype, tensor.shape), declared):
            raise InputError(f"the initial value of {name!r} is {tensor.type}, but the model takes {declared}.")
        own = DeviceTensor(tensor.device.copy(tensor.array), tensor.dtype, tensor.shape, tensor.device)
        contents[name] = _counted(name, own, lease)
    returned = tuple(name for name in signature.outputs if name not in follows.values())
    return State(Carrying(runner, dict(follows), returned, contents, lease), contents)


def _declared(signature: Signature, name: str) -> TensorType:
    return signature.inputs[name] if name in signature.inputs else signature.optional[name]


def _check_pair(signature: Signature, name: str, output: object) -> None:
    if name not in signature.inputs and name not in signature.optional:
        raise InputError(unknown_name("input", name, signature.inputs))
    if not isinstance(output, str) or output not in signature.outputs:
        raise InputError(unknown_name("output", output, signature.outputs))
    taken = _declared(signature, name)
    given = signature.outputs[output]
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


def _counted(name: str, tensor: DeviceTensor, lease: Lease) -> DeviceTensor:
    size = math.prod(tensor.shape) * tensor.dtype.itemsize
    try:
        return DeviceTensor(tensor.array, tensor.dtype, tensor.shape, tensor.device, lease.claim(size))
    except OverLimit as error:
        raise OutOfMemoryError(f"the state needs {size:,} bytes for {name!r}, but {error}.") from error
