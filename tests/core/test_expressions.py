"""Symbolic sizes simplify without changing their values."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from mindrt.ir import Sizes, Symbol, dims
from mindrt.ir.expressions import bounds_of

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
