"""The rules that every kernel must keep, whatever it computes.

Each is tried on every operator that the device gets right, and raises `Wrong`. Its docstring is the rule, as reported.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from threading import Barrier
from typing import TypeAlias

import numpy as np

from mindrt import operators as op
from mindrt.errors import UnsupportedError
from mindrt.ir import Array, Fusion, Value, dtypes
from mindrt.model import load
from mindrt.testing.cases import Case, Draw, Sample
from mindrt.testing.large import large_samples
from mindrt.testing.trials import Trial, Wrong, compare, expected_of, feeds_of, graph_of, halves, run, valid_cuts

Rule: TypeAlias = Callable[[Trial, Sample, Draw], None]
"""Takes an operator's trial, a sample that it passes, and what draws others of that dtype."""

_THREADS = 4
_RUNS = 24


def _shuffled(sample: Sample, turn: int) -> Sample:
    """Other feeds of the same shapes. Rolling the elements keeps indices in range, and distinct where they were."""
    inputs = (
        x if index in sample.constants else np.roll(x, turn, range(x.ndim)) if x.ndim else x
        for index, x in enumerate(sample.inputs)
    )
    return replace(sample, inputs=tuple(inputs))


def _attempt_cut(trial: Trial, cut: Sample, expected: Sequence[Array] | None = None) -> None:
    try:
        with suppress(UnsupportedError):
            trial.attempt(cut, expected=expected)
    except Wrong as wrong:
        raise Wrong(f"and then with {cut} {wrong}") from wrong


def changing_shapes(trial: Trial, sample: Sample, draw: Draw) -> None:
    """One Model serves every shape, and a new shape compiles nothing."""
    if not sample.symbolic:
        return
    compiles = trial.model(sample).stats().compiles
    for cut in (*islice(valid_cuts(trial.case, sample, halves), 4), sample):
        _attempt_cut(trial, cut)
    if trial.model(sample).stats().compiles != compiles:
        raise Wrong("compiled again for a new shape")


def empty_tensors(trial: Trial, sample: Sample, draw: Draw) -> None:
    """A size may be zero."""
    for cut in valid_cuts(trial.case, sample, lambda size: [slice(0)]):
        _attempt_cut(trial, cut)


def large_tensors(trial: Trial, sample: Sample, draw: Draw) -> None:
    """A tensor may have 100,000 elements."""
    for large, expected in large_samples(trial.case, sample, draw):
        trial.latest = large
        # A Model of its own keeps faults with changing shapes out of this rule.
        _attempt_cut(Trial(trial.case, trial.options), large, expected)


def _before_an_addition(case: Case) -> Case:
    """The operator with one more input, which is added to its result. Being zero, it changes nothing."""

    def build(*operands: Value, **attributes: object) -> Value:
        built = (case.build or case.operator)(*operands[:-1], **attributes)
        (result,) = [built] if isinstance(built, Value) else built
        return (op.logical_or if result.dtype == dtypes.BOOL else op.add)(result, operands[-1])

    return replace(
        case, build=build, reference=lambda *inputs, **attributes: case.reference(*inputs[:-1], **attributes)
    )


def fused_kernels(trial: Trial, sample: Sample, draw: Draw) -> None:
    """An operator gives the same within a fused group, here with an addition of zero, as on its own."""
    case = trial.case
    if case.operator.fusion is Fusion.OPAQUE:
        return
    fused = Trial(_before_an_addition(case), trial.options)
    # The awkward values are in the last samples.
    *_, awkward = (each for each in case.samples(draw) if not each.error)
    for each in (sample, awkward):
        if len(expected := expected_of(case, each)) == 1:
            with_zero = replace(each, inputs=(*each.inputs, np.zeros((), expected[0].dtype)))
            try:
                _attempt_cut(fused, with_zero, expected)
            except Wrong:
                if not trial.alone(each):
                    raise
            fused.require_compiled()


