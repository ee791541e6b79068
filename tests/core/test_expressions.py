"""Symbolic sizes simplify without changing their values."""

import json
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrt.errors import UnsupportedError
from mindrt.ir import Sizes, Symbol, dims, float_dims
from mindrt.ir.dtypes import FLOAT32
from mindrt.ir.expressions import LARGEST_SIZE, SizeFunction, bounds_of, call
from mindrt.ir.size_table import read_sizes, write_sizes

SYMBOLS = [Symbol(name) for name in "abc"]
# Each pair is a function on dimensions and what it means on numbers.
FUNCTIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda a, b: a // dims.maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: a % dims.maximum(b, 1), lambda a, b: a % max(b, 1)),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.equal, operator.eq),
    (dims.less, operator.lt),
    (lambda a, b: dims.select(dims.less(a, 3), a, b), lambda a, b: a if a < 3 else b),
]
TREES = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-4, 9),
    lambda part: st.tuples(st.sampled_from(FUNCTIONS), part, part),
    max_leaves=12,
)


def evaluate(tree, leaf, meaning):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return tree[0][meaning](evaluate(tree[1], leaf, meaning), evaluate(tree[2], leaf, meaning))


@settings(max_examples=150)
@given(TREES, st.lists(st.integers(1, 12), min_size=3, max_size=3))
def test_an_expression_has_the_value_of_its_formula(tree, numbers):
    bindings = dict(zip(SYMBOLS, numbers, strict=True))
    expression = evaluate(tree, lambda leaf: leaf, 0)
    expected = evaluate(tree, lambda leaf: bindings.get(leaf, leaf), 1)
    low, high = bounds_of(expression)
    assert low <= Sizes(bindings)[expression] == expected <= high


def test_equal_sizes_are_one_object():
    a, b, _ = SYMBOLS
    assert (a + 1) * b is b * a + b
    assert a * b * 384 // (a * 12) is b * 32
    assert dims.broadcast(a, dims.minimum(a, 512)) is a


@settings(max_examples=60)
@given(st.lists(TREES, max_size=3), st.lists(st.integers(1, 12), min_size=3, max_size=3))
def test_sizes_read_from_a_table_are_those_that_arithmetic_gives(trees, numbers):
    sizes = [evaluate(tree, lambda leaf: leaf, 0) for tree in trees]
    rows, places = write_sizes([*SYMBOLS, *sizes])
    read = read_sizes(json.loads(json.dumps(rows)))
    fresh = {symbol: read[places[symbol]] for symbol in SYMBOLS}
    assert all(new is not old and (new.name, new.bounds) == (old.name, old.bounds) for old, new in fresh.items())
    before, after = (Sizes(zip(symbols, numbers, strict=True)) for symbols in (SYMBOLS, fresh.values()))
    for tree, size in zip(trees, sizes, strict=True):
        copy = read[places[size]]
        assert (after[copy], bounds_of(copy), str(copy)) == (before[size], bounds_of(size), str(size))
        assert copy == evaluate(tree, lambda leaf: fresh.get(leaf, leaf), 0)


def test_a_table_holds_float_sizes_and_refuses_functions_without_a_definition():
    height = SYMBOLS[0]
    root = float_dims.truncate(float_dims.apply(np.sqrt, FLOAT32, float_dims.from_integer(height, FLOAT32)))
    rows, places = write_sizes([root])
    read = read_sizes(json.loads(json.dumps(rows)))
    assert Sizes({read[places[height]]: 50})[read[places[root]]] == 7
    with pytest.raises(UnsupportedError, match=r"min\(a\) cannot be saved"):
        write_sizes([call(SizeFunction("min", abs, lambda bounds: bounds), height)])


def test_a_deep_size_with_shared_parts_needs_no_recursion():
    length = Symbol("length")
    size = length
    for _ in range(3000):
        size = dims.maximum(size - 1, 0) + dims.minimum(size, 1)
    assert Sizes({length: 9})[size] == 9
    assert dims.typical(size) == 64
    assert len(dims.caps(size)) == 3000
    assert len(str(size)) < 500
    rows, places = write_sizes([size])
    read = read_sizes(rows)
    assert Sizes({read[places[length]]: 9})[read[places[size]]] == 9


def test_long_sums_and_products_keep_their_values():
    symbols = [Symbol(f"n{index}") for index in range(500)]
    assert Sizes(dict.fromkeys(symbols, 3))[sum(symbols)] == 1500
    power = symbols[0]
    for _ in range(200):
        power *= power
    assert Sizes({symbols[0]: 1})[power] == 1
    assert Sizes({symbols[0]: 2})[power] > LARGEST_SIZE


def test_a_long_part_that_is_used_twice_is_printed_once():
    height = Symbol("height")
    half = dims.minimum((height + 1) // 2, 512)
    assert str(half) == "min(div(height + 1, 2), 512)"
    assert str(half // 3 + half) == "(div(#1, 3) + #1 where #1 = min(div(height + 1, 2), 512))"
