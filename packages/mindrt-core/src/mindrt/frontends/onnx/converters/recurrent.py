"""LSTM, GRU and RNN. The usual forms become one recurrent operator for each direction, and the rest a loop."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias, TypedDict, Unpack

from mindrt import operators as op
from mindrt.frontends.onnx.converters import activations as functions
from mindrt.frontends.onnx.converters.operands import require_lengths
from mindrt.frontends.onnx.ranges import PositiveFloat, PositiveInt
from mindrt.frontends.onnx.registry import Floats, Strings, converter
from mindrt.ir import Shape, Value, dims, dtypes, require

Layer: TypeAlias = Callable[..., Sequence[Value]]
"""Maps (which direction, recurrent weights, *initial states, projected input) to the histories of the states."""

_REVERSALS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "sigmoid": op.sigmoid,
    "tanh": op.tanh,
    "relu": op.relu,
    "softplus": op.softplus,
    "softsign": lambda x: op.divide(x, op.add(op.absolute(x), 1)),
    "affine": lambda x, alpha=1.0, beta=0.0: op.add(op.multiply(x, alpha), beta),
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: op.multiply(op.tanh(op.multiply(x, beta)), alpha),
    "leakyrelu": functions.leaky_relu,
    "thresholdedrelu": functions.thresholded_relu,
    "hardsigmoid": functions.hard_sigmoid,
    "elu": functions.elu,
    # Only onnxruntime's fused operators have these.
    "selu": functions.selu,
    "celu": functions.celu,
    "hardswish": functions.hard_swish,
    "silu": functions.swish,
    "parametricsoftplus": lambda x, alpha=1.0, beta=1.0: op.multiply(op.softplus(op.multiply(x, beta)), alpha),
}


class Recurring(TypedDict, total=False):
    """The attributes that the three operators share."""

    activation_alpha: Floats
    activation_beta: Floats
    activations: Strings
    clip: PositiveFloat
    direction: Literal["forward", "reverse", "bidirectional"]
    hidden_size: PositiveInt
    layout: bool


def activation_named(name: str, alphas: list[float], betas: list[float], gammas: Sequence[float] = ()) -> op.Activation:
    """An activation function, which takes those parameters that it has from the front of the lists."""
    require(name.lower() in _ACTIVATIONS, "{!r} is not among the activations", name)
    function = _ACTIVATIONS[name.lower()]
    declared = inspect.signature(function).parameters
    lists = {"alpha": alphas, "beta": betas, "gamma": list(gammas)}
    given = {key: left.pop(0) for key, left in lists.items() if left and key in declared}
    return partial(function, **given) if given else function


def _activations(usual: Strings, settings: Recurring) -> list[list[op.Activation]]:
    """The functions of each direction."""
    count, directions = len(usual), len(_REVERSALS[settings.get("direction", "forward")])
    names = settings.get("activations") or usual * directions
    left = list(settings.get("activation_alpha", ())), list(settings.get("activation_beta", ()))
    require(len(names) >= count * directions, "expected {} activations, not {}", count * directions, names)
    chosen = [activation_named(name, *left) for name in names]
    return [chosen[index * count : (index + 1) * count] for index in range(directions)]


def _clipping(function: op.Activation, clip: float | None) -> op.Activation:
    return function if clip is None else lambda x: function(op.clip(x, -clip, clip))


@dataclass(frozen=True)
class _Network:
    """What the three operators have in common: their operands, directions, layouts and lengths."""

    x: Value
    weights: Value
    recurrence: Value
    bias: Value | None
    lengths: Value | None
    gates: int
    settings: Recurring

    def __post_init__(self) -> None:
        require(self.x.rank == self.recurrence.rank == 3, "{} does not fit {}", self.recurrence.type, self.x.type)
        size, directions = self.settings.get("hidden_size", self.recurrence.shape[2]), len(self.reversals)
        require(
            dims.equal(size, self.recurrence.shape[2]),
            "hidden_size is {}, but the recurrent weights are {}",
            size,
            self.recurrence.type,
        )
        op.require_exact_shape(self.recurrence, (directions, self.gates * size, size), "the recurrent weights")
        op.require_exact_shape(self.weights, (directions, self.gates * size, self.x.shape[2]), "the input weights")
        if self.bias:
            op.require_exact_shape(self.bias, (directions, 2 * self.gates * size), "the bias")

    @property
    def reversals(self) -> tuple[bool, ...]:
        return _REVERSALS[self.settings.get("direction", "forward")]

    @property
    def batch_first(self) -> bool:
        return self.settings.get("layout", False)

    def biases(self, index: int) -> list[Value]:
        """One direction's bias for the input, and that for the hidden state."""
        width = self.recurrence.shape[1]
        both = op.pick(self.bias, 0, index) if self.bias else op.full((2 * width,), 0, self.x.dtype)
        return op.split(both, 0, (width, width))

    def run(self, layer: Layer, *initial: Value | None, bias: Callable[[int], Value] | None = None) -> Sequence[Value]:
        """ONNX's outputs. `bias` gives what is added to the projected input: by default, both biases."""
        x = op.move_axis(self.x, 1, 0) if self.batch_first else self.x
        shape = (len(self.reversals), x.shape[1], self.recurrence.shape[2])
        states = [self._initial(state, shape) if state else op.full(shape, 0, x.dtype) for state in initial]
        lengths = self.lengths and op.cast(self.lengths, dtypes.INT64)
        if lengths:
            require_lengths(lengths, x.shape[0])
        results = []
        for index, reverse in enumerate(self.reversals):
            weights, recurrence = (op.matrix_transpose(op.pick(w, 0, index)) for w in (self.weights, self.recurrence))
            projected = op.add(op.matmul(x, weights), bias(index) if bias else op.add(*self.biases(index)))
            run = partial(layer, index, recurrence, *(op.pick(state, 0, index) for state in states))
            results.append(op.run_recurrent(run, projected, reverse=reverse, lengths=lengths))
        outputs, *lasts = (op.stack(parts, -3) for parts in zip(*results, strict=True))
        if lengths:
            lasts = [op.where(op.less(0, op.expand_dims(lengths, 1)), last, 0) for last in lasts]
        return [op.move_axis(each, -2, 0) if self.batch_first else each for each in (outputs, *lasts)]

    def _initial(self, state: Value, shape: Shape) -> Value:
        given = (shape[1], shape[0], shape[2]) if self.batch_first else shape
        op.require_exact_shape(state, given, "the initial state")
        return op.move_axis(state, 1, 0) if self.batch_first else state


