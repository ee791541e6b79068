"""The passes, in their order."""

from collections.abc import Callable

from mindrt.backend import Graph, Pass, PassContext
from mindrt_graphkernel.callback import Callback, CallbackImpl, CallbackImplWithInferShape
from mindrt_graphkernel.fusion import fuse
from mindrt_graphkernel.padding import compute_read_rows, skip_padding
from mindrt_graphkernel.rewrites import FIRST_RULES, SECOND_RULES, merge_sibling_products, multiply_bytes


def _as_pass(name: str, run: Callable[[Graph, Callback], Graph], callback: type[Callback], priority: int) -> Pass:
    def unless_switched_off(graph: Graph, context: PassContext) -> Graph:
        return run(graph, callback(context)) if context.options.fuse else graph

    return Pass(name, unless_switched_off, priority)


def before_selection() -> list[Pass]:
    """Passes of the default priority, 0, see recognised operators, and have their own nodes fused."""
    return [
        _as_pass("multiply bytes", multiply_bytes, CallbackImplWithInferShape, 40),
        _as_pass("recognise composites", FIRST_RULES.apply, CallbackImplWithInferShape, 30),
        _as_pass("recognise attention and fold weights", SECOND_RULES.apply, CallbackImplWithInferShape, 20),
        _as_pass("compute the rows that are read", compute_read_rows, CallbackImplWithInferShape, 15),
        _as_pass("merge sibling products", merge_sibling_products, CallbackImplWithInferShape, 10),
        Pass("skip padding", skip_padding, -50),
        _as_pass("fuse whole graphs", fuse, CallbackImplWithInferShape, -100),
    ]


def after_selection() -> list[Pass]:
    return [_as_pass("fuse into loops", fuse, CallbackImpl, -100)]
