"""Native attention on packed sentences, against its decomposition on NumPy."""

import numpy as np
import pytest

from mindrt import operators as op
from tests.cpu.guarded import compare, load_both

KEYS = "float32[1, 2, t, 9]", "float32[1, 2, t, 19]", "int64[s]", "float32[b, 1, 1, k]"
LENGTHS = [(), (0,), (1,), (3, 0, 2), (7, 40, 0, 17), (133, 1, 270), (5000, 2)]


def load(packs_queries):
    def attend(query, key, value, starts, mask):
        settings = {
            "length": mask.shape[3],
            "packs_queries": packs_queries,
            "causal_offset": 0 if packs_queries else None,
        }
        return op.packed_attention(query, key, value, starts, mask, scale=0.3, **settings)

    return load_both(
        attend, f"float32[{'1, 4, t' if packs_queries else 'b, 4, q'}, 9]", *KEYS, kernel="packed_attention"
    )


def draw(lengths, queries=None):
    random, tokens = np.random.default_rng(0), sum(lengths)
    query = (1, 4, tokens, 9) if queries is None else (len(lengths), 4, queries, 9)
    shapes = query, (1, 2, tokens, 9), (1, 2, tokens, 19), (len(lengths), 1, 1, max(lengths, default=0) + 1)
    *operands, mask = (random.standard_normal(shape, np.float32) for shape in shapes)
    return [*operands, np.cumsum([0, *lengths]), mask]


def test_causal_grouped_heads_and_bounds_that_make_no_sense():
    _, native, plain = load(packs_queries=True)
    for lengths in LENGTHS[:-1]:
        compare(native, plain, draw(lengths))
    for lengths, starts in (((2, 3), [-9, 2**62, 1]), ((30, 20), [2**40, -(2**63), 2**63 - 1])):
        *operands, _, mask = draw(lengths)
        results = native.run(dict(zip(native.inputs, [*operands, np.array(starts), mask], strict=True)))
        assert results["output_0"].shape == (1, 4, sum(lengths), 19)


@pytest.mark.slow
def test_queries_that_are_not_packed():
    _, native, plain = load(packs_queries=False)
    for lengths in LENGTHS:
        for queries in (0, 1, 20):
            compare(native, plain, draw(lengths, queries))
