"""An `ExportedProgram` as a source of graphs, and the `.pt2` file that holds one."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import TreeSpec
from torch.utils._sympy.value_ranges import ValueRanges

from mindrt.errors import ModelError, UnsupportedError
from mindrt.frontends.torch import decompositions
from mindrt.frontends.torch.importer import Importer
from mindrt.frontends.torch.inputs import bind_sizes
from mindrt.frontends.torch.registry import operand
from mindrt.frontends.torch.scalars import SYMBOLIC, scalar_dtype
from mindrt.frontends.torch.tensors import IR_DTYPES, to_array
from mindrt.hooks.records import ImportContext
from mindrt.ir import Builder, Graph, Origin, Value, ValueType, at, constant, prune
from mindrt.ir.signature import Signature, TensorType

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.USER_INPUT_MUTATION)


def read_archive(archive: str | bytes, size_names: Mapping[str, str] | None = None) -> ExportedSource:
    """Open a `.pt2` file that the user trusts, by its path or its bytes. Stored pickles of Models call this by name."""
    try:
        with open(archive, "rb") if isinstance(archive, str) else io.BytesIO(archive) as file:
            program = torch.export.load(file)
    except Exception as error:
        what = repr(archive) if isinstance(archive, str) else "the bytes"
        raise ModelError(f"cannot read {what} as a program saved by torch.export.save: {error}") from error
    return ExportedSource(program, size_names)


class ExportedSource:
    """Holds a copy of the weights, so that training the module afterwards changes no Model.

    A Model has no state. So a buffer that the program updates is an input, and like an input that it updates in place,
    has an output called `updated_<name>`.
    """

    external_files: Mapping[str, os.stat_result] = MappingProxyType({})

    def __init__(self, program: ExportedProgram, size_names: Mapping[str, str] | None = None) -> None:
        try:
            self._program = program.run_decompositions(decompositions.for_exporting())
        except Exception as error:
            raise ModelError(f"Torch cannot bring the exported program into functional form: {error}") from error
        self._size_names = size_names or _size_names(program)
        copies: dict[int, torch.Tensor] = {}
        for held in (self._program.state_dict, self._program.constants):
            for name, weight in held.items():
                if isinstance(weight, torch.Tensor):
                    # Tied weights stay tied.
                    held[name] = copies.get(id(weight)) if id(weight) in copies else _copy_of(weight)
                    copies[id(weight)] = held[name]

    def __reduce__(self) -> tuple[object, ...]:
        archive = io.BytesIO()
        torch.export.save(self._program, archive)
        return read_archive, (archive.getvalue(), self._size_names)

    def build(self, context: ImportContext, /) -> tuple[Graph, Signature]:
        importer = Importer(context.options)
        with Builder(context.folder) as builder:
            with at(Origin("the inputs")):
                given = self._declare_inputs(importer, builder)
            outputs = dict(self._named_outputs(importer, importer.run(self._program.graph, given)))
        importer.report()
        graph = prune(builder.finish(outputs.values()))
        return graph, Signature(
            {value.name: TensorType.of(value.type) for value in graph.inputs},
            {name: TensorType.of(value.type) for name, value in outputs.items()},
        )

    def _declare_inputs(self, importer: Importer, builder: Builder) -> dict[fx.Node, object]:
        program, scalars = self._program, importer.scalars
        updated = {spec.target for spec in program.graph_signature.output_specs if spec.kind in _UPDATES}
        weights = {**program.state_dict, **program.constants}
        fed: dict[str, fx.Node] = {}
        given: dict[fx.Node, object] = {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            traced = node.meta.get("val")
            if spec.kind is InputKind.TOKEN:
                given[node] = constant(to_array(torch.empty(0)))
            elif spec.kind is InputKind.USER_INPUT or spec.target in updated:
                # Any other argument was fixed when the program was exported.
                if isinstance(traced, (torch.Tensor, *SYMBOLIC)):
                    fed[spec.target or node.name] = node
                given[node] = traced
            else:
                held = weights[spec.target]
                given[node] = builder.constant(to_array(held), spec.target) if isinstance(held, torch.Tensor) else held

        tensors = {name: node.meta["val"] for name, node in fed.items() if isinstance(node.meta["val"], torch.Tensor)}
        bind_sizes(scalars, tensors, self._describe)
        for name, node in fed.items():
            traced = node.meta["val"]
            if name in tensors:
                given[node] = builder.input(scalars.type_of(_plain(traced, f"input {name!r}")), name)
            else:
                scalars.bind(traced, scalars.read(traced, builder.input(ValueType(scalar_dtype(traced), ()), name)))
        return given

    def _describe(self, size: torch.SymInt) -> tuple[str, ValueRanges[sympy.Expr]]:
        expression = size.node.expr
        allowed = self._program.range_constraints.get(expression) or size.node.shape_env.bound_sympy(expression)
        name = self._size_names.get(str(expression), str(expression))
        # Export traces as if every size were at least 2, and then lets its programs take 0 and 1 too.
        return name, ValueRanges(allowed.lower if allowed.lower > 2 else 0, allowed.upper)

    def _named_outputs(self, importer: Importer, returned: Iterable[object]) -> Iterable[tuple[str, Value]]:
        names = iter(_output_names(self._program))
        for result, spec in zip(returned, self._program.graph_signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                name = next(names)
            elif spec.kind in _UPDATES:
                name = f"updated_{spec.target}"
            elif spec.kind is OutputKind.TOKEN:
                continue
            else:
                raise UnsupportedError(f"the program has an output of the kind {spec.kind.name}, which a Model lacks.")
            traced = result.meta["val"] if isinstance(result, fx.Node) else result
            if isinstance(traced, torch.Tensor):
                _plain(traced, f"output {name!r}")
                yield name, importer.tensor(result)
            elif isinstance(traced, (*SYMBOLIC, int, float)):
                yield name, operand(importer.scalars.number(traced), scalar_dtype(traced))


def _copy_of(weight: torch.Tensor) -> torch.Tensor:
    copy = weight.detach().clone()
    return torch.nn.Parameter(copy, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else copy


def _plain(tensor: torch.Tensor, what: str) -> torch.Tensor:
    if tensor.dtype not in IR_DTYPES:
        raise UnsupportedError(f"{what} is {tensor.dtype}, which mindrt has no dtype for. Pass it as real numbers.")
    return tensor


def _size_names(program: ExportedProgram) -> dict[str, str]:
    """What the user called each size, in `torch.export.Dim`. A saved program has lost these names."""
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt):
                environment = size.node.shape_env
                given = environment.source_name_to_debug_name
                return {
                    str(environment.replace(symbol)): given[source.name]
                    for symbol, sources in environment.var_to_sources.items()
                    for source in sources
                    if source.name in given
                }
    return {}


def _output_names(program: ExportedProgram) -> list[str]:
    """The keys and field names that lead to each result, or `output_0` and so on where there are none."""
    paths = list(_paths(program.call_spec.out_spec))
    names = [
        ".".join(map(str, path)) if any(isinstance(step, str) for step in path) else f"output_{index}"
        for index, path in enumerate(paths)
    ]
    return names if len(set(names)) == len(names) else [f"output_{index}" for index in range(len(names))]


def _paths(structure: TreeSpec) -> Iterable[tuple[object, ...]]:
    if structure.is_leaf():
        yield ()
        return
    # Dictionaries and transformers' outputs keep their keys as the context, and a named tuple keeps its class.
    context = getattr(structure.context, "_fields", structure.context)
    keys = context if isinstance(context, list | tuple) else ()
    named = len(keys) == structure.num_children and all(isinstance(key, str) for key in keys)
    for index in range(structure.num_children):
        for path in _paths(structure.child(index)):
            yield keys[index] if named else index, *path