@converter("LSTM", since=7)
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: bool = False,
    **settings: Unpack[Recurring],
) -> Sequence[Value]:
    chosen, clip = _activations(("sigmoid", "tanh", "tanh"), settings), settings.get("clip")

    def layer(index: int, recurrence: Value, hidden: Value, cell: Value, projected: Value) -> Sequence[Value]:
        if chosen[index] == [op.sigmoid, op.tanh, op.tanh] and clip is None and not (peepholes or input_forget):
            return op.lstm.many(projected, recurrence, hidden, cell)
        gate, activation, squash = chosen[index]
        return op.lstm_by_steps(
            *(projected, recurrence, hidden, cell),
            gate=_clipping(gate, clip),
            activation=_clipping(activation, clip),
            squash=squash,
            peepholes=peepholes and op.pick(peepholes, 0, index),
            coupled=input_forget,
        )

    return _Network(x, weights, recurrence, bias, lengths, 4, settings).run(layer, hidden, cell)


@converter("GRU", since=7)
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **settings: Unpack[Recurring],
) -> Sequence[Value]:
    chosen, clip = _activations(("sigmoid", "tanh"), settings), settings.get("clip")
    network = _Network(x, weights, recurrence, bias, lengths, 3, settings)
    size = recurrence.shape[2]
    reset_after = linear_before_reset != 0

    def outer_bias(index: int) -> Value:
        """All but the candidate's recurrent bias, which the reset gate may scale."""
        for_input, for_hidden = network.biases(index)
        return op.add(for_input, op.fit_axis(op.narrow(for_hidden, 0, 0, 2 * size), 0, for_input.shape[0]))

    def layer(index: int, recurrence: Value, hidden: Value, projected: Value) -> Sequence[Value]:
        operands = projected, recurrence, hidden, op.narrow(network.biases(index)[1], 0, 2 * size, size)
        if chosen[index] == [op.sigmoid, op.tanh] and clip is None:
            return op.gru.many(*operands, reset_after=reset_after)
        gate, activation = (_clipping(function, clip) for function in chosen[index])
        return [op.gru_by_steps(*operands, reset_after=reset_after, gate=gate, activation=activation)]

    return network.run(layer, hidden, bias=outer_bias)


@converter("RNN", since=7)
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **settings: Unpack[Recurring],
) -> Sequence[Value]:
    chosen, clip = _activations(("tanh",), settings), settings.get("clip")

    def layer(index: int, recurrence: Value, hidden: Value, projected: Value) -> Sequence[Value]:
        (function,) = chosen[index]
        if function in (op.tanh, op.relu) and clip is None:
            return op.rnn.many(projected, recurrence, hidden, activation="tanh" if function is op.tanh else "relu")
        return [op.rnn_by_steps(projected, recurrence, hidden, _clipping(function, clip))]

    return _Network(x, weights, recurrence, bias, lengths, 1, settings).run(layer, hidden)
