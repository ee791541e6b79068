"""Operators on strings, and the look-up that turns words or numbers into positions.

Strings lie on the host, so a backend needs no kernel for these.
"""

import reprlib
from collections.abc import Sequence

import numpy as np

import mindrt.operators.patterns as patterns
from mindrt.ir import DType, Value, ValueType, constant, dtypes, new_size, operator, require
from mindrt.ir.vocabulary import Vocabulary
from mindrt.operators.elementwise import add, equal, is_nan, less_equal, where
from mindrt.operators.indexing import take
from mindrt.operators.movement import full
from mindrt.operators.rules import broadcast_shapes, common_dtype


def _require_strings(*values: Value) -> None:
    common_dtype(*values, among={dtypes.STRING})


def _require_pattern(pattern: str) -> None:
    try:
        patterns.parse_pattern(pattern)
    except (RecursionError, ValueError) as error:
        require(False, "cannot use the regular expression {}: {}", reprlib.repr(pattern), error)


@operator()
def look_up(x: Value, *, vocabulary: Vocabulary) -> ValueType:
    """The int64 position of each element among `vocabulary.keys`, or -1 where it is none of them.

    The keys are strings or numbers, in the dtype of `x`. Of equal keys the last counts, and NaN finds NaN.
    """
    common_dtype(x, among=dtypes.ALL | {dtypes.STRING})
    facts = ("the input is {}, but the keys are {}", x.type, dtypes.name(vocabulary.keys.dtype))
    require(x.dtype == vocabulary.keys.dtype, *facts)
    return ValueType(dtypes.INT64, x.shape)


@look_up.decomposes
def _(x: Value, *, vocabulary: Vocabulary) -> Value | None:
    """A binary search, with the same number of steps for every element."""
    if x.dtype == dtypes.STRING:
        return None
    keys, positions = vocabulary.in_order
    is_number = keys == keys
    otherwise = (
        where(is_nan(x), constant(positions[-1]), -1) if not is_number.all() else full(x.shape, -1, dtypes.INT64)
    )
    if not is_number.any():
        return otherwise
    steps = (int(is_number.sum()) - 1).bit_length()
    # The last key is repeated up to a power of two, so that no step leaves the table.
    table, answers = (constant(each[is_number].take(np.arange(2**steps), mode="clip")) for each in (keys, positions))
    place = full(x.shape, 0, dtypes.INT32)
    for step in reversed(range(steps)):
        further = add(place, 2**step)
        place = where(less_equal(take(table, further, axis=0), x), further, place)
    return where(equal(take(table, place, axis=0), x), take(answers, place, axis=0), otherwise)


@operator()
def equal_strings(x: Value, y: Value) -> ValueType:
    """`x == y` for strings, as bools. The shapes broadcast."""
    _require_strings(x, y)
    return ValueType(dtypes.BOOL, broadcast_shapes(x.shape, y.shape))


@operator()
def join_strings(x: Value, y: Value) -> ValueType:
    """Each string of `x` followed by that of `y`. The shapes broadcast."""
    _require_strings(x, y)
    return ValueType(dtypes.STRING, broadcast_shapes(x.shape, y.shape))


@operator()
def rank_strings(x: Value) -> ValueType:
    """For each string, as int64, how many distinct strings of `x` come before it in the order of code points."""
    _require_strings(x)
    return ValueType(dtypes.INT64, x.shape)


@operator()
def change_case(x: Value, *, upper: bool) -> ValueType:
    """The strings in upper or in lower case. No character becomes two, so a German sharp s stays."""
    _require_strings(x)
    return x.type


@operator()
def format_numbers(x: Value) -> ValueType:
    """Numbers as strings. A float has 8 digits, or is "INF", "-INF" or "NaN". A float64 has more if it needs them."""
    common_dtype(x)
    return ValueType(dtypes.STRING, x.shape)


@operator()
def parse_numbers(x: Value, *, dtype: DType) -> ValueType:
    """Strings as float64, int64 or uint64. Integers lose their fraction. A string that is no such number fails."""
    _require_strings(x)
    require(dtype in (dtypes.FLOAT64, dtypes.INT64, dtypes.UINT64), "cannot read strings as {}", dtype)
    return ValueType(dtype, x.shape)


@operator()
def murmur_hash(x: Value, *, seed: int) -> ValueType:
    """The 32-bit MurmurHash3 of each element, as uint32: of a string's UTF-8, or of a number's little-endian bytes."""
    common_dtype(x, among=dtypes.NUMBERS | {dtypes.STRING})
    require(0 <= seed < 2**32, "the seed {} does not fit 32 bits", seed)
    return ValueType(dtypes.UINT32, x.shape)


@operator()
def match_pattern(x: Value, *, pattern: str) -> ValueType:
    """Whether each string as a whole matches a regular expression, which is in RE2's syntax."""
    _require_strings(x)
    _require_pattern(pattern)
    return ValueType(dtypes.BOOL, x.shape)


@operator()
def split_strings(x: Value, *, delimiter: str, most: int) -> Sequence[ValueType]:
    """The parts of each string along a new last axis, which empty strings fill up, and their counts as int64.

    An empty `delimiter` stands for any run of white space. There are at most `most` cuts, unless that is negative.
    """
    _require_strings(x)
    return ValueType(dtypes.STRING, (*x.shape, new_size("parts"))), ValueType(dtypes.INT64, x.shape)


@operator()
def tokenize(x: Value, *, pattern: str, separators: tuple[str, ...], least: int, fill: str, marked: bool) -> ValueType:
    """The tokens of each string along a new last axis, which `fill` fills up.

    They are the longest matches of `pattern`, or else what the `separators` leave, each in its turn. Both are in RE2's
    syntax. A token has at least `least` characters. If `marked`, U+0002 goes before the tokens and U+0003 after them.
    """
    _require_strings(x)
    require(least > 0, "a token must have at least one character")
    for each in (pattern, *separators):
        _require_pattern(each)
    return ValueType(dtypes.STRING, (*x.shape, new_size("tokens")))
