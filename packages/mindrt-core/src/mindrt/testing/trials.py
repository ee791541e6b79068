"""Runs samples on a device as graphs of one node, and compares the results with the reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from mindrt.errors import DeviceError, InputError, OperandError, UnsupportedError
from mindrt.ir import Array, Builder, DType, Graph, Symbol, Value, ValueType, dtypes
from mindrt.model import Model, load
from mindrt.options import OptionKeywords
from mindrt.testing.cases import Case, Sample, show

_TOLERANCES = {dtypes.FLOAT64: 1e-11, dtypes.FLOAT32: 2e-5, dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}
"""Both relative and absolute."""


class Wrong(Exception):
    """The device got a sample wrong. The message says how."""


def graph_of(case: Case, sample: Sample, *, echo: bool = False) -> Graph:
    """With `echo`, the fed inputs follow the results as further outputs."""
    with Builder() as builder:
        operands = []
        symbols = {name: Symbol(name) for shape in sample.shapes for name in shape if isinstance(name, str)}
        for index, (array, shape) in enumerate(zip(sample.inputs, sample.shapes, strict=True)):
            fed = ValueType(array.dtype, tuple(symbols[size] if isinstance(size, str) else size for size in shape))
            operands.append(builder.constant(array) if index in sample.constants else builder.input(fed))
        results = (case.build or case.operator.many)(*operands, **sample.attributes)
        return builder.finish([*([results] if isinstance(results, Value) else results), *builder.inputs * echo])


def feeds_of(sample: Sample) -> list[Array]:
    return [array.copy() for index, array in enumerate(sample.inputs) if index not in sample.constants]


@np.errstate(all="ignore")
def run(model: Model, feeds: Sequence[Array]) -> list[Array]:
    return list(model.run(dict(zip(model.inputs, feeds, strict=True))).values())


def _rounded(exact: object, dtype: DType) -> Array:
    array = np.asarray(exact)
    if dtype in dtypes.INTEGERS and array.dtype not in dtypes.INTEGERS:
        return np.array([int(number) % 2**64 for number in array.flat], np.uint64).reshape(array.shape).astype(dtype)
    return array.astype(dtype)


@np.errstate(all="ignore")
def expected_of(case: Case, sample: Sample) -> list[Array]:
    """Raises `OperandError`, `IndexError` or `ValueError` for a sample that is not valid."""
    outputs = graph_of(case, sample.fixed()).outputs
    wide = (array.astype(np.float64) if array.dtype in dtypes.FLOATS else array for array in sample.inputs)
    exact = case.reference(*wide, **sample.attributes)
    results = exact if isinstance(exact, tuple) else (exact,)
    return [_rounded(result, output.dtype) for result, output in zip(results, outputs, strict=True)]


def valid_cuts(case: Case, sample: Sample, parts: Callable[[int], Iterable[slice]]) -> Iterator[Sample]:
    for cut in sample.cuts(parts):
        try:
            expected_of(case, cut)
        except (OperandError, IndexError, ValueError):
            continue
        yield cut


def halves(size: int) -> tuple[slice, slice]:
    return slice(size // 2), slice(size // 2, None)


@np.errstate(all="ignore")
def compare(case: Case, results: Sequence[Array], expected: Sequence[Array]) -> None:
    for found, wanted in zip(results, expected, strict=False):
        found = np.asarray(case.summary(found), found.dtype) if case.summary else found
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise Wrong(f"gave {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(wanted.shape)}")
        if wanted.dtype in dtypes.FLOATS:
            tolerance = 0 if case.exact else _TOLERANCES[wanted.dtype]
            agrees = np.isclose(found.astype(float), wanted.astype(float), tolerance, tolerance, equal_nan=True)
        else:
            agrees = found == wanted
        if not agrees.all():
            place = tuple(map(int, np.argwhere(~agrees)[0])) if found.size > 4 else ()
            where = f" at {list(place)}" if place else ""
            raise Wrong(f"gave {show(np.asarray(found[place]))}{where}, not {show(np.asarray(wanted[place]))}")


class Trial:
    """One operator on one device. Samples that differ only in symbolic sizes share a Model, as real requests do."""

    def __init__(self, case: Case, options: OptionKeywords) -> None:
        self.case = case
        self.options = options
        self.latest: Sample | None = None
        """The sample of the last attempt."""
        self._models: dict[Hashable, Model] = {}

    def model(self, sample: Sample) -> Model:
        """Raises `UnsupportedError` if the device declines."""
        forms = ((x.dtype, index in sample.constants and x.tobytes()) for index, x in enumerate(sample.inputs))
        key = (*forms, sample.shapes, *sample.attributes.items())
        if key not in self._models:
            self._models[key] = load(graph_of(self.case, sample), **self.options)
        return self._models[key]

    def attempt(
        self, sample: Sample, feeds: Sequence[Array] | None = None, expected: Sequence[Array] | None = None
    ) -> list[Array]:
        """The results, if they are right. Raises `Wrong` if not, or `UnsupportedError` if the device declines."""
        self.latest = sample
        try:
            results = run(self.model(sample), feeds_of(sample) if feeds is None else feeds)
        except (UnsupportedError, DeviceError):
            raise
        except Exception as error:
            if sample.error and isinstance(error, InputError | OperandError) and sample.error in str(error):
                return []
            advice = f" It should be an InputError that says {sample.error!r}." if sample.error else ""
            raise Wrong(f"raised {type(error).__name__}: {error}{advice}") from error
        if sample.error:
            raise Wrong(f"gave a result, not an InputError that says {sample.error!r}")
        compare(self.case, results, expected or expected_of(self.case, sample))
        return results

    def require_compiled(self) -> None:
        """A fused group that fails to compile gives right results through its body, and so would go unnoticed."""
        for model in self._models.values():
            if failure := re.search(r"its fused group runs unfused: .*", model.explain()):
                raise Wrong(f"is right only because {failure[0].removesuffix(')')}")

    def alone(self, sample: Sample) -> Wrong | None:
        """What is wrong with a sample on a Model that has seen nothing else."""
        try:
            Trial(self.case, self.options).attempt(sample)
        except Wrong as wrong:
            return wrong
        except UnsupportedError:
            pass
        return None

    def smallest(self, sample: Sample, wrong: Wrong) -> str:
        """Describe a fault by the smallest part of `sample` that still shows it."""
        if not self.alone(sample):
            return f"{self.describe(sample, wrong)}, but only after a run with other inputs"
        while not sample.error:
            failing = ((cut, fault) for cut in valid_cuts(self.case, sample, halves) if (fault := self.alone(cut)))
            if (smaller := next(failing, None)) is None:
                break
            sample, wrong = smaller
        return self.describe(sample, wrong)

    def describe(self, sample: Sample, wrong: Exception) -> str:
        return f"{self.case.name}({sample}) {wrong}"