def strided_inputs(trial: Trial, sample: Sample, draw: Draw) -> None:
    """An input may have any strides, and may be unaligned and read-only."""

    def awkward(x: Array) -> Array:
        room = np.zeros(2 * x.nbytes + 1, np.uint8)[1:].view(x.dtype)
        view = room[::-2].reshape(x.shape[::-1]).T
        view[...] = x
        view.flags.writeable = False
        return view

    trial.attempt(sample, [awkward(x) for x in feeds_of(sample)])


def views_as_inputs(trial: Trial, sample: Sample, draw: Draw) -> None:
    """An input may be what any other kernel of the device returns, such as a transposed view."""
    case = trial.case

    def behind_views(*operands: Value, **attributes: object) -> Value | Sequence[Value]:
        views = (x if x.constant is not None or x.rank < 2 else op.matrix_transpose(x) for x in operands)
        return (case.build or case.operator.many)(*views, **attributes)

    turned = (x if index in sample.constants or x.ndim < 2 else x.mT for index, x in enumerate(sample.inputs))
    given = replace(sample, inputs=tuple(turned))
    with suppress(UnsupportedError):
        model = load(graph_of(replace(case, build=behind_views), given), **trial.options)
        compare(case, run(model, feeds_of(given)), expected_of(case, sample))


def inputs_left_unchanged(trial: Trial, sample: Sample, draw: Draw) -> None:
    """A kernel never writes to an input: other kernels, and the caller, still need it."""
    feeds, originals = feeds_of(sample), feeds_of(sample)
    results = run(load(graph_of(trial.case, sample, echo=True), **trial.options), feeds)
    on_device = results[len(results) - len(feeds) :]
    for index, (original, *copies) in enumerate(zip(originals, feeds, on_device, strict=True)):
        if any(copy.tobytes() != original.tobytes() for copy in copies):
            raise Wrong(f"changed its input {index}")


def results_left_unchanged(trial: Trial, sample: Sample, draw: Draw) -> None:
    """A result belongs to the caller: it shares memory with no feed, and with no result of another run."""
    feeds = feeds_of(sample)
    first, second = trial.attempt(sample, feeds), trial.attempt(sample)
    if any(np.may_share_memory(result, other) for result in first for other in (*feeds, *second)):
        raise Wrong("returned memory that a feed or a later result also uses")


def concurrent_runs(trial: Trial, sample: Sample, draw: Draw) -> None:
    """Many threads may launch one kernel at once."""
    model, start = trial.model(sample), Barrier(_THREADS)
    samples = [_shuffled(sample, turn) for turn in range(_THREADS)]

    def serve(own: Sample, expected: Sequence[Array]) -> None:
        start.wait()
        for results in [run(model, feeds_of(own)) for _ in range(_RUNS // _THREADS)]:
            compare(trial.case, results, expected)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(serve, samples, [expected_of(trial.case, each) for each in samples]))


def errors(trial: Trial, sample: Sample, draw: Draw) -> None:
    """An index out of range raises `KernelError.bad_index`, and the Model works afterwards."""
    for bad in (each for each in trial.case.samples(draw) if each.error):
        _attempt_cut(trial, bad)
        _attempt_cut(trial, sample)


def leaks(trial: Trial, sample: Sample, draw: Draw) -> None:
    """Nothing is kept from one run to the next."""
    model = trial.model(sample)

    def objects_kept() -> int:
        # The device's memory cannot be seen from here, but the Python objects that hold it can be counted.
        gc.collect()
        before = sys.getallocatedblocks()
        for _ in range(_RUNS):
            run(model, feeds_of(sample))
        gc.collect()
        return sys.getallocatedblocks() - before

    gc.freeze()  # The collections then pass over all that exists already, and take no time.
    try:
        # A cache may still be filling: only growth that goes on and on is a leak.
        if all(objects_kept() >= _RUNS // 2 for _ in range(8)):
            raise Wrong("keeps something alive after every run")
    finally:
        gc.unfreeze()


RULES: tuple[Rule, ...] = (
    changing_shapes,
    empty_tensors,
    large_tensors,
    fused_kernels,
    strided_inputs,
    views_as_inputs,
    inputs_left_unchanged,
    results_left_unchanged,
    concurrent_runs,
    errors,
    leaks,
)
