"""Einstein summation, written as matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mindrt.ir import Dim, Value, dims, require
from mindrt.operators.elementwise import multiply
from mindrt.operators.linear import matmul
from mindrt.operators.movement import broadcast_to, narrow, reshape, squeeze, transpose
from mindrt.operators.reductions import reduce_sum
from mindrt.operators.rules import broadcast_shapes, common_dtype, same_size

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis: a letter, or for an axis of the ellipsis its distance from the last."""

    value: Value
    labels: Sequence[str]

    def size(self, label: str) -> Dim:
        return self.value.shape[self.labels.index(label)]

    def ordered(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, permutation=tuple(map(self.labels.index, labels)))


def einsum(equation: str, *operands: Value) -> Value:
    """As `numpy.einsum`, multiplying the operands from left to right."""
    common_dtype(*operands)
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    require(len(texts) == len(operands), "the equation {!r} does not have {} operands", equation, len(operands))
    terms = [
        _Term(x, _labels(text, x.rank - len(text.replace("...", "")))) for x, text in zip(operands, texts, strict=True)
    ]
    for (x, labels), text in zip(terms, texts, strict=True):
        require(len(labels) == x.rank, "the term {!r} does not fit {}", text, x.type)
    counts = Counter(label for term in terms for label in term.labels)
    implicit = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    wanted = _labels(right if arrow else implicit, sum(map(str.isdigit, counts)))
    valid = len(set(wanted)) == len(wanted) and counts.keys() >= set(wanted)
    require(valid, "the result of {!r} repeats a letter, or has one that no operand has", equation)
    total, *others = map(_diagonals, terms)
    for index, term in enumerate(others):
        total = _contract(total, term, {*wanted, *(label for later in others[index + 1 :] for label in later.labels)})
    return _summed(total, wanted).ordered(wanted)


def _labels(text: str, hidden: int) -> list[str]:
    parts = _TERM.fullmatch(text)
    require(parts is not None, "{!r} is no term of an equation", text)
    before, ellipsis, after = parts.groups() if parts else ("", "", "")
    return [*before, *map(str, reversed(range(hidden if ellipsis else 0))), *after]


def _diagonals(term: _Term) -> _Term:
    """The term with each label once."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            own = [axis for axis, each in enumerate(term.labels) if each == label]
            rest = [axis for axis, each in enumerate(term.labels) if each != label]
            x, size = transpose(term.value, permutation=(*rest, *own)), term.size(label)
            for other in x.shape[len(rest) :]:
                same_size(size, other, "the axes {!r} of {} differ in size", label, term.value.type)
            flat = reshape(x, shape=(*x.shape[: len(rest)], dims.product([size] * count)))
            step = sum(dims.product([size] * power) for power in range(count))
            term = _Term(narrow(flat, len(rest), 0, size, step), [*(term.labels[axis] for axis in rest), label])
    return term


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    if not axes:
        return term
    return _Term(squeeze(reduce_sum(term.value, axes=axes), *axes), [label for label in term.labels if label in kept])


def _contract(a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(a, kept.union(b.labels)), _summed(b, kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    depth = broadcast_shapes(tuple(map(a.size, inner)), tuple(map(b.size, inner)))

    def matrices(term: _Term, first: list[str], second: list[str]) -> Value:
        outer, down, across = (
            depth if part is inner else tuple(map(term.size, part)) for part in (batch, first, second)
        )
        x = broadcast_to(term.ordered([*batch, *first, *second]), shape=(*outer, *down, *across))
        return reshape(x, shape=(*outer, dims.product(down), dims.product(across)))

    product = (matmul if inner else multiply)(matrices(a, rows, inner), matrices(b, inner, columns))
    shape = (*product.shape[:-2], *map(a.size, rows), *map(b.size, columns))
    return _Term(reshape(product, shape=shape), [*batch, *rows, *columns])
