"""The hooks. They register and build: none is called for a kernel's launch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from mindrt.actors.context import KernelCallbacks, OpContext
from mindrt.device.context import DeviceFactory
from mindrt.hooks.markers import hookspec

if TYPE_CHECKING:
    from mindrt.hooks.records import ActorFactory, CustomOperator, FrontEnd, Pass


@hookspec
def mindrt_devices() -> Iterable[DeviceFactory]:
    """Register device names. Fires when a device is looked up or listed, so it should import nothing heavy."""
    return ()


@hookspec
def mindrt_front_ends() -> Iterable[FrontEnd]:
    """Register readers of models. Fires once for each `load`."""
    return ()


@hookspec
def mindrt_operators() -> Iterable[CustomOperator]:
    """Register operators that models may use. Fires before a front end builds a graph."""
    return ()


@hookspec
def mindrt_passes_before_selection() -> Iterable[Pass]:
    """Register passes over graphs whose nodes have no kernels yet. Fires once for each Model."""
    return ()


@hookspec
def mindrt_passes_after_selection() -> Iterable[Pass]:
    """Register passes over graphs whose devices, layouts and precision are fixed. Fires once for each Model."""
    return ()


@hookspec
def mindrt_actors() -> Iterable[ActorFactory]:
    """Register makers of actors for nodes and stretches of nodes. Fires once for each Model."""
    return ()


@hookspec
def mindrt_run_started(context: OpContext) -> None:
    """Fires for each run, on the thread that drives it, before its first actor."""


@hookspec
def mindrt_kernel_callbacks(context: OpContext) -> KernelCallbacks | None:
    """Supply callbacks for this run's kernels. Fires just after `mindrt_run_started`."""


@hookspec
def mindrt_run_finished(context: OpContext) -> None:
    """Fires for each run that started, once its promises are settled. `context.error` is None after a success."""
