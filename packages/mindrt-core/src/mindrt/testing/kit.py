"""The checks of a backend: each operator in each dtype, fused groups, and then the contract."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Unpack

from mindrt.device.context import DeviceContext
from mindrt.errors import InputError, MindrtError, OperandError, UnsupportedError
from mindrt.hooks.devices import open_device
from mindrt.hooks.registry import Registry
from mindrt.ir import DType, dtypes
from mindrt.options import OptionKeywords, Options
from mindrt.testing.cases import Case, Draw, Sample
from mindrt.testing.contract import RULES, Rule
from mindrt.testing.diagnosis import results_arrive_late, why_not_stored
from mindrt.testing.report import Finding, Report, Verdict
from mindrt.testing.table import CASES, GROUPS
from mindrt.testing.trials import Trial, Wrong, graph_of

DTYPES = (
    *(dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.BFLOAT16),
    *sorted(dtypes.INTEGERS, key=lambda dtype: (dtype.kind, -dtype.itemsize)),
    dtypes.BOOL,
)
"""In the order of a report."""

_NOTHING_TO_TRY = "There is no right kernel to try it on."
_MISSED_SYNCHRONISATION = (
    "A synchronisation is missing: a result went on changing after `synchronize` had returned, so no kernel can be "
    "judged. `synchronize` must wait for all that the run has launched."
)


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
        operators = _among("operator", operators, [*(case.name for case in CASES), "fused"])
        dtypes = _among("dtype", dtypes, [dtype.name for dtype in DTYPES])
        self._cases = [case for case in CASES if case.name in operators]
        self._cases += [case for case in GROUPS if "fused" in operators or _parts_of(case) <= set(operators)]
        self._dtypes = [dtype for dtype in DTYPES if dtype.name in dtypes]
        self._declined: set[tuple[str, DType]] = set()
        self._misses_synchronisation = False

    def checks(self) -> list[Check]:
        pairs = [(case, dtype) for case in self._cases for dtype in self._dtypes if dtype in case.dtypes]
        return [
            *(Check(f"{case.name}-{dtype}", partial(self._operator, case, dtype)) for case, dtype in pairs),
            *(Check(rule.__name__, partial(self._rule, rule)) for rule in RULES),
            Check("stored_dtypes", self._stored_dtypes),
        ]

    def report(self, track: Callable[[list[Check]], Iterable[Check]] = iter) -> Report:
        return Report(self._device.options.device, tuple(check.run() for check in track(self.checks())))

    @cached_property
    def _device(self) -> DeviceContext:
        settings = Options.from_keywords(**self._options)
        return open_device(Registry(settings.plugins), settings)

    @cached_property
    def _lost(self) -> dict[DType, str]:
        """The dtypes that the device does not store though it says so, and what becomes of them."""
        claimed = filter(self._device.stores, DTYPES)
        return {dtype: reason for dtype in claimed if (reason := why_not_stored(self._device, dtype))}

    def _operator(self, case: Case, dtype: DType) -> Finding:
        trial = Trial(case, self._options)
        verdict = Verdict.DECLINED
        reason = ""
        for sample in sorted(case.samples(Draw(dtype)), key=lambda sample: (bool(sample.error), sample.size)):
            try:
                trial.attempt(sample)
                if case.title:
                    trial.require_compiled()
            except UnsupportedError as declined:
                reason = _reason(declined)
            except Wrong as wrong:
                if lost := self._lost_by(case, sample):
                    reason = lost
                    continue
                detail = self._missed_synchronisation(trial, sample) or trial.smallest(sample, wrong)
                return Finding(case.name, dtype.name, Verdict.WRONG, detail)
            else:
                verdict = verdict if sample.error else Verdict.PASSED
        if verdict is Verdict.DECLINED:
            self._declined.add((case.name, dtype))
        detail = f"Some forms are declined: {reason}" if reason and verdict is Verdict.PASSED else reason
        return Finding(case.name, dtype.name, verdict, detail)

    def _lost_by(self, case: Case, sample: Sample) -> str | None:
        """Why no kernel could get a sample right, if it has a dtype that the device loses."""
        needed = [array.dtype for array in sample.inputs]
        with suppress(OperandError):
            needed += [value.dtype for value in graph_of(case, sample).outputs]
        return next((self._lost[dtype] for dtype in needed if dtype in self._lost), None)

    def _missed_synchronisation(self, trial: Trial, sample: Sample) -> str | None:
        self._misses_synchronisation = self._misses_synchronisation or results_arrive_late(trial, sample)
        return _MISSED_SYNCHRONISATION if self._misses_synchronisation else None

    def _rule(self, rule: Rule) -> Finding:
        name = rule.__name__.replace("_", " ")
        for trial, sample, dtype in self._probes:
            try:
                rule(trial, sample, Draw(dtype))
            except (Wrong, MindrtError) as wrong:
                latest = trial.latest or sample
                if self._lost_by(trial.case, latest):
                    trial.latest = None
                    continue
                broken = f"{rule.__doc__} But {trial.describe(sample, wrong)}"
                return Finding(name, None, Verdict.WRONG, self._missed_synchronisation(trial, latest) or broken)
        if not self._probes:
            return Finding(name, None, Verdict.DECLINED, _NOTHING_TO_TRY)
        return Finding(name, None, Verdict.PASSED)

    def _stored_dtypes(self) -> Finding:
        name = "stored dtypes"
        if lost := [dtype for dtype in self._dtypes if dtype in self._lost]:
            advice = f"Have `stores` return False for {', '.join(map(str, lost))}, and core keeps those on the host."
            return Finding(name, None, Verdict.WRONG, f"{advice} As it is, {self._lost[lost[0]]}")
        if not self._probes:
            return Finding(name, None, Verdict.DECLINED, _NOTHING_TO_TRY)
        return Finding(name, None, Verdict.PASSED)

    @cached_property
    def _probes(self) -> list[tuple[Trial, Sample, DType]]:
        return [probe for case in self._cases if not case.title and (probe := self._probe(case))]

    def _probe(self, case: Case) -> tuple[Trial, Sample, DType] | None:
        """A sample that the device gets right on its own, in the first dtype that it takes."""
        for dtype in (it for it in self._dtypes if it in case.dtypes and (case.name, it) not in self._declined):
            samples = sorted(case.samples(Draw(dtype)), key=lambda it: (not it.symbolic, it.size > 1000, -it.size))
            for sample in (sample for sample in samples if not sample.error):
                trial = Trial(case, self._options)
                try:
                    trial.attempt(sample)
                except (UnsupportedError, Wrong):
                    continue
                return trial, sample, dtype
        return None


def _parts_of(group: Case) -> set[str]:
    first = next(iter(group.samples(Draw(min(group.dtypes, key=str)))))
    return {node.operator.name for node in graph_of(group, first).nodes}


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
