"""Runs one function of `mindrt.ops` at once. Its kernels are selected the first time, and then found in a cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from mindrt.actors.context import OpContext
from mindrt.actors.linking import link
from mindrt.actors.system import drive
from mindrt.compiler.building import BuiltGraph
from mindrt.compiler.pipeline import Compiler
from mindrt.device.blame import raise_blamed
from mindrt.device.context import DeviceContext
from mindrt.device.control import RunControl
from mindrt.device.foreign import as_array
from mindrt.device.kernel import FunctionKernel
from mindrt.device.memory import MemoryPool
from mindrt.device.tensor import DeviceTensor
from mindrt.errors import InputError, OperandError
from mindrt.frontends.python.trees import Structure, flatten, rebuild
from mindrt.hooks.setup import Setup
from mindrt.ir import Array, Builder, Fusion, Origin, Sizes, Value, ValueType, at, prune
from mindrt.options import Options
from mindrt.program.route import Route
from mindrt.program.table import Stretch
from mindrt.serving.tensor import Tensor, is_foreign, kind_of

Call: TypeAlias = Callable[[Sequence[Tensor]], object]

MOST_CALLS = 2048
CALLS: dict[Hashable, Call] = {}
"""By operator, attributes and the operands' kinds, which hold their device and types. The oldest goes first."""

_POOL = MemoryPool(None)


@lru_cache(64)
def compiler_for(device: str) -> Compiler:
    return Compiler(Setup(Options(device=device, strategy="per-kernel")))


def upload(array: Array, device: str) -> Tensor:
    """A Tensor that holds a copy of `array`."""
    context = compiler_for(device).setup.device.holder_of(array.dtype)
    return Tensor._of(context.upload(np.array(array, order="C")), array.dtype, array.shape, context)


def host_array(data: object, device: str) -> Array:
    """Like `as_array`, but `device` may read what NumPy cannot: another library's array on a GPU, or of bfloat16."""
    if not is_foreign(data):
        return as_array(data)
    context, control = compiler_for(device).setup.device, RunControl()
    context.begin(control)
    adopted = context.adopt(data)
    context.synchronize(control)
    return as_array(data if adopted is None else context.download(adopted))


def select_and_call(
    key: Hashable, name: str, build: Callable[[Sequence[Value]], object], operands: Sequence[Tensor], device: str
) -> object:
    """Launch what `build` makes of the operands, and keep its kernels in `CALLS` under `key`."""
    general = _Call(*_select(name, build, operands, compiler_for(device)))
    result = general(operands)
    if len(CALLS) >= MOST_CALLS:
        with suppress(KeyError, RuntimeError):  # another thread is making room too
            del CALLS[next(iter(CALLS))]
    CALLS[key] = general.shortcut() or general
    return result


def _select(
    name: str, build: Callable[[Sequence[Value]], object], operands: Sequence[Tensor], compiler: Compiler
) -> tuple[BuiltGraph, Structure, Compiler]:
    try:
        with Builder() as builder, at(Origin(name)):
            built = build([builder.input(ValueType(operand.dtype, operand.shape)) for operand in operands])
    except OperandError as error:
        raise InputError(str(error)) from None
    results, structure = flatten(built, lambda part: isinstance(part, Value))
    graph = builder.finish(value for value in results if isinstance(value, Value))
    return compiler.compile_plainly(prune(graph)), structure, compiler


class _Call:
    """A few kernels at fixed shapes, launched one after another through their cached `OpRuntimeInfo`.

    Only a function with a data-dependent shape, or one that leaves the device, takes the way through actors.
    """

    def __init__(self, built: BuiltGraph, structure: Structure, compiler: Compiler) -> None:
        self._structure = structure
        self._setup = compiler.setup
        self._program = program = compiler.tabulate(built)
        rows = list(program.rows)
        has_only_kernels = all(isinstance(part, Stretch) for part in program.parts)
        straight = has_only_kernels and not program.checks and not any(row.defines for row in rows)
        self._actors = None if straight else link(program)
        self._route = Route(program, rows if straight else (), program.inputs, program.outputs)
        self._plan = self._route.resize(Sizes())
        self._exposed = [index for index, value in enumerate(built.graph.outputs) if _exposes_a_constant(value, built)]

    def __call__(self, operands: Sequence[Tensor]) -> object:
        setup = self._setup
        device = setup.device
        context = OpContext(_POOL, setup.counters, tuple(setup.devices.values()))
        device.begin(context)
        inputs = [operand._as_device_tensor(device) for operand in operands]
        try:
            results = drive(self._actors, context, inputs) if self._actors else self._launch(inputs, context)
        finally:
            try:
                context.lease.close()
            except BaseException:
                context.lease.close()  # Ctrl-C cut the first call short
                raise
        return rebuild(self._structure, (Tensor._of(it.array, it.dtype, it.shape, it.device) for it in results))

    def _launch(self, inputs: list[DeviceTensor], context: OpContext) -> list[DeviceTensor]:
        device = self._setup.device
        results = self._route.run(self._plan, inputs, {}, context)
        try:
            for index in self._exposed:
                results[index] = DeviceTensor.wrap(device.copy(results[index].array), device)
            device.synchronize(context)
        except Exception as error:
            launchers = self._route.launchers
            raise_blamed(error, launchers[-1].info.place if launchers else "a constant", "its kernel")
        return results

    def shortcut(self) -> Call | None:
        """For function kernels on a device that needs no waiting for: nothing but calls of those functions."""
        device = self._setup.device
        program = self._program
        waits = type(device).synchronize is not DeviceContext.synchronize
        if waits or self._actors or self._exposed or self._structure is not None:
            return None
        places = {slot: place for place, slot in enumerate((*program.inputs, *program.weights))}
        calls = []
        for launcher in self._route.launchers:
            if type(launcher.kernel) is not FunctionKernel or launcher.info.output_count != 1:
                return None
            calls.append((launcher.kernel.bind(Sizes()), [places[slot] for slot in launcher.info.inputs]))
            places[launcher.info.outputs[0]] = len(places)
        (result,) = program.types_of(program.outputs)
        assert result
        kind = kind_of(device.name, result.dtype, result.shape)
        last = places[program.outputs[0]]
        constants = [weight.array for weight in program.weights.values()]

        def call(operands: Sequence[Tensor]) -> object:
            arrays = [*map(_array_of, operands), *constants]
            try:
                for function, inputs in calls:
                    arrays.append(function(*map(arrays.__getitem__, inputs)))
            except Exception:
                # Once more the long way, which words the error.
                return self(operands)
            return Tensor(arrays[last], kind, device)

        def binary(operands: Sequence[Tensor]) -> object:
            try:
                return Tensor(calls[0][0](operands[0]._array, operands[1]._array), kind, device)
            except Exception:
                return self(operands)

        def unary(operands: Sequence[Tensor]) -> object:
            try:
                return Tensor(calls[0][0](operands[0]._array), kind, device)
            except Exception:
                return self(operands)

        alone = len(calls) == 1 and calls[0][1] == list(range(last)) and not constants
        return {1: unary, 2: binary}.get(last, call) if alone else call


def _exposes_a_constant(value: Value, built: BuiltGraph) -> bool:
    """Whether a write to this result, by way of DLPack, would change what later calls give."""
    while value.producer and value.producer.operator.fusion is Fusion.VIEW:
        value = value.producer.inputs[0]
    weight = built.weights.get(value)
    return weight is not None and not (isinstance(weight.array, np.ndarray) and not weight.array.flags.writeable)


_array_of = attrgetter("_array")
