"""`jit` and `tensor`: the two ways into graphs that are written in Python."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, NamedTuple, Unpack, cast, overload

import numpy as np

from mindrt.actors.actor_set import ActorSet
from mindrt.actors.any_type import AnyTypeKernelActor
from mindrt.actors.linking import link
from mindrt.caching import OnceCache
from mindrt.compiler.pipeline import Compiler
from mindrt.compiler.templates import input_for
from mindrt.device.foreign import as_array
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError
from mindrt.frontends.python.control import is_result
from mindrt.frontends.python.definition import DEFAULT_DEVICE, is_array, value_of
from mindrt.frontends.python.eager import host_array, upload
from mindrt.frontends.python.promotion import dtype_of
from mindrt.frontends.python.tracing import NeedsArguments, Traced, is_tracing
from mindrt.frontends.python.trees import Container, Fixed, Structure, flatten, rebuild, rebuild_call
from mindrt.hooks.observer import Observer, check_observers
from mindrt.hooks.setup import Setup
from mindrt.ir import Builder, Demand, Graph, Value, dtypes, printable
from mindrt.ir.signature import TensorType
from mindrt.options import OptionKeywords, Options
from mindrt.program import table
from mindrt.program.report import report_variants
from mindrt.program.table import Key, Program, Template
from mindrt.serving.feeds import to_device
from mindrt.serving.runner import Runner, Stats
from mindrt.serving.tensor import Tensor

_MOST_SIGNATURES = 64
"""How many nestings and fixed arguments a traced function keeps graphs for."""
_MOST_DEVICES = 16
_ANY = TensorType(None, None)


def tensor(data: object, *, dtype: object = None, device: str | None = None) -> Tensor:
    """A copy of an array, a nested list, a number or a DLPack object on a device: by default its own, or "cpu"."""
    if not isinstance(device, str | None):
        raise InputError(f"device must be a name such as 'cpu', not {device!r}.")
    device = device or (data.device if isinstance(data, Tensor) else DEFAULT_DEVICE)
    array, wanted = host_array(data, device), None if dtype is None else dtype_of(dtype)
    if isinstance(data, list | tuple | int) and array.dtype in dtypes.INTEGERS and wanted in dtypes.INTEGERS:
        # As in NumPy, Python's integers must fit, whereas an array's wrap round.
        array = as_array(array, wanted)
    return upload(np.asarray(array, wanted), device)


@overload
def jit(function: Callable[..., object], /, **options: Unpack[OptionKeywords]) -> Function: ...
@overload
def jit(**options: Unpack[OptionKeywords]) -> Callable[[Callable[..., object]], Function]: ...
def jit(function: Callable[..., object] | None = None, /, **options: Unpack[OptionKeywords]) -> object:
    """Trace a function of `mindrt.ops`, and compile it once for each dtype and rank of its arguments.

    It takes `load`'s options. Without `device`, it runs where its Tensor arguments are.
    """
    settings = Options.from_keywords(**options)
    if settings.cache is not None:
        raise InputError("jit takes no cache: a Python function has no bytes by which to know it again.")
    make = partial(Function, options=settings, follows_tensors="device" not in options)
    return make if function is None else make(function)


@dataclass(frozen=True, eq=False, repr=False)
class _TracedProgram(Program):
    results: Structure = None


class _Specialiser(NamedTuple):
    """The actor for one form of call, and the names of its inputs."""

    actor: AnyTypeKernelActor
    names: Sequence[str]


class _Form(NamedTuple):
    """All that a trace depends on, except for the dtypes and ranks of its inputs."""

    runner: Runner
    unfused: bool
    structure: Structure
    leaves: tuple[Fixed | bool, ...]
    """A number that Python has needed, or for an input whether it is a number."""


class Function:
    """A function under `jit`. It takes arrays, Tensors and numbers, in any nesting, and returns Tensors.

    A number is an input like an array, until Python needs its value: from then on it is fixed, as strings and other
    objects always are, and each new value compiles again.
    """

    def __init__(self, function: Callable[..., object], options: Options, follows_tensors: bool) -> None:
        if not callable(function):
            raise InputError(f"jit takes a function, not {function!r}. Its options go by keyword.")
        update_wrapper(self, function)
        self._function, self._options, self._follows_tensors = function, options, follows_tensors
        self._runners = OnceCache[Runner](_MOST_DEVICES)
        self._actors = OnceCache[_Specialiser](_MOST_SIGNATURES)
        self._needed = OnceCache[set[int]](_MOST_SIGNATURES)
        """For each structure of the arguments, the positions of the numbers among its leaves that Python has needed."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self.run(arguments, keywords)

    def run(
        self,
        arguments: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
        *,
        timeout: float | None = None,
        observers: Sequence[Observer] = (),
    ) -> Any:
        """Call the function with the options of a run."""
        if is_tracing():
            return self._function(*arguments, **keywords or {})
        leaves, structure = flatten((tuple(arguments), keywords or {}), _is_leaf)
        watching, runner = check_observers(observers), self._runner_for(leaves)
        unfused, numbers = runner.must_unfuse(watching), tuple(map(_is_number, leaves))
        while True:
            try:
                needed = self._needed.get(structure, set) if any(numbers) else set()
                form = _Form(runner, unfused, structure, _roles(leaves, needed) if needed else numbers)
                actor = self._actors.get(form, partial(self._make_actor, form))
            except TypeError as error:
                raise InputError(f"an argument is no array, and cannot be fixed either: {error}.") from error
            feeds = [leaf for leaf, role in zip(leaves, form.leaves, strict=True) if type(role) is not Fixed]
            try:
                return _launch(runner, actor, feeds, timeout, watching)
            except NeedsArguments as more:
                needed |= more.positions

    def stats(self) -> Stats:
        each = [astuple(runner.stats()) for runner in self._runners.values()]
        return Stats(*map(sum, zip(astuple(Stats()), *each, strict=True)))

    def explain(self) -> str:
        """The kernels of each graph that has been compiled so far."""
        reports = (report_variants(actor.name, actor.template.variants.items()) for actor, _ in self._actors.values())
        return "\n".join(printable(line) for report in reports for line in report.lines())

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        """By name where it has taken its function's place in a module, as with a decorator."""
        name = getattr(self._function, "__qualname__", "")
        if getattr(inspect.getmodule(self._function), name, None) is self:
            return name
        return Function, (self._function, self._options, self._follows_tensors)

    def _runner_for(self, leaves: Sequence[object]) -> Runner:
        options = self._options
        devices = (leaf.device for leaf in leaves if isinstance(leaf, Tensor) and self._follows_tensors)
        device = next(devices, options.device)
        return self._runners.get(device, lambda: Runner(Setup(replace(options, device=device))))

    def _make_actor(self, form: _Form) -> _Specialiser:
        compiler = Compiler(form.runner.setup, unfused=form.unfused)
        names = _names_of_leaves(self._function, form.structure)
        positions = [position for position, role in enumerate(form.leaves) if not isinstance(role, Fixed)]
        parameters = [Value(None, names[position]) for position in positions]

        def trace(key: Key) -> tuple[Graph, Structure]:
            leaves = [role.value if isinstance(role, Fixed) else None for role in form.leaves]
            with Builder(compiler.folder) as builder:
                for position, value, seen in zip(positions, parameters, key, strict=True):
                    numbers = frozenset([position] if form.leaves[position] else [])
                    leaves[position] = Traced(input_for(builder, value, seen), numbers)
                arguments, keywords = rebuild_call(form.structure, leaves)
                results, shape = flatten(self._function(*arguments, **keywords), is_result)
                return builder.finish(map(value_of, results)), shape

        def compile(traced: tuple[Graph, Structure]) -> Program:
            return _TracedProgram(**vars(compiler.program_of(traced[0])), results=traced[1])

        template = Template((Demand.RANK,) * len(parameters), trace, compile, OnceCache(table.MOST_VARIANTS))
        name = getattr(self._function, "__qualname__", "the function")
        actor = AnyTypeKernelActor(name, range(len(parameters)), (), template, link)
        return _Specialiser(actor, [value.name for value in parameters])


