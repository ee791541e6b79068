"""Native attention against its decomposition on NumPy, for many queries and for few."""

import numpy as np
import pytest

from mindrt import operators as op
from tests.cpu.guarded import WIDTHS, check, load_both

SIZES = {"b": (0, 1, 2), "q": (0, 1, 2, 5, 17, 40), "k": (0, 1, 7, 133, 530)}


def operands(dtype="float32", heads=2, key_heads=2, size=16, value_size=16):
    return f"{dtype}[b, {heads}, q, {size}]", *(f"{dtype}[b, {key_heads}, k, {it}]" for it in (size, value_size))


@pytest.mark.parametrize("tiles", WIDTHS)
def test_causal_grouped_heads_of_odd_sizes(tiles):
    def causal(query, key, value):
        return op.attention(query, key, value, scale=0.3, causal_offset=key.shape[2] - query.shape[2])

    check(causal, *operands(heads=6, size=11, value_size=19), sizes=SIZES, tiles=tiles, kernel="native attention")


@pytest.mark.parametrize(("mask", "zeroed"), [("float32[b, 1, 1, k]", False), ("bool[2, q, k]", True)])
def test_masks_that_hide_whole_rows(mask, zeroed):
    def hide(query, key, value, mask):
        mask[:1] = False if mask.dtype == bool else -np.inf
        return query, key, value, mask

    def masked(*inputs):
        return op.attention(*inputs, scale=0.25, zero_masked_rows=zeroed)

    check(masked, *operands(), mask, sizes=SIZES, adjust=hide, examples=40)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, False])
def test_blocks_that_a_mask_hides_are_skipped(hidden):
    def banded(query, key, value, mask):
        rows, columns = np.indices(mask.shape)
        return query, key, value, np.where(abs(columns - 10 * rows) < 60, mask, hidden).astype(mask.dtype)

    types = *operands(), f"{'bool' if hidden is False else 'float32'}[q, k]"
    check(lambda *inputs: op.attention(*inputs, scale=0.25), *types, sizes=SIZES, adjust=banded)

    _, native, _ = load_both(lambda *inputs: op.attention(*inputs, scale=0.25), *types)
    query, key = np.ones((1, 2, 20, 16), np.float32), np.ones((1, 2, 600, 16), np.float32)
    key[:, :, 400:] = np.nan
    feeds = banded(query, key, key, np.ones((20, 600), type(hidden) if hidden is False else np.float32))
    np.testing.assert_allclose(native.run(dict(zip(native.inputs, feeds, strict=True)))["output_0"], 1, rtol=1e-6)


def test_heads_are_read_and_written_through_strides():
    def heads_last(query, key, value):
        query, key, value = (op.move_axis(x, 2, 1) for x in (query, key, value))
        return op.move_axis(op.attention(query, key, value, scale=1.0), 1, 2)

    check(heads_last, "float32[b, q, 3, 32]", "float32[b, k, 3, 32]", "float32[b, k, 3, 32]", sizes=SIZES)


def test_transposed_keys():
    def transposed(query, key, value):
        return op.attention(query, op.matrix_transpose(key), value, scale=0.5)

    check(transposed, "float32[b, 1, q, 9]", "float32[b, 1, 9, k]", "float32[b, 1, k, 9]", sizes=SIZES)


def test_16_bit_floats():
    check(lambda *inputs: op.attention(*inputs, scale=0.25), *operands("float16"), sizes=SIZES)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -3.0, False])
def test_a_band_with_padding(hidden):
    """The first sequence starts with padding, so some of its rows are wholly hidden."""

    def sliding(query, key, value, inside, outside, starts, ends):
        inside[:1, ..., :5] = hidden
        own = np.arange(len(ends)).reshape(-1, 1) * 20
        return query, key, value, inside, np.full_like(outside, hidden), own - 150, own + 1

    dtype = "bool" if hidden is False else "float32"
    types = *operands(heads=4), f"{dtype}[b, 1, 1, k]", f"{dtype}[k]", "int64[q, 1]", "int64[q, 1]"
    check(lambda *inputs: op.banded_attention(*inputs, scale=0.25), *types, sizes=SIZES, adjust=sliding, examples=40)


def test_no_heads():
    check(lambda x: op.attention(x, x, x, scale=0.25), "float32[b, h, q, 4]", sizes={**SIZES, "h": (0, 1)}, examples=8)
