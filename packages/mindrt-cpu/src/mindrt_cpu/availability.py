"""Whether this process gets native kernels. Where it cannot, it gets NumPy's, and is told why once."""

from __future__ import annotations

import functools
import logging
import os

from mindrt.backend import InputError, Options
from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.host import host_target, runnable_targets
from mindrt_cpu.runtime.system import NoExecutableMemory

logger = logging.getLogger("mindrt.cpu")

NATIVE_VARIABLE = "MINDRT_CPU_NATIVE"


def wants_native(options: Options) -> bool:
    """The device option, or else the environment's choice."""
    setting = os.environ.get(NATIVE_VARIABLE) or "1"
    if setting not in ("0", "1"):
        raise InputError(f"{NATIVE_VARIABLE} must be 0 or 1, not {setting!r}.")
    return bool(options.device_options.get("native", setting == "1"))


@functools.cache
def can_generate_code() -> bool:
    if obstacle := _obstacle():
        logger.warning(
            "mindrt runs on NumPy's kernels, which are much slower than its native ones, because %s. "
            "%s=0 chooses them without this warning.",
            obstacle,
            NATIVE_VARIABLE,
        )
    return obstacle is None


def _obstacle() -> str | None:
    """Tries the whole way from IR to a mapped function. With a warm kernel cache, that does not load LLVM."""
    if not runnable_targets():
        return f"it generates no code for {processor.architecture()}"
    target = host_target()
    try:
        from mindrt_cpu.native.jit import Compiler
        from mindrt_cpu.native.system_calls import SYSTEMS, ReadClock

        if target.system not in SYSTEMS:
            return f"it generates no code for {target.system}"
        _ = Compiler(target).routine(ReadClock()).mapped
    except NoExecutableMemory as error:
        return str(error)
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "llvmlite":
            return "llvmlite is not installed (it has no wheel for some platforms)"
        return f"llvmlite does not work ({type(error).__name__}: {error})"
    return None
