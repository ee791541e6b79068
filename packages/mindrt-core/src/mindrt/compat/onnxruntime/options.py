"""`SessionOptions` and `RunOptions`. What only tunes onnxruntime is kept and ignored; what changes results raises."""

from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn, TypeVar

from mindrt.errors import RunError, UnsupportedError
from mindrt.options import OptionKeywords

T = TypeVar("T")


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


FIXED_ENTRIES = {
    "ep.context_enable": "0",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
    "session.optimized_model_filepath": "",
    "session.set_denormal_as_zero": "0",
}
"""The configuration entries that change results or files, each with the one value that mindrt honours."""


def _refused(what: str, remedy: str) -> Callable[..., NoReturn]:
    def method(*arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"mindrt does not support {what}. {remedy}")

    return method


@dataclass(slots=True, eq=False)
class _Configurable:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions(_Configurable):
    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict)
    _providers: list[tuple[str, Mapping[str, object]]] = field(default_factory=list)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if value != FIXED_ENTRIES.get(key, value):
            raise UnsupportedError(f"mindrt does not support the session entry {key} = {value!r}. Leave it unset.")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """A fixed size gains nothing here: one compilation serves them all."""

    def add_provider(self, name: str, options: Mapping[str, object]) -> None:
        self._providers.append((name, options))

    def has_providers(self) -> bool:
        return bool(self._providers)

    add_initializer = add_external_initializers = add_external_initializers_from_files_in_memory = _refused(
        "weights given through SessionOptions", "Store them in the model or its external data."
    )
    register_custom_ops_library = _refused(
        "onnxruntime's libraries of custom operators", "Define the operators in a mindrt plugin."
    )

    def _keywords(self) -> OptionKeywords:
        if self.optimized_model_filepath:
            raise UnsupportedError("mindrt writes no optimised model: leave optimized_model_filepath empty.")
        return OptionKeywords(
            threads=self.intra_op_num_threads if self.intra_op_num_threads > 0 else None,
            fuse=self.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            fallback=self._entries.get("session.disable_cpu_ep_fallback") != "1",
        )


@dataclass(slots=True, eq=False)
class RunOptions(_Configurable):
    only_execute_path_to_fetches: bool = False
    _terminate: bool = False
    _cancellers: set[Callable[[], object]] = field(default_factory=set)

    @property
    def terminate(self) -> bool:
        """Setting it, from any thread, stops the runs that were given these options, and fails later ones."""
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._terminate = bool(value)
        if value:
            for cancel in self._cancellers.copy():
                cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    add_active_adapter = _refused("LoRA adapters", "Merge the adapter into the model's weights.")

    def _start(self, submit: Callable[[], Future[T]]) -> Future[T]:
        """A submitted run that `terminate` cancels."""
        future = Future[T]() if self._terminate else submit()
        self._cancellers.add(future.cancel)
        future.add_done_callback(lambda _: self._cancellers.discard(future.cancel))
        if self._terminate:  # read again, since it may have been set before the run was on the list
            future.cancel()
        return future


def outcome(future: Future[T]) -> T:
    try:
        return future.result()
    except CancelledError:
        raise RunError("the run was stopped, because RunOptions.terminate is set.") from None
    finally:
        future.cancel()  # after Ctrl-C, the run is still under way
