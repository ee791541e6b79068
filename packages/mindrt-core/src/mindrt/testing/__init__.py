"""The kit that checks a backend: one table of operator cases, and the rules that every kernel must keep."""

from mindrt.testing.kit import check_backend
from mindrt.testing.report import Finding, Report, Verdict
from mindrt.testing.suite import BackendTests

__all__ = ["BackendTests", "Finding", "Report", "Verdict", "check_backend"]
