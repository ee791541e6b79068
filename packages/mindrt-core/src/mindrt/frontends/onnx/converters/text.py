"""Converters for the operators on strings."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from mindrt import operators as op
from mindrt.frontends.onnx.converters.operands import flattened
from mindrt.frontends.onnx.ranges import PositiveInt
from mindrt.frontends.onnx.registry import MICROSOFT, Strings, converter
from mindrt.ir import Value, constant, dims, dtypes, require


@converter("StringConcat", since=20)
def concat_strings(x: Value, y: Value) -> Value:
    return op.join_strings(x, y)


@converter("StringSplit", since=20)
def split_strings(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> Sequence[Value]:
    return op.split_strings.many(x, delimiter=delimiter, most=maxsplit)


@converter("RegexFullMatch", since=20)
def match_pattern(x: Value, *, pattern: str = "") -> Value:
    return op.match_pattern(x, pattern=pattern)


@converter("StringNormalizer", since=10)
def normalise(
    x: Value,
    *,
    case_change_action: Literal["LOWER", "UPPER", "NONE"] = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Strings = (),
) -> Value:
    """Cases change as Unicode has it, whatever the `locale`."""
    op.common_dtype(x, among={dtypes.STRING})
    facts = ("expected one row of strings, not {}", x.type)
    require(x.rank in (1, 2), *facts)
    require(dims.equal(dims.product(x.shape[:-1]), 1), *facts)
    words = _without(flattened(x), stopwords, is_case_sensitive) if stopwords else flattened(x)
    if case_change_action != "NONE":
        words = op.change_case(words, upper=case_change_action == "UPPER")
    return op.expand_dims(words, 0) if x.rank == 2 else words


def _without(words: Value, stopwords: Strings, is_case_sensitive: bool) -> Value:
    """If no word is left, one empty string stands in."""
    compared = words if is_case_sensitive else op.change_case(words, upper=False)
    keys = np.array([word if is_case_sensitive else word.lower() for word in stopwords], dtypes.STRING)
    kept = op.take(words, op.nonzero(op.less(op.look_up(compared, vocabulary=op.Vocabulary(keys)), 0)), axis=0)
    return op.narrow(op.concat(kept, constant([""], dtypes.STRING), axis=0), 0, 0, dims.maximum(kept.shape[0], 1))


@converter("Tokenizer", domain=MICROSOFT)
def tokenize(
    x: Value, *, mark: bool, mincharnum: PositiveInt, pad_value: str, separators: Strings = (), tokenexp: str = ""
) -> Value:
    require(x.rank in (1, 2), "expected one row of strings or several, not {}", x.type)
    require(bool(separators or tokenexp), "it needs separators or a tokenexp")
    pattern = "" if separators else tokenexp
    if separators == ("",) or pattern == ".":
        require(mincharnum == 1, "mincharnum must be 1 where each character is a token")
        pattern, separators = "(?s).", ()
    return op.tokenize(x, pattern=pattern, separators=separators, least=mincharnum, fill=pad_value, marked=mark)


@converter("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Value, *, positive: bool = True, seed: int = 0) -> Value:
    return op.cast(op.murmur_hash(x, seed=seed % 2**32), dtypes.UINT32 if positive else dtypes.INT32)
