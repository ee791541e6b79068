"""`InferenceSession`, over one Model."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from mindrt.compat.onnxruntime.binding import IOBinding
from mindrt.compat.onnxruntime.descriptions import ModelMetadata, NodeArg, describe_model, describe_tensors
from mindrt.compat.onnxruntime.loading import load_model
from mindrt.compat.onnxruntime.options import RunOptions, SessionOptions, outcome
from mindrt.compat.onnxruntime.providers import CPU, Provider, ProviderOptions, Providers, choose_provider, forgiving
from mindrt.compat.onnxruntime.size_names import disagree, shared_sizes, without_size_names
from mindrt.compat.onnxruntime.values import OrtValue, value_of
from mindrt.errors import InputError, MindrtError
from mindrt.ir import Array, dtypes
from mindrt.model import Model
from mindrt.observers import Profiler
from mindrt.serving.feeds import overridden_by
from mindrt.serving.runner import Result

Item = TypeVar("Item")
UserData = TypeVar("UserData")
Feeds = Mapping[str, object]

_SHRINK = "memory.enable_memory_arena_shrinkage"


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **kwargs: object,
    ) -> None:
        """`kwargs` steer onnxruntime's own optimisers and retries. Only `enable_fallback=0` is heeded.

        Libraries read onnxruntime's private attributes, such as `_model_path`, so those that hold facts are here too.
        """
        is_message = hasattr(path_or_bytes, "SerializeToString")
        if not (is_message or isinstance(path_or_bytes, str | os.PathLike | bytes | bytearray | memoryview)):
            raise TypeError(f"Unable to load from type '{type(path_or_bytes)}'")
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if self._model_path is None else None
        self._sess_options = sess_options or SessionOptions()
        self._enable_fallback = bool(kwargs.get("enable_fallback", True))
        self._profilers = [Profiler()] if self._sess_options.enable_profiling else []
        self._started = time.time_ns()
        if self._enable_fallback:
            providers, provider_options = forgiving(providers, provider_options), None
        self._load(choose_provider(providers or self._sess_options._providers, provider_options))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Array]:
        return cast("list[Array]", self._fetch(output_names, input_feed, run_options, to_host=True))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(value_of, self._fetch(output_names, input_dict_ort_values, run_options, to_host=True)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Array], UserData, str], object],
        user_data: UserData,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs and an empty string, or no outputs and the error's message."""
        model, feeds = self._prepare(input_feed)
        overridden_by(feeds, model.signature)  # onnxruntime raises for a missing input at once

        def finish(future: Future[dict[str, Array]]) -> None:
            try:
                outputs, message = _in_order(outcome(future), output_names), ""
            except MindrtError as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        submit = partial(model.submit, feeds, outputs=output_names or None, observers=self._profilers)
        (run_options or RunOptions())._start(submit).add_done_callback(finish)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise InputError("an IOBinding must be used with the session that made it.")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        provider = choose_provider(providers or self._sess_options._providers, provider_options)
        if provider != self._provider:
            self._load(provider)

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback

    def get_profiling_start_time_ns(self) -> int:
        return self._started

    def end_profiling(self) -> str:
        """Write the trace of the runs so far, and return its file's name, which is empty if profiling is off."""
        if not self._profilers:
            return ""
        started = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._started / 1e9))
        name = f"{self._sess_options.profile_file_prefix}_{started}_{self._started // 10**6 % 1000:03}.json"
        profiler, self._profilers = self._profilers[0], []
        Path(name).write_text(json.dumps(profiler.trace()["traceEvents"]))  # a bare list, as onnxruntime writes it
        return name

    def _load(self, provider: Provider) -> None:
        source = self._model_bytes if self._model_path is None else self._model_path
        self._model = load_model(source, self._sess_options._keywords() | provider.keywords())
        self._provider: Provider = provider
        self._provider_options = {provider.name: dict(provider.options)}
        self._provider_options.setdefault(CPU, {})  # where declined nodes run
        self._providers = list(self._provider_options)
        self._on_host = provider.name == CPU
        signature = self._model.signature
        describe = partial(describe_tensors, signature.written_shapes, self._sess_options._sizes)
        self._inputs_meta = describe(signature.inputs)
        self._outputs_meta = describe(signature.outputs)
        self._overridable_initializers = describe(signature.optional)
        self._model_meta = describe_model(signature)
        self._shared_sizes = shared_sizes(signature.inputs)
        self._string_inputs = [name for name, type in signature.inputs.items() if type.dtype is dtypes.STRING]

    def _prepare(self, input_feed: Feeds) -> tuple[Model, Feeds]:
        feeds = {
            name: feed._content() if isinstance(feed, OrtValue) else feed
            for name, feed in input_feed.items()
            if feed is not None
        }
        for name in self._string_inputs:
            if isinstance(feed := feeds.get(name), np.ndarray) and feed.dtype == object:
                # A missing value in a column of pandas thus becomes "nan", which is how skl2onnx writes that category.
                feeds[name] = np.fromiter(map(_as_text, feed.flat), object, feed.size).reshape(feed.shape)
        if self._shared_sizes and disagree(self._shared_sizes, feeds):
            self._model = without_size_names(self._model)
            self._shared_sizes = []
        return self._model, feeds

    def _fetch(
        self, names: Sequence[str] | None, input_feed: Feeds, run_options: RunOptions | None, to_host: bool
    ) -> list[Result]:
        model, feeds = self._prepare(input_feed)
        if run_options is None:
            return _in_order(model.run(feeds, outputs=names or None, to_host=to_host, observers=self._profilers), names)
        # Only a submitted run can be stopped from another thread.
        submit = partial(model.submit, feeds, outputs=names or None, to_host=to_host, observers=self._profilers)
        results = outcome(run_options._start(submit))
        if run_options._entries.get(_SHRINK):
            model.trim()
        return _in_order(results, names)


def _as_text(element: object) -> str | bytes:
    return element if isinstance(element, bytes) else str(element)


def _in_order(results: Mapping[str, Item], names: Sequence[str] | None) -> list[Item]:
    return [results[name] for name in names or results]
