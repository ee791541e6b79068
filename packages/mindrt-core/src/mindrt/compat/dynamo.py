"""The backend of `torch.compile(module, backend="mindrt")`, and `record`, which tells what it did."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import cast

from mindrt.frontends.torch.version import require_recent_torch

require_recent_torch()

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd

from mindrt.caching import OnceCache
from mindrt.errors import InputError, ModelError, UnsupportedError
from mindrt.frontends.torch import decompositions
from mindrt.frontends.torch.freezing import Weights, WeightWatch, unchanging, weights_among
from mindrt.frontends.torch.tensors import torch_device
from mindrt.frontends.torch.traced import TracedSource
from mindrt.model import Model
from mindrt.options import OptionKeywords, Options
from mindrt.serving.runner import Stats
from mindrt.serving.tensor import Tensor

__all__ = ["Record", "compile_graph", "record"]

logger = logging.getLogger("mindrt")

_MOST_FROZEN = 256
"""The sets of weights that one graph is frozen for."""

_records: list[Record] = []


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[object],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    """`options` takes `freeze`, and the options of `mindrt.load`. A `mode` tunes only Inductor."""
    keywords = dict(options or {})
    # Weights can be rounded only as constants. Whoever did not ask to freeze them still expects changes to be seen.
    is_implied = "freeze" not in keywords and keywords.get("precision") == "int8"
    freeze = keywords.pop("freeze", is_implied)
    if not isinstance(freeze, bool):
        raise InputError(f"freeze must be True or False, not {freeze!r}.")
    settings = Options.from_keywords(**cast("OptionKeywords", keywords))
    if settings.cache is not None:
        raise InputError("torch.compile takes no cache: its graphs have no bytes by which to know them again.")
    weights = weights_among(module, example_inputs) if freeze else Weights()

    def compile_part(role: str, graph: fx.GraphModule, inputs: Sequence[object]) -> _Graph:
        if freeze and role == "forward":
            option = 'precision="int8"' if is_implied else "freeze=True"
            logger.warning("%s does nothing where gradients are needed. Call the module under torch.no_grad().", option)
        device = settings.device if "device" in keywords else _device_of(graph)
        threads = settings.threads or torch.get_num_threads()
        frozen = unchanging(weights, graph) if role == "inference" else Weights()
        return _Graph(
            role, graph, replace(settings, device=device, threads=threads), frozen, watches_parameters=is_implied
        )

    backend = aot_autograd(
        inference_compiler=partial(compile_part, "inference"),
        fw_compiler=partial(compile_part, "forward"),
        bw_compiler=partial(compile_part, "backward"),
        decompositions=decompositions.for_compiling(),
    )
    return backend(module, example_inputs)


@dataclass
class Record:
    """The graphs that ran while `record` was open, each once, in the order of their first call."""

    _parts: dict[_Specialised, None] = field(default_factory=dict, repr=False)

    @property
    def models(self) -> list[Model]:
        return [part.model for part in self._parts if part.model]

    @property
    def opaque(self) -> list[str]:
        """What ran in Torch because mindrt could not run it, and why."""
        return [line for part in self._parts for line in part.opaque]

    def explain(self) -> str:
        """`Model.explain()` of each graph, after its opaque nodes."""
        return "\n\n".join(f"graph {index} {part.explain()}" for index, part in enumerate(self._parts))

    def stats(self) -> Stats:
        """The sums of `Model.stats()`, which counts from when each graph was compiled."""
        nothing = (0,) * len(Stats.__dataclass_fields__)
        return Stats(*map(sum, zip(nothing, *(astuple(model.stats()) for model in self.models), strict=True)))


@contextmanager
def record() -> Iterator[Record]:
    """Note every graph that runs meanwhile, on any thread: autograd runs backward graphs on threads of its own.

    One module is often several graphs: either side of a graph break, forward and backward, and one for each retrace.
    """
    _records.append(opened := Record())
    try:
        yield opened
    finally:
        _records[:] = [other for other in _records if other is not opened]


def _device_of(graph: fx.GraphModule) -> str:
    """Where the tensors are. A graph for an accelerator may hold a few scalars on the CPU too."""
    traced = (node.meta.get("val") for node in graph.graph.nodes)
    devices = (str(tensor.device) for tensor in traced if isinstance(tensor, torch.Tensor))
    return next((device for device in devices if device != "cpu"), "cpu")


class _Graph:
    """One graph as AOTAutograd calls it. It is compiled at its first call, so that errors arrive as mindrt's own.

    Torch passes weights as arguments, and calls one graph for all modules that run the same code. So each set of frozen
    parameters has a part of its own.
    """

    def __init__(
        self, role: str, module: fx.GraphModule, options: Options, frozen: Weights, *, watches_parameters: bool = False
    ) -> None:
        self._watches_parameters = watches_parameters
        """Whether one that is written to is frozen anew."""
        self._boxed_call = True
        """Tells AOTAutograd to pass the arguments as one list. Its wrappers copy only an instance's attributes."""
        self._role, self._module, self._options = role, module, options
        self._parameters, self._buffers = frozen.parameters, frozen.buffers
        self._parts = OnceCache[_Specialised](_MOST_FROZEN)

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[object]:
        key = tuple([id(arguments[position]) for position in self._parameters])
        part = self._parts.get(key, partial(self._compile, key, arguments))
        if changed := part.watch.changed(arguments):
            self._buffers = tuple(position for position in self._buffers if position not in changed)
            self._parts.discard(key)
            return self(arguments)
        for opened in _records:
            opened._parts[part] = None
        return part(arguments)

    def _compile(self, key: tuple[int, ...], arguments: Sequence[torch.Tensor]) -> _Specialised:
        part = _Specialised(
            self._role, self._module, self._options, Weights(self._parameters, self._buffers), arguments
        )
        if self._watches_parameters:
            part.watch = WeightWatch((*self._buffers, *self._parameters), arguments)
        # A dead parameter's identity may pass to a new one, so its part must go with it.
        part.watchers = [self._parts.discard_with(key, arguments[position]) for position in self._parameters]
        return part


class _Specialised:
    """A graph compiled for one set of frozen weights. If opaque nodes cannot express it, all of it runs in Torch."""

    def __init__(
        self, role: str, module: fx.GraphModule, options: Options, frozen: Weights, arguments: Sequence[torch.Tensor]
    ) -> None:
        self.watch = WeightWatch(frozen.buffers, arguments)
        self.watchers: Sequence[object] = ()
        self.model: Model | None = None
        self._role, self._module = role, module
        self._to_host = torch_device(options.device) is None
        source = TracedSource(module, {at: arguments[at] for at in (*frozen.parameters, *frozen.buffers)})
        try:
            self.model = Model(source, options)
            self.opaque = [f"{origin}: {reason}" for origin, reason in source.opaque.items()]
        except (UnsupportedError, ModelError) as error:
            if not options.fallback:
                raise
            logger.warning("a whole graph runs in Torch: %s", error)
            self.opaque = [f"the whole graph: {error}"]
        self._boundary = source.boundary

    def __call__(self, arguments: list[torch.Tensor]) -> Sequence[object]:
        if self.model is None:
            return cast("Sequence[object]", self._module(*arguments))
        outputs = self.model._run_in_order(self._boundary.feeds_of(arguments), to_host=self._to_host)
        return self._boundary.results_of(arguments, [it._array if isinstance(it, Tensor) else it for it in outputs])

    def explain(self) -> str:
        opaque = (f"opaque, runs in Torch: {line}" for line in self.opaque)
        return "\n".join([f"({self._role})", *opaque, *([self.model.explain()] if self.model else [])])
