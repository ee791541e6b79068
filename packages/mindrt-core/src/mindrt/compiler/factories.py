"""The built-in actors for the parts of a program."""

from collections.abc import Callable, Mapping
from functools import partial

from mindrt import operators as op
from mindrt.actors.actor import OpActor
from mindrt.actors.any_type import AnyTypeKernelActor
from mindrt.actors.control_flow import BranchActor, LoopActor
from mindrt.actors.factory import Part
from mindrt.actors.host import CopyActor, PythonCallActor, ReadShapeActor, ReadSizesActor
from mindrt.actors.kernels import KernelActor, SuperKernelActor
from mindrt.compiler.stretches import record
from mindrt.compiler.templates import instantiate
from mindrt.ir import Graph, Node, Operator, origins_of
from mindrt.ir.graph import name_origins


def _any_type_actor(node: Node, part: Part) -> OpActor:
    compiler, demands = part.compiler, node.attribute("demands", tuple)
    transform = partial(instantiate, node.attribute("template", Graph), compiler.folder)
    return AnyTypeKernelActor(
        node.place, node.inputs, node.outputs, demands, transform, compiler.compile, compiler.schedule
    )


_STRUCTURAL: Mapping[Operator, Callable[[Node, Part], OpActor]] = {
    op.any_type: _any_type_actor,
    op.branch: lambda node, part: BranchActor(node, part.device, part.compiler.body),
    op.python_call: lambda node, part: PythonCallActor(node, part.device),
    op.read_shape: lambda node, part: ReadShapeActor(node, part.device),
    op.read_sizes: lambda node, part: ReadSizesActor(node, part.device),
    op.repeat: lambda node, part: LoopActor(node, part.device, part.compiler.body),
    op.transfer: lambda node, part: CopyActor(node, part.device),
}


def structural_actor(part: Part) -> OpActor | None:
    node = part.nodes[0]
    return _STRUCTURAL[node.operator](node, part) if node.operator in _STRUCTURAL else None


def kernel_actor(part: Part) -> OpActor | None:
    program = part.program
    if part.nodes[0] not in program.steps:
        return None
    steps, origins = [program.steps[node] for node in part.nodes], origins_of(part.nodes)
    name = name_origins(origins) if origins else part.nodes[0].place
    if part.compiler.options.strategy == "per-kernel":
        return KernelActor(name, part.inputs, part.outputs, steps, program.weights)
    return SuperKernelActor(name, part.inputs, part.outputs, steps, program.weights, record(part))
