"""Python runs this at its start when `mindrt exec` or `install(inherit=True)` has put this folder on PYTHONPATH.

It may be any Python, with or without mindrt, and most never want onnxruntime. So mindrt is imported only on demand.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from importlib.abc import Loader
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType
else:
    Loader = object


class _OnDemand(Loader):
    def __init__(self, options: str) -> None:
        self._options = options

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "onnxruntime" else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        import json

        try:
            from mindrt.compat.onnxruntime import install
        except ModuleNotFoundError as error:
            raise ImportError(f"mindrt is to stand in for onnxruntime, but {sys.executable} lacks it.") from error
        # An import gives whatever lies under its name at its end.
        del sys.modules[module.__name__]
        install(**json.loads(self._options))

    def find_distributions(self, context: DistributionFinder.Context) -> Iterable[Distribution]:
        if context.name != "onnxruntime" or "onnxruntime" in sys.modules:
            return ()
        try:
            from mindrt.compat.onnxruntime.distribution import find_distributions
        except ModuleNotFoundError:
            return ()
        return find_distributions(context)


def _start() -> None:
    if (options := os.environ.get("MINDRT_ONNXRUNTIME")) is not None:
        sys.meta_path.insert(0, _OnDemand(options))
    # This file hides any other of its name, which must still run.
    here = os.path.dirname(os.path.abspath(__file__))
    hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if os.path.abspath(path) != here])
    if hidden and hidden.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(hidden)
        hidden.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
