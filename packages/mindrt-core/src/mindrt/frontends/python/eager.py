"""Runs one function of `mindrt.ops` at once. Its kernels are selected the first time, and then found in a cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from mindrt.actors.context import OpContext
from mindrt.actors.factory import Program
from mindrt.actors.system import drive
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
from mindrt.hooks.registry import Registry
from mindrt.ir import Array, Builder, Fusion, Origin, Sizes, Value, ValueType, at, prune
from mindrt.options import Options
from mindrt.serving.tensor import Tensor, is_foreign, kind_of

Call: TypeAlias = Callable[[Sequence[Tensor]], object]

MOST_CALLS = 2048
CALLS: dict[Hashable, Call] = {}
"""By operator, attributes and the operands' kinds, which hold their device and types. The oldest goes first."""

_POOL = MemoryPool(None)


@lru_cache(64)
def compiler_for(device: str) -> Compiler:
    return Compiler(Registry(), Options(device=device, strategy="per-kernel"))


def upload(array: Array, device: str) -> Tensor:
    """A Tensor that holds a copy of `array`."""
    context = compiler_for(device).device.holder_of(array.dtype)
    return Tensor._of(context.upload(np.array(array, order="C")), array.dtype, array.shape, context)


def host_array(data: object, device: str) -> Array:
    """Like `as_array`, but `device` may read what NumPy cannot: another library's array on a GPU, or of bfloat16."""
    if not is_foreign(data):
        return as_array(data)
    context, control = compiler_for(device).device, RunControl()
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
) -> tuple[Program, Structure, Compiler]:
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

    def __init__(self, program: Program, structure: Structure, compiler: Compiler) -> None:
        self._program, self._structure, self._compiler = program, structure, compiler
        graph = program.graph
        straight = not graph.checks and all(node in program.steps and not node.defines for node in graph.nodes)
        self._actors = None if straight else compiler.schedule(program)
        self._steps = [(step, step.plan(Sizes())) for step in program.steps.values()] if straight else []
        self._exposed = [index for index, value in enumerate(graph.outputs) if self._exposes_a_constant(value)]

    def _exposes_a_constant(self, value: Value) -> bool:
        """Whether a write to this result, by way of DLPack, would change what later calls give."""
        while value.producer and value.producer.operator.fusion is Fusion.VIEW:
            value = value.producer.inputs[0]
        weight = self._program.weights.get(value)
        return weight is not None and not (isinstance(weight.array, np.ndarray) and not weight.array.flags.writeable)

    def __call__(self, operands: Sequence[Tensor]) -> object:
        compiler, device = self._compiler, self._compiler.device
        context = OpContext(_POOL, compiler.counters, tuple(compiler.devices.values()))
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

    def _launch(self, inputs: Sequence[DeviceTensor], context: OpContext) -> list[DeviceTensor]:
        graph, device = self._program.graph, self._compiler.device
        tensors = {**self._program.weights, **dict(zip(graph.inputs, inputs, strict=True))}
        for step, plan in self._steps:
            results = step.launch(plan, step.info.input_tensors(tensors), context.lease, context)
            tensors.update(zip(step.info.outputs, results, strict=True))
        results = [tensors[value] for value in graph.outputs]
        try:
            for index in self._exposed:
                results[index] = DeviceTensor.wrap(device.copy(results[index].array), device)
            device.synchronize(context)
        except Exception as error:
            raise_blamed(error, self._steps[-1][0].place if self._steps else "a constant", "its kernel")
        return results

    def shortcut(self) -> Call | None:
        """For function kernels on a device that needs no waiting for: nothing but calls of those functions."""
        device, graph, weights = self._compiler.device, self._program.graph, self._program.weights
        waits = type(device).synchronize is not DeviceContext.synchronize
        if waits or self._actors or self._exposed or self._structure is not None:
            return None
        places = {value: place for place, value in enumerate((*graph.inputs, *weights))}
        calls = []
        for step, plan in self._steps:
            if type(step.kernel) is not FunctionKernel or step.info.output_count != 1:
                return None
            calls.append((step.kernel.bind(plan.sizes), [places[value] for value in step.info.inputs]))
            places[step.info.outputs[0]] = len(places)
        (result,) = graph.outputs
        kind, last = kind_of(device.name, result.dtype, result.shape), places[result]
        constants = [weight.array for weight in weights.values()]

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


_array_of = attrgetter("_array")
