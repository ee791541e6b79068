"""The demo ranks by meaning, and compiles nothing for a new length."""

import pytest


def test_the_demo_ranks_sentences(capsys):
    pytest.importorskip("tokenizers")
    from examples import demo

    demo.main("Where did the animal sleep?", "Taxes are due in April.", "The cat napped on the sofa all afternoon.")
    printed = capsys.readouterr().out
    assert printed.index("The cat") < printed.index("Taxes")
    assert printed.endswith("Compilations for these lengths: 0\n")
