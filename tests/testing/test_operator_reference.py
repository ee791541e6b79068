"""Every operator says what it computes, to `help()` and in the manual."""

import pydoc

from mindrt.backend import operators as op
from tests.testing import operator_reference


def test_the_page_is_current():
    advice = "run `python -m tests.testing.operator_reference`"
    assert operator_reference.PAGE.read_text() == operator_reference.page(), advice


def test_each_operator_has_a_text_of_its_own():
    texts = [each.__doc__.partition("\n\n")[2] for each in operator_reference.OPERATORS]
    assert all(texts) and len(set(texts)) == len(texts)


def test_help_shows_it():
    assert "take(x, indices, *, axis)" in pydoc.render_doc(op.take)
    assert "halves to the even one" in pydoc.render_doc(op.rint)
