"""An example plugin: logs the range of chosen tensors, run by run, to the logger "mindrt_audit".

An ONNX model chooses a tensor with an `Audit` node of the domain `example.audit`, and a pass adds one after every
softmax. Install the package, or pass this module in `plugins=`.
"""

import logging
from collections.abc import Iterable

from mindrt.backend import (
    ActorFactory,
    CustomOperator,
    DeviceTensor,
    Frame,
    Fusion,
    Graph,
    Node,
    OpActor,
    OpContext,
    Part,
    Pass,
    PassContext,
    Value,
    ValueType,
    hookimpl,
    operator,
    operators,
    rewrite,
)

INTERFACE_VERSION = 1
logger = logging.getLogger(__name__)


@operator(Fusion.STRUCTURAL)
def audit(x: Value, *, label: str = "") -> ValueType:
    """`x`, unchanged. It is structural: an actor runs it, so no backend needs a kernel for it."""
    return x.type


class AuditActor(OpActor):
    def __init__(self, part: Part) -> None:
        super().__init__(part.nodes[0].attribute("label", str), part.inputs, part.outputs)

    def run(self, frame: Frame, inputs: list[DeviceTensor]) -> list[DeviceTensor]:
        array = frame.context.read(inputs[0])
        if array.size:
            logger.info("run %d: %r lies in [%g, %g]", frame.context.sequence, self.name, array.min(), array.max())
        return [inputs[0]]


def audit_softmax(graph: Graph, context: PassContext) -> Graph:
    def rule(node: Node) -> Value | None:
        if node.operator is not operators.softmax:
            return None
        return audit(node.operator(*node.inputs, **node.attributes), label=node.place)

    return rewrite(graph, rule, context.folder)


@hookimpl
def mindrt_operators() -> Iterable[CustomOperator]:
    return [CustomOperator("example.audit", "Audit", lambda x, label="": audit(x, label=label))]


@hookimpl
def mindrt_passes_before_selection() -> Iterable[Pass]:
    # After graphkernel's passes, which have priorities of 10 and more, so that attention is recognised first.
    return [Pass("audit every softmax", audit_softmax, priority=5)]


@hookimpl
def mindrt_actors() -> Iterable[ActorFactory]:
    return [ActorFactory("audit", lambda part: AuditActor(part) if part.nodes[0].operator is audit else None)]


@hookimpl
def mindrt_run_started(context: OpContext) -> None:
    logger.info("run %d: started", context.sequence)


@hookimpl
def mindrt_run_finished(context: OpContext) -> None:
    logger.info("run %d: %s", context.sequence, "finished" if context.error is None else f"failed: {context.error}")
