"""Core's own plugin: the built-in front ends and actors come in through the same hooks as anyone's."""

from collections.abc import Iterable
from importlib import import_module

from mindrt.actors.factory import ActorFactory
from mindrt.compiler.factories import kernel_actor, structural_actor
from mindrt.frontends import graph
from mindrt.hooks.markers import hookimpl
from mindrt.hooks.records import FrontEnd, Source
from mindrt.options import Options


def _lazy_front_end(name: str, priority: int) -> FrontEnd:
    def open_source(source: object, options: Options) -> Source | None:
        found: Source | None = import_module(f"mindrt.frontends.{name}").open_source(source, options)
        return found

    return FrontEnd(name, open_source, priority)


@hookimpl
def mindrt_front_ends() -> Iterable[FrontEnd]:
    # An ONNX file has no mark to know it by, so that front end takes what the others leave.
    return FrontEnd("graph", graph.open_source, -1), _lazy_front_end("torch", -2), _lazy_front_end("onnx", -3)


@hookimpl
def mindrt_actors() -> Iterable[ActorFactory]:
    return ActorFactory("structural", structural_actor, 0), ActorFactory("kernels", kernel_actor, 0)
