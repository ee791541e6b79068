"""The context hooks as the methods of one object, which a single run can be given."""

from collections.abc import Iterable

from mindrt.actors.context import KernelCallbacks, OpContext
from mindrt.errors import InputError
from mindrt.hooks.markers import PROJECT, hookimpl


class Observer:
    """Watches the runs that it is passed to or, as one of a Model's `plugins`, all of them."""

    unfused = False
    """Whether it needs every node as a kernel of its own."""

    def __init_subclass__(cls) -> None:
        """Mark the overriding methods as hooks: pluggy would pass over them in silence otherwise."""
        super().__init_subclass__()
        for name in ("mindrt_run_started", "mindrt_kernel_callbacks", "mindrt_run_finished"):
            method = getattr(cls, name)
            # One that is marked already keeps its options.
            if method is not getattr(Observer, name) and not hasattr(method, f"{PROJECT}_impl"):
                hookimpl(method)

    def mindrt_run_started(self, context: OpContext) -> None:
        pass

    def mindrt_kernel_callbacks(self, context: OpContext) -> KernelCallbacks | None:
        return None

    def mindrt_run_finished(self, context: OpContext) -> None:
        pass


def check_observers(observers: Iterable[Observer] | None) -> tuple[Observer, ...]:
    if not observers:
        return ()
    listed = tuple(observers) if isinstance(observers, Iterable) else None
    if listed is None or not all(isinstance(observer, Observer) for observer in listed):
        raise InputError(f"observers must be a list of mindrt.observers.Observer, not {observers!r}.")
    return listed
