"""Cases for the operators that work element by element."""

import math
import operator
from collections.abc import Callable, Iterator

import numpy as np

from mindrt import operators as op
from mindrt.ir import Array, DType, dtypes
from mindrt.ir.dtypes import ALL, BITS, BOOL, FLOATS, INTEGERS, NUMBERS
from mindrt.testing.cases import Case, Draw, Reference, Sample, sample


def _unary(draw: Draw) -> Iterator[Sample]:
    yield sample(draw())
    yield sample(draw(3, 37))
    yield sample(draw.edges()[None])


def _binary(draw: Draw) -> Iterator[Sample]:
    yield sample(draw(), draw())
    yield sample(draw(3, 37), draw(3, 37))
    yield sample(draw(4, 1), draw(4, 5))
    yield sample(draw.edges()[:, None], draw.edges()[None])
    yield sample(draw(2, 3), draw(2, 4)).refused("cannot broadcast")


def _choices(draw: Draw) -> Iterator[Sample]:
    flags = Draw(BOOL)
    yield sample(flags(), draw(), draw())
    yield sample(flags(3, 37), draw(3, 1), draw(1, 37))
    yield sample(flags(4, 1), draw.edges()[None], draw(1, 1))


def _conversions(draw: Draw) -> Iterator[Sample]:
    for dtype in sorted(ALL, key=str):
        # A float that is out of an integer's range has no defined result.
        limited = draw.dtype in FLOATS and dtype in INTEGERS
        numbers = (
            draw.of([0, 0.75, 1, 2.5, 100, -0.75 if dtype in dtypes.UNSIGNED else -7.5]) if limited else draw.edges()
        )
        yield sample(numbers, dtype=dtype)


def _reinterpretations(draw: Draw) -> Iterator[Sample]:
    for dtype in sorted(NUMBERS, key=str):
        if dtype.itemsize == draw.dtype.itemsize:
            yield sample(np.abs(draw(9)) if dtype in FLOATS else draw(9), dtype=dtype, source=draw.dtype)


def _gelus(draw: Draw) -> Iterator[Sample]:
    for approximate in (False, True):
        yield sample(draw(3, 37), approximate=approximate)
        yield sample(draw.of([[0, 20, -20, 100, -100, np.nan]]), approximate=approximate)


_erf = np.vectorize(math.erf, otypes=[float])


def _gelu(x: Array, *, approximate: bool) -> object:
    gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else _erf(x / math.sqrt(2))
    return x * (1 + gate) / 2


def _either(on_floats: Reference, on_integers: Callable[[int, int], int]) -> Reference:
    """A reference that works on Python's own integers, which neither overflow nor trap."""
    return lambda a, b: on_floats(a, b) if a.dtype in FLOATS else np.frompyfunc(on_integers, 2, 1)(a, b)


def _truncated(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _power(base: int, exponent: int) -> int:
    return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0


def _shift(direction: Callable[[int, int], int]) -> Reference:
    return lambda *operands: np.frompyfunc(lambda a, n: direction(a, n if 0 <= n < 64 else 64), 2, 1)(*operands)


def _converted(x: Array, *, dtype: DType) -> Array:
    return x != 0 if dtype == BOOL else np.trunc(x) if x.dtype in FLOATS and dtype in INTEGERS else x


_EXACT_UNARY = (
    (op.negative, NUMBERS, np.negative),
    (op.absolute, NUMBERS, np.absolute),
    (op.sign, NUMBERS, np.sign),
    (op.floor, FLOATS, np.floor),
    (op.ceil, FLOATS, np.ceil),
    (op.rint, FLOATS, np.rint),
    (op.logical_not, {BOOL}, np.logical_not),
)
_FUNCTIONS = (
    *(op.sqrt, op.exp, op.expm1, op.log, op.log1p),
    *(op.sin, op.cos, op.tan, op.asin, op.acos, op.atan, op.sinh, op.cosh, op.tanh, op.asinh, op.acosh, op.atanh),
)
"""NumPy has these under the same names."""
_EXACT_BINARY = (
    (op.maximum, ALL, np.maximum),
    (op.minimum, ALL, np.minimum),
    (op.equal, ALL, operator.eq),
    (op.less, ALL, operator.lt),
    (op.less_equal, ALL, operator.le),
    (op.logical_and, {BOOL}, operator.and_),
    (op.logical_or, {BOOL}, operator.or_),
    (op.bitwise_and, BITS, operator.and_),
    (op.bitwise_or, BITS, operator.or_),
    (op.bitwise_xor, BITS, operator.xor),
    (op.shift_left, INTEGERS, _shift(operator.lshift)),
    (op.shift_right, INTEGERS, _shift(operator.rshift)),
)

CASES = (
    *(Case(each, among, _unary, reference, exact=True) for each, among, reference in _EXACT_UNARY),
    *(Case(each, FLOATS, _unary, getattr(np, each.name)) for each in _FUNCTIONS),
    Case(op.erf, FLOATS, _unary, _erf),
    Case(op.sigmoid, FLOATS, _unary, lambda x: (1 + np.tanh(x / 2)) / 2),
    Case(op.gelu, FLOATS, _gelus, _gelu),
    Case(op.add, NUMBERS, _binary, _either(np.add, operator.add)),
    Case(op.subtract, NUMBERS, _binary, _either(np.subtract, operator.sub)),
    Case(op.multiply, NUMBERS, _binary, _either(np.multiply, operator.mul)),
    Case(op.divide, NUMBERS, _binary, _either(np.divide, _truncated)),
    Case(op.remainder, NUMBERS, _binary, _either(np.remainder, lambda a, b: a % b if b else 0)),
    Case(op.fmod, NUMBERS, _binary, _either(np.fmod, lambda a, b: a - b * _truncated(a, b) if b else 0)),
    Case(op.power, NUMBERS, _binary, _either(np.power, _power)),
    Case(op.atan2, FLOATS, _binary, np.arctan2),
    *(Case(each, among, _binary, reference, exact=True) for each, among, reference in _EXACT_BINARY),
    Case(op.where, ALL, _choices, np.where, exact=True),
    Case(op.convert, ALL, _conversions, _converted),
    Case(
        op.reinterpret,
        NUMBERS,
        _reinterpretations,
        lambda x, *, dtype, source: x.astype(source).view(dtype),
        build=lambda x, *, dtype, source: op.reinterpret(x, dtype=dtype),
    ),
)
