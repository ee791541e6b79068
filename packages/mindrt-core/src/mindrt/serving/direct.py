"""A repeated run of a program that is one launch: from the feeds to the device and back, with no actor in between.

The first run of each shape goes through the actors. What they resized is then launched as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from mindrt.actors.single_launch import SingleLaunch
from mindrt.device.control import RunControl
from mindrt.device.memory import MemoryPool
from mindrt.device.tensor import resolved_shape
from mindrt.hooks.setup import Setup
from mindrt.ir import Array, Sizes
from mindrt.program.launching import Resized
from mindrt.program.tokens import Tokens, find_tokens

_MOST_SHAPES = 256
_kind_of = attrgetter("__class__", "dtype", "shape")


class ShortWay(Protocol):
    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """The results, or None to leave this run to the actors."""


class _Call(NamedTuple):
    resized: Resized
    reshapes: tuple[tuple[str, tuple[int, ...]], ...]
    """The results that are a buffer under another shape."""


def _token_finder(single: SingleLaunch) -> Callable[[Sequence[Array]], Tokens] | None:
    """From the feeds, for a program that leaves padding out. The count of tokens is then a size of its inputs."""
    if (finder := single.finder) is None:
        return None
    places = [single.inputs.index(slot) for slot in finder.inputs]
    return lambda feeds: find_tokens(finder.rule, *map(feeds.__getitem__, places))


class DirectRuns:
    def __init__(
        self, single: SingleLaunch, inputs: Sequence[str], outputs: Sequence[str], setup: Setup, pool: MemoryPool
    ) -> None:
        self._single = single
        self._inputs = tuple(inputs)
        self._counters = setup.counters
        self._pool = pool
        self._control = RunControl(setup.options.threads)
        info = single.launcher.info
        self._formats = info.output_formats
        self._results = [(name, info.outputs.index(slot)) for name, slot in zip(outputs, single.homes, strict=True)]
        program = single.program
        absorbed = single.launcher.kernel.absorbed
        slots = [None if index in absorbed else slot for index, slot in enumerate(info.inputs)]
        weights = [slot for slot in dict.fromkeys(slots) if slot not in single.inputs]
        self._weights = [None if slot is None else program.weights[slot].array for slot in weights]
        self._order = None if slots == list(single.inputs) else list(map([*single.inputs, *weights].index, slots))
        """Where the kernel's inputs are among the feeds and then the weights. None if they are just the feeds."""
        self._find_tokens = _token_finder(single)
        self._calls: dict[tuple[object, ...], _Call | None] = {}
        """By the feeds' kinds. None for a kind that has come only once."""

    @staticmethod
    def suits(single: SingleLaunch) -> bool:
        """Whether each result is a buffer of its own, as the caller must be given, and one arena will do."""
        info = single.launcher.info
        own = set(single.homes).intersection(info.outputs)
        return len(own) == len(single.homes) and info.workspace_count <= 1

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array] | None:
        """The results, or None to leave this run to the actors."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            return None
        try:
            arrays = [*map(feeds.__getitem__, self._inputs)]
            if self._find_tokens:
                arrays += self._find_tokens(arrays)
            kinds = (*map(_kind_of, arrays),)
            call = self._calls.get(kinds)
        except Exception:
            # A name is missing, or a feed is no array. The long way words that.
            return None
        if call is None and (call := self._prepare(kinds, arrays)) is None:
            return None
        resized, reshapes = call
        single = self._single
        device = single.launcher.device
        if self._order is not None:
            arrays += self._weights
            arrays = [*map(arrays.__getitem__, self._order)]

        # No call parts the taking of the arena from the `finally` that returns it, so Ctrl-C cannot either.
        pool = self._pool
        arena = None
        try:
            for size in resized.workspace_sizes:
                with pool.lock:
                    for workspace, holder in pool.holders.items():
                        if holder is None and workspace.size >= size and workspace.device is device:
                            pool.holders[workspace] = self
                            arena = workspace
                            break
                    else:
                        return None
            buffers = [*map(device.empty, resized.output_types, self._formats)]
            resized.launch(arrays, buffers, (arena.array,) if arena else (), self._control)
        except Exception as error:
            single.launcher.blame(error, resized)
        finally:
            if arena:
                pool.holders[arena] = None

        counters = self._counters
        counters.launches += single.kernel_count
        counters.plan_lookups += single.plan_lookups
        results = {}
        for name, place in self._results:
            results[name] = buffers[place]
        for name, shape in reshapes:
            results[name] = results[name].reshape(shape)
        return results

    def _prepare(self, kinds: tuple[object, ...], arrays: Sequence[Any]) -> _Call | None:
        if kinds not in self._calls:
            if len(self._calls) >= _MOST_SHAPES:
                self._calls.clear()
            self._calls[kinds] = None
            return None
        single = self._single
        program = single.program
        for array, declared in zip(arrays, program.types_of(single.inputs), strict=True):
            if type(array) is not np.ndarray or declared is None or array.dtype != declared.dtype:
                return None
        bindings = single.bind([array.shape for array in arrays])
        resized = single.resize(bindings, self._counters)
        sizes = Sizes(bindings)
        shapes = (resolved_shape(type.resolve(sizes)) for type in program.types_of(program.outputs) if type)
        reshapes = tuple(
            (name, shape)
            for (name, place), shape in zip(self._results, shapes, strict=True)
            if shape != resized.output_types[place].shape
        )
        call = self._calls[kinds] = _Call(resized, reshapes)
        return call
