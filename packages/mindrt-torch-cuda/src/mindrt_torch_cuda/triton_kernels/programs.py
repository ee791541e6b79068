"""What turns a source into something to launch: Triton's compiler or its interpreter."""

import hashlib
import linecache
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Set
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeAlias, cast

from mindrt.backend import DType, dtypes
from mindrt_torch_cuda.triton_kernels.source import KERNEL_NAME, Source, Target

Program: TypeAlias = Callable[[int], Callable[..., object]]
"""Maps a count of programs to a function that launches so many, given the kernel's arguments."""

MOST_PROGRAMS = 1024
_defining = threading.Lock()


class Programs(ABC):
    """One Model's programs. Each distinct source is built once."""

    dtypes: Set[DType] = dtypes.ALL

    def __init__(self, target: Target) -> None:
        self.target = target
        self.compiles = 0
        self._built: dict[Source, Future[Program]] = {}
        self._lock = threading.Lock()

    def request(self, source: Source) -> Future[Program]:
        with self._lock:
            if source not in self._built:
                if len(self._built) >= MOST_PROGRAMS:
                    del self._built[next(iter(self._built))]
                self._built[source] = self._start(source)
                self.compiles += 1
            return self._built[source]

    @abstractmethod
    def _start(self, source: Source) -> Future[Program]: ...


@contextmanager
def defined(source: Source, names: Mapping[str, object]) -> Iterator[Callable[..., object]]:
    """The kernel as a Python function over `names`. Meanwhile `inspect` finds its text, which is what Triton reads."""
    text = source.function
    file = f"mindrt_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    namespace = {**names, "__name__": __name__}
    with _defining:
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        try:
            exec(compile(text, file, "exec"), namespace)
            yield cast("Callable[..., object]", namespace[KERNEL_NAME])
        finally:
            linecache.cache.pop(file, None)
