"""The kit as pytest tests. Only running them needs pytest."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar

from mindrt.options import OptionKeywords
from mindrt.testing.kit import Check, Kit
from mindrt.testing.report import Verdict

if TYPE_CHECKING:
    import pytest


class BackendTests:
    """Subclass it to get a test for each operator and dtype, and for each rule. What the device declines is skipped.

    class TestMine(BackendTests):
        device = "mine"
    """

    device: ClassVar[str]
    options: ClassVar[OptionKeywords] = {}
    """Further options of `mindrt.load`, such as `plugins`."""
    operators: ClassVar[Collection[str] | None] = None
    dtypes: ClassVar[Collection[str] | None] = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.function is BackendTests.test_kit:
            checks = Kit({**self.options, "device": self.device}, self.operators, self.dtypes).checks()
            metafunc.parametrize("check", checks, ids=[check.name for check in checks])

    def test_kit(self, check: Check) -> None:
        import pytest

        finding = check.run()
        if finding.verdict is Verdict.DECLINED:
            pytest.skip("declined")
        if finding.verdict is Verdict.WRONG:
            pytest.fail(finding.detail, pytrace=False)
