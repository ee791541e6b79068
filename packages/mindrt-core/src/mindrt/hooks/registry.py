"""Finds the installed plugins, and gathers what they and a Model's own plugins register."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Protocol, TypeVar

import pluggy

from mindrt.device.context import INTERFACE_VERSION, DeviceFactory
from mindrt.errors import InputError
from mindrt.hooks import specifications
from mindrt.hooks.markers import PROJECT

if TYPE_CHECKING:
    from mindrt.hooks.records import ActorFactory, CustomOperator, FrontEnd, Pass

_BUILT_IN = "mindrt.builtin"
"""Core's own plugin. It is found by name like the others, since it stands above this layer."""


class _Ranked(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def priority(self) -> int: ...


RankedT = TypeVar("RankedT", bound=_Ranked)


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(specifications)
    return manager


def _fault_of(plugin: object) -> str | None:
    """Why a plugin cannot be used. It is tried on a manager of its own, so that it can break nothing else."""
    version = getattr(plugin, "INTERFACE_VERSION", INTERFACE_VERSION)
    if version != INTERFACE_VERSION:
        return f"it was written for version {version} of the plugin interface, and this is version {INTERFACE_VERSION}"
    try:
        manager = _new_manager()
        manager.register(plugin)
        manager.check_pending()
        for factories in manager.hook.mindrt_devices():
            if not all(isinstance(factory, DeviceFactory) for factory in factories):
                return "its mindrt_devices returns something other than a list of DeviceFactory"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


@cache
def installed() -> tuple[Sequence[object], Mapping[str, str]]:
    """The plugins of the entry-point group that work, and for each of the others the reason why not."""
    from importlib import metadata  # A third of all that `import mindrt` would take.

    working, broken = [], {}
    for entry in sorted(metadata.entry_points(group=PROJECT), key=lambda entry: entry.name):
        try:
            plugin = entry.load()
        except Exception as error:
            broken[entry.name] = f"importing {entry.value} failed with {type(error).__name__}: {error}"
            continue
        if fault := _fault_of(plugin):
            broken[entry.name] = fault
        else:
            working.append(plugin)
    return working, broken


def _manager_with(*plugins: object) -> pluggy.PluginManager:
    manager = _new_manager()
    for plugin in (import_module(_BUILT_IN), *plugins):
        if not manager.is_registered(plugin):
            manager.register(plugin, str(id(plugin)))
    manager.check_pending()
    return manager


# Registering takes longer than all the rest of loading a small graph.
_shared_manager_with = lru_cache(1)(_manager_with)


class Registry:
    """One Model's view of the plugins: the built-in ones, the installed ones, then its own."""

    def __init__(self, own: Sequence[object] = ()) -> None:
        working, self.broken = installed()
        for plugin in own:
            if fault := _fault_of(plugin):
                raise InputError(f"the plugin {plugin!r} cannot be used: {fault}.")
        self.hook = hook = (_manager_with(*working, *own) if own else _shared_manager_with(*working)).hook
        run_hooks = (hook.mindrt_run_started, hook.mindrt_kernel_callbacks, hook.mindrt_run_finished)
        self.watches_runs = any(caller.get_hookimpls() for caller in run_hooks)

    @cached_property
    def devices(self) -> Mapping[str, DeviceFactory]:
        # pluggy calls the last registered first, and a Model's own plugin should win a name.
        return {factory.name: factory for each in reversed(self.hook.mindrt_devices()) for factory in each}

    @cached_property
    def operators(self) -> Sequence[CustomOperator]:
        return [operator for each in reversed(self.hook.mindrt_operators()) for operator in each]

    @cached_property
    def front_ends(self) -> Sequence[FrontEnd]:
        return _ranked(self.hook.mindrt_front_ends())

    @cached_property
    def passes_before_selection(self) -> Sequence[Pass]:
        return _ranked(self.hook.mindrt_passes_before_selection())

    @cached_property
    def passes_after_selection(self) -> Sequence[Pass]:
        return _ranked(self.hook.mindrt_passes_after_selection())

    @cached_property
    def actor_factories(self) -> Sequence[ActorFactory]:
        return _ranked(self.hook.mindrt_actors())


def _ranked(results: Iterable[Iterable[RankedT]]) -> list[RankedT]:
    """By falling priority. The sort is stable, so one plugin's equals keep the order in which it lists them."""
    return sorted((record for each in reversed(list(results)) for record in each), key=lambda it: -it.priority)