def _is_number(part: object) -> bool:
    return type(part) in (int, float)


def _is_leaf(part: object) -> bool:
    return _is_number(part) or (is_array(part) and not isinstance(part, type))


def _roles(leaves: Sequence[object], needed: set[int]) -> tuple[Fixed | bool, ...]:
    """`_Form.leaves`, given the positions of the numbers that Python has needed."""
    return tuple(_is_number(it) and (Fixed.of(it) if place in needed else True) for place, it in enumerate(leaves))


def _launch(
    runner: Runner,
    specialiser: _Specialiser,
    feeds: Sequence[object],
    timeout: float | None,
    observers: Sequence[Observer],
) -> object:
    context = runner.open(timeout)
    chosen = []

    def start(_: bool) -> tuple[ActorSet, list[DeviceTensor]]:
        device = runner.setup.device
        pairs = zip(specialiser.names, feeds, strict=True)
        inputs = [to_device(name, feed, _ANY, device, device) for name, feed in pairs]
        chosen.append(specialiser.actor.specialise(inputs, context))
        return chosen[0], inputs

    results = runner.run(context, start, observers, to_host=False)
    return rebuild(cast("_TracedProgram", chosen[0].program).results, iter(results))


def _names_of_leaves(function: Callable[..., object], call: Structure) -> list[str]:
    """Names like `x` and `weights[2]`, for errors."""

    def within(name: str, structure: Structure) -> list[str]:
        if not isinstance(structure, Container):
            return [name] if structure is None else []
        labelled = zip(structure.names or itertools.count(), structure.children, strict=False)
        return [leaf for label, child in labelled for leaf in within(f"{name}[{label!r}]", child)]

    assert isinstance(call, Container)
    arguments, keywords = (part for part in call.children if isinstance(part, Container))
    known = []
    with suppress(ValueError):  # some built-in functions have no signature
        parameters = inspect.signature(function).parameters.values()
        known = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    names = [known[index] if index < len(known) else f"argument {index}" for index in range(len(arguments.children))]
    pairs = zip((*names, *keywords.names), (*arguments.children, *keywords.children), strict=True)
    return [leaf for name, child in pairs for leaf in within(str(name), child)]
