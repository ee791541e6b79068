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
from mindrt.ir import Array, Value
from mindrt.model import load
from mindrt.testing.cases import Sample
from mindrt.testing.trials import Trial, Wrong, compare, expected_of, feeds_of, graph_of, halves, run, valid_cuts

Rule: TypeAlias = Callable[[Trial, Sample, Sequence[Sample]], None]
"""Takes an operator's trial, a sample that it passes, and the samples that it must refuse."""

_THREADS = 4
_RUNS = 24


def _shuffled(sample: Sample, turn: int) -> Sample:
    """Other feeds of the same shapes. Rolling the elements keeps indices in range, and distinct where they were."""
    inputs = (
        x if index in sample.constants else np.roll(x, turn, range(x.ndim)) if x.ndim else x
        for index, x in enumerate(sample.inputs)
    )
    return replace(sample, inputs=tuple(inputs))


def _attempt_cut(trial: Trial, cut: Sample) -> None:
    try:
        with suppress(UnsupportedError):
            trial.attempt(cut)
    except Wrong as wrong:
        raise Wrong(f"and then with {cut} {wrong}") from wrong


def changing_shapes(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """One Model serves every shape, and a new shape compiles nothing."""
    if not sample.symbolic:
        return
    compiles = trial.model(sample).stats().compiles
    for cut in (*islice(valid_cuts(trial.case, sample, halves), 4), sample):
        _attempt_cut(trial, cut)
    if trial.model(sample).stats().compiles != compiles:
        raise Wrong("compiled again for a new shape")


def empty_tensors(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """A size may be zero."""
    for cut in valid_cuts(trial.case, sample, lambda size: [slice(0)]):
        _attempt_cut(trial, cut)


def strided_inputs(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """An input may have any strides, and may be unaligned and read-only."""

    def awkward(x: Array) -> Array:
        room = np.zeros(2 * x.nbytes + 1, np.uint8)[1:].view(x.dtype)
        view = room[::-2].reshape(x.shape[::-1]).T
        view[...] = x
        view.flags.writeable = False
        return view

    trial.attempt(sample, [awkward(x) for x in feeds_of(sample)])


def views_as_inputs(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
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


def inputs_left_unchanged(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """A kernel never writes to an input: other kernels, and the caller, still need it."""
    feeds, originals = feeds_of(sample), feeds_of(sample)
    results = run(load(graph_of(trial.case, sample, echo=True), **trial.options), feeds)
    on_device = results[len(results) - len(feeds) :]
    for index, (original, *copies) in enumerate(zip(originals, feeds, on_device, strict=True)):
        if any(copy.tobytes() != original.tobytes() for copy in copies):
            raise Wrong(f"changed its input {index}")


def results_left_unchanged(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """A result belongs to the caller: it shares memory with no feed, and with no result of another run."""
    feeds = feeds_of(sample)
    first, second = trial.attempt(sample, feeds), trial.attempt(sample)
    if any(np.may_share_memory(result, other) for result in first for other in (*feeds, *second)):
        raise Wrong("returned memory that a feed or a later result also uses")


def concurrent_runs(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """Many threads may launch one kernel at once."""
    model, start = trial.model(sample), Barrier(_THREADS)
    samples = [_shuffled(sample, turn) for turn in range(_THREADS)]

    def serve(own: Sample, expected: Sequence[Array]) -> None:
        start.wait()
        for results in [run(model, feeds_of(own)) for _ in range(_RUNS // _THREADS)]:
            compare(trial.case, results, expected)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(serve, samples, [expected_of(trial.case, each) for each in samples]))


def errors(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
    """An index out of range raises `KernelError.bad_index`, and the Model works afterwards."""
    for bad in refused:
        _attempt_cut(trial, bad)
        _attempt_cut(trial, sample)


def leaks(trial: Trial, sample: Sample, refused: Sequence[Sample]) -> None:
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
        if all(objects_kept() >= _RUNS for _ in range(8)):
            raise Wrong("keeps something alive after every run")
    finally:
        gc.unfreeze()


RULES: tuple[Rule, ...] = (
    changing_shapes,
    empty_tensors,
    strided_inputs,
    views_as_inputs,
    inputs_left_unchanged,
    results_left_unchanged,
    concurrent_runs,
    errors,
    leaks,
)
