"""The checks of a backend: each operator in each dtype, and then the contract."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Unpack

from mindrt.errors import InputError, MindrtError, UnsupportedError
from mindrt.hooks.devices import open_device
from mindrt.hooks.registry import Registry
from mindrt.ir import DType, dtypes
from mindrt.options import OptionKeywords, Options
from mindrt.testing.cases import Case, Draw, Sample
from mindrt.testing.contract import RULES, Rule
from mindrt.testing.report import Finding, Report, Verdict
from mindrt.testing.table import CASES
from mindrt.testing.trials import Trial, Wrong

DTYPES = (
    *(dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.BFLOAT16),
    *sorted(dtypes.INTEGERS, key=lambda dtype: (dtype.kind, -dtype.itemsize)),
    dtypes.BOOL,
)
"""In the order of a report."""


@dataclass(frozen=True)
class Check:
    """One line of a report, not yet run."""

    name: str
    run: Callable[[], Finding]


def _among(kind: str, wanted: Collection[str] | None, known: Sequence[str]) -> Collection[str]:
    for name in wanted or ():
        if name not in known:
            raise InputError(f"there is no {kind} {name!r}. The {kind}s are {', '.join(known)}.")
    return wanted or known


class Kit:
    """The checks of one device, with fallback off."""

    def __init__(
        self, options: OptionKeywords, operators: Collection[str] | None = None, dtypes: Collection[str] | None = None
    ) -> None:
        self._options: OptionKeywords = {**options, "fallback": False}
        operators = _among("operator", operators, [case.name for case in CASES])
        dtypes = _among("dtype", dtypes, [dtype.name for dtype in DTYPES])
        self._cases = [case for case in CASES if case.name in operators]
        self._dtypes = [dtype for dtype in DTYPES if dtype.name in dtypes]
        self._declined: set[tuple[str, DType]] = set()

    def checks(self) -> list[Check]:
        pairs = [(case, dtype) for case in self._cases for dtype in self._dtypes if dtype in case.dtypes]
        return [
            *(Check(f"{case.name}-{dtype}", partial(self._operator, case, dtype)) for case, dtype in pairs),
            *(Check(rule.__name__, partial(self._rule, rule)) for rule in RULES),
        ]

    def report(self, track: Callable[[list[Check]], Iterable[Check]] = iter) -> Report:
        settings = Options.from_keywords(**self._options)
        open_device(Registry(settings.plugins), settings)
        return Report(settings.device, tuple(check.run() for check in track(self.checks())))

    def _operator(self, case: Case, dtype: DType) -> Finding:
        trial, verdict, reason = Trial(case, self._options), Verdict.DECLINED, ""
        for sample in sorted(case.samples(Draw(dtype)), key=lambda sample: (bool(sample.error), sample.size)):
            try:
                trial.attempt(sample)
            except UnsupportedError as declined:
                reason = _reason(declined)
            except Wrong as wrong:
                return Finding(case.name, dtype.name, Verdict.WRONG, trial.smallest(sample, wrong))
            else:
                verdict = verdict if sample.error else Verdict.PASSED
        if verdict is Verdict.DECLINED:
            self._declined.add((case.name, dtype))
        detail = f"Some forms are declined: {reason}" if reason and verdict is Verdict.PASSED else reason
        return Finding(case.name, dtype.name, verdict, detail)

    def _rule(self, rule: Rule) -> Finding:
        name = rule.__name__.replace("_", " ")
        for trial, sample, refused in self._probes:
            try:
                rule(trial, sample, refused)
            except (Wrong, MindrtError) as wrong:
                return Finding(name, None, Verdict.WRONG, f"{rule.__doc__} But {trial.describe(sample, wrong)}")
        if not self._probes:
            return Finding(name, None, Verdict.DECLINED, "There is no right kernel to try it on.")
        return Finding(name, None, Verdict.PASSED)

    @cached_property
    def _probes(self) -> list[tuple[Trial, Sample, list[Sample]]]:
        return [probe for case in self._cases if (probe := self._probe(case))]

    def _probe(self, case: Case) -> tuple[Trial, Sample, list[Sample]] | None:
        """A sample that the device gets right on its own, in the first dtype that it takes, and the error cases."""
        for dtype in (it for it in self._dtypes if it in case.dtypes and (case.name, it) not in self._declined):
            samples = sorted(case.samples(Draw(dtype)), key=lambda it: (not it.symbolic, it.size > 1000, -it.size))
            for sample in (sample for sample in samples if not sample.error):
                trial = Trial(case, self._options)
                try:
                    trial.attempt(sample)
                except (UnsupportedError, Wrong):
                    continue
                return trial, sample, [sample for sample in samples if sample.error]
        return None


def _reason(declined: UnsupportedError) -> str:
    """The device's own words, without the advice around them."""
    reasons = [line.split(": ", 1)[-1] for line in str(declined).splitlines() if line.startswith(" ")]
    return "; ".join(reasons) or str(declined)


def check_backend(
    name: str,
    /,
    *,
    operators: Collection[str] | None = None,
    dtypes: Collection[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Report:
    """Run the kit on the device `name`.

    The options are those of `mindrt.load`. `operators` and `dtypes` are names, and narrow the kit to those.
    """
    return Kit({**options, "device": name}, operators, dtypes).report()
