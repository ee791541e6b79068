"""Cases for recurrent layers, resampling, the Fourier transform and detection."""

from collections.abc import Callable, Iterator

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, dtypes
from mindrt.ir.dtypes import FLOAT32, FLOATS
from mindrt.testing.cases import Case, Draw, Sample, sample


def _layers(draw: Draw, gates: int, *others: Array, **attributes: object) -> Iterator[Sample]:
    recurrence = draw.of(draw(9, 9 * gates) / 4)
    yield sample(draw(4, 3, 9 * gates), recurrence, draw(3, 9), *others, **attributes)
    for steps in (1, 4):
        yield sample(draw(steps, 3, 9 * gates), recurrence, draw(3, 9), *others, **attributes).fixed(1)


def _histories(step: Callable[..., tuple[Array, ...]], projected: Array, *states: Array) -> tuple[Array, ...]:
    history = [states]
    for x in projected:
        history.append(step(x, *history[-1]))
    return tuple(map(np.stack, zip(*history, strict=True)))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _lstm(projected: Array, recurrence: Array, hidden: Array, cell: Array) -> tuple[Array, ...]:
    def step(x: Array, hidden: Array, cell: Array) -> tuple[Array, ...]:
        entry, output, forget, candidate = np.split(x + hidden @ recurrence, 4, axis=1)
        cell = _sigmoid(forget) * cell + _sigmoid(entry) * np.tanh(candidate)
        return _sigmoid(output) * np.tanh(cell), cell

    return _histories(step, projected, hidden, cell)


def _gru(projected: Array, recurrence: Array, hidden: Array, bias: Array, *, reset_after: bool) -> tuple[Array, ...]:
    def step(x: Array, hidden: Array) -> tuple[Array, ...]:
        inputs, weights = np.split(x, 3, axis=1), np.split(recurrence, 3, axis=1)
        update, reset = (_sigmoid(inputs[gate] + hidden @ weights[gate]) for gate in (0, 1))
        recalled = reset * (hidden @ weights[2] + bias) if reset_after else (reset * hidden) @ weights[2] + bias
        return (update * hidden + (1 - update) * np.tanh(inputs[2] + recalled),)

    return _histories(step, projected, hidden)


def _rnn(projected: Array, recurrence: Array, hidden: Array, *, activation: str) -> tuple[Array, ...]:
    function = np.tanh if activation == "tanh" else lambda x: np.maximum(x, 0)
    return _histories(lambda x, hidden: (function(x + hidden @ recurrence),), projected, hidden)


def _resamplings(draw: Draw) -> Iterator[Sample]:
    weights = Draw(dtypes.accumulator(draw.dtype))
    yield sample(draw(2, 5, 3), draw.integers(0, 5, 7, 6), weights(7, 6), axis=1)
    yield sample(draw(2, 3, 5), draw.integers(0, 5, 19, 2), weights(19, 2), axis=2).fixed(1, 2)
    yield sample(draw(2, 5, 3), np.array([[5]]), weights(1, 1), axis=1).refused("out of range")


def _resampled(x: Array, positions: Array, weights: Array, *, axis: int) -> object:
    return np.moveaxis((np.moveaxis(x, axis, -1)[..., positions] * weights).sum(-1), -1, axis)


def _transformed(x: Array, *, inverse: bool) -> Array:
    length = x.shape[-2]
    turns = np.outer(np.arange(length), np.arange(length)) / length
    spectrum = (x @ [1, 1j]) @ (np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns))
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


def _suppressed(boxes: Array, scores: Array, most_overlap: Array, least_score: Array, *, limit: int) -> Array:
    def overlap(a: Array, b: Array) -> float:
        (a_low, a_high), (b_low, b_high) = np.sort(a.reshape(2, 2), axis=0), np.sort(b.reshape(2, 2), axis=0)
        shared = np.prod(np.clip(np.minimum(a_high, b_high) - np.maximum(a_low, b_low), 0, None))
        return float(shared / (np.prod(a_high - a_low) + np.prod(b_high - b_low) - shared))

    result = np.full((*scores.shape[:2], limit), -1, np.int64)
    for image, category in np.ndindex(scores.shape[:2]):
        kept: list[int] = []
        for box in np.argsort(-scores[image, category]):
            apart = all(overlap(boxes[image, box], boxes[image, other]) <= most_overlap for other in kept)
            kept += [box] if apart and scores[image, category, box] > least_score else []
        result[image, category, : len(kept)] = kept[:limit]
    return result


def _regions(draw: Draw) -> Iterator[Sample]:
    down, across = (draw.of(draw(4, bins, size) * np.tri(4, size, -1)[:, None] / 2) for bins, size in ((2, 5), (7, 6)))
    yield sample(draw(2, 3, 5, 6), np.array([1, 0, -1, 0]), down, across)
    yield sample(draw(2, 3, 5, 6), np.array([1, 0, 2, 0]), down, across).refused("out of range")


CASES = (
    Case(op.lstm, FLOATS, lambda draw: _layers(draw, 4, draw(3, 9)), _lstm),
    Case(
        op.gru,
        FLOATS,
        lambda draw: [each for after in (False, True) for each in _layers(draw, 3, draw(9), reset_after=after)],
        _gru,
    ),
    Case(
        op.rnn,
        FLOATS,
        lambda draw: [each for name in ("tanh", "relu") for each in _layers(draw, 1, activation=name)],
        _rnn,
    ),
    Case(op.resample, FLOATS, _resamplings, _resampled),
    Case(
        op.fourier_transform,
        FLOATS,
        lambda draw: [
            sample(draw(3, length, 2), inverse=inverse) for length in (1, 7, 16) for inverse in (False, True)
        ],
        _transformed,
    ),
    Case(
        op.real_fourier_transform,
        FLOATS,
        lambda draw: [sample(draw(3, 7)), sample(draw(2, 3, 12)).fixed()],
        lambda x: _transformed(np.stack([x, 0 * x], axis=-1), inverse=False)[..., : x.shape[-1] // 2 + 1, :],
    ),
    Case(
        op.suppress_overlaps,
        {FLOAT32},
        lambda draw: [sample(draw(2, 20, 4), draw(2, 3, 20), draw.of(0.1), draw.of(-0.5), limit=n) for n in (5, 20)],
        _suppressed,
    ),
    Case(
        op.resample_regions,
        FLOATS,
        _regions,
        lambda x, images, down, across: down[:, None] @ x[images] @ across[:, None].mT,
    ),
)
