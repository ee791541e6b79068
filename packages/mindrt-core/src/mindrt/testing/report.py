"""What the kit found."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum, auto


class Verdict(StrEnum):
    PASSED = auto()
    DECLINED = auto()
    """The device has no kernel for it. That is no failure: with fallback, the host runs such nodes."""
    WRONG = auto()


@dataclass(frozen=True)
class Finding:
    """The verdict on one operator in one dtype, or on one rule of the contract."""

    name: str
    dtype: str | None
    """None for a rule."""
    verdict: Verdict
    detail: str = ""
    """The smallest case that goes wrong, or the device's reason for declining."""

    def __str__(self) -> str:
        subject = f"{self.name} [{self.dtype}]" if self.dtype else self.name
        return f"{subject}: {self.verdict}{self.detail and f'. {self.detail}'}"


@dataclass(frozen=True)
class Report:
    """Every finding on one device."""

    device: str
    findings: tuple[Finding, ...]

    @property
    def wrong(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict is Verdict.WRONG]

    @property
    def ok(self) -> bool:
        return not self.wrong

    @property
    def summary(self) -> str:
        counts = Counter(finding.verdict for finding in self.findings)
        return f"{self.device}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in Verdict)}"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.wrong), self.summary])
