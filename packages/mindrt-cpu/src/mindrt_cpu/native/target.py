"""The targets, as the generators see them."""

from mindrt_cpu.runtime.host import host_target
from mindrt_cpu.runtime.target import TARGETS, Target

__all__ = ["TARGETS", "Target", "host_target"]
