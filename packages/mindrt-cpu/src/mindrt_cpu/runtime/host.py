"""Which targets this machine can run."""

from __future__ import annotations

import os
import sys
from dataclasses import replace

from mindrt.backend import InputError
from mindrt_cpu.runtime import processor
from mindrt_cpu.runtime.target import TARGETS, Target

TARGET_VARIABLE = "MINDRT_CPU_TARGET"


def can_run(target: Target) -> bool:
    return (
        target.architecture == processor.architecture()
        and target.system == sys.platform
        and processor.features().issuperset(target.features)
    )


def runnable_targets() -> list[Target]:
    """Best first. If the environment names one, the machine counts as having no more instructions than that has."""
    targets = {name: target for name, target in TARGETS.items() if can_run(target)}
    if not (name := os.environ.get(TARGET_VARIABLE)):
        return list(targets.values())
    if name not in targets:
        raise InputError(f"{TARGET_VARIABLE} is {name!r}, but this machine runs {', '.join(map(repr, targets))}.")
    return [target for target in targets.values() if set(target.features) <= set(targets[name].features)]


def host_target(tiles: str | None = None) -> Target:
    """This machine's best instruction set."""
    return with_tiles(runnable_targets()[0], tiles)


def with_tiles(target: Target, name: str | None) -> Target:
    """An instruction set with its own widths, or with those of the target called `name`.

    Kernels use generic vectors, which LLVM splits or pads to fit, so every target's widths run on every machine.
    """
    if name is None:
        return target
    return replace(
        TARGETS[name], architecture=target.architecture, processor=target.processor, features=target.features
    )
