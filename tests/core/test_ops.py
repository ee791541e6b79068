"""Every function of `mindrt.ops` gives what NumPy's of that name gives, at once and under `jit`."""

import warnings

import numpy as np
import pytest

import mindrt
from mindrt import ops
from mindrt.ops import elementwise

generator = np.random.default_rng(0)
SPECIAL = np.array([0.0, -0.0, 1, -1, 0.1, -2.5, 3.5, 8, 100, np.inf, -np.inf, np.nan], np.float32)
INTEGERS = np.array([0, 1, -1, 7, -7, 3, 100], np.int32)
BOOLS = np.array([True, False])
X = generator.normal(size=(3, 4, 5)).astype(np.float32)
M = np.array([[3, 0, 3, 1], [0, 2, 1, 3], [5, 0, 0, 1]])
WAYS = {"eager": lambda function: function, "jit": lambda f: mindrt.jit(f, device_options={"native": False})}
ways = pytest.mark.parametrize("way", WAYS)


def check(way, function, *arrays):
    """`function(namespace, *arrays)` is the same in `ops` and in NumPy."""
    with warnings.catch_warnings(action="ignore"):
        expected = function(np, *arrays)
    results = WAYS[way](lambda *tensors: function(ops, *tensors))(*map(mindrt.tensor, arrays))
    several = isinstance(expected, tuple | list)
    for result, right in zip(results if several else [results], expected if several else [expected], strict=True):
        np.testing.assert_allclose(result.numpy(), right, rtol=2e-5, atol=1e-6, strict=True)


NOT_IN_NUMPY = ["erf", "gelu", "relu", "sigmoid"]
UFUNCS = [name for name in elementwise.__all__ if isinstance(getattr(np, name, None), np.ufunc)]


@ways
@pytest.mark.parametrize("name", UFUNCS)
def test_elementwise(way, name):
    samples = [INTEGERS, BOOLS] if "bitwise" in name else [SPECIAL, INTEGERS]
    # NumPy has no shift of bools that gives bools, and its reciprocal of an integer is an integer.
    for sample in samples[: 1 if "shift" in name or name == "reciprocal" else 2]:
        operands = [sample] if getattr(np, name).nin == 1 else [sample[:, None], sample]
        if name == "pow" and sample is INTEGERS:
            operands[1] = np.array([0, 1, 3], np.int32)
        if name in ("signbit", "copysign") and sample is SPECIAL:
            operands[-1] = sample[:-1]  # The sign of a NaN means nothing.
        check(way, lambda xp, *xs: getattr(xp, name)(*xs), *operands)


@pytest.mark.parametrize("name", NOT_IN_NUMPY)
def test_activations(name):
    torch = pytest.importorskip("torch")
    np.testing.assert_allclose(getattr(ops, name)(X), getattr(torch.ops.aten, name)(torch.from_numpy(X)), atol=1e-6)


def test_softmax():
    torch = pytest.importorskip("torch")
    for name in ("softmax", "log_softmax"):
        np.testing.assert_allclose(
            getattr(ops, name)(X, axis=1), getattr(torch, name)(torch.from_numpy(X), 1), atol=1e-6
        )


CASES = [
    (lambda xp, x, m: (x + 1, 2.5 * x, x / 3, m / 2, m * 0.5, 7 // (m + 1), 2**m, -m % 3, abs(-x), ~m, m << 2), X, M),
    (lambda xp, x, m: (x[0] > 0, m >= 1, m == 3, m != 3.0, (m > 1) & (m < 5), (m > 1) + (m > 2), (m > 1) * 2), X, M),
    (
        lambda xp, a, b: (a + b, a * np.float64(2), xp.astype(a, xp.uint8) + xp.astype(b, xp.int8)),
        X[0, :, :3].T ** 2,
        M,
    ),
    (lambda xp, x: (xp.where(x > 0, x, 0), xp.where(x > 0, 1.0, 2), xp.clip(x, -1, 0.5), xp.clip(x, max=0)), X),
    (lambda xp, x: (xp.round(x), xp.trunc(x), x.astype("float16") * 0.5), SPECIAL),
    (lambda xp, x: (xp.sum(x), xp.prod(x, axis=0), xp.max(x, axis=(0, -1)), xp.min(x, axis=1, keepdims=True)), X),
    (lambda xp, x: (xp.mean(x, axis=-1), xp.var(x, axis=0), xp.std(x, correction=1), x.sum(1), x.mean()), X),
    (lambda xp, m: (xp.sum(m > 0), xp.mean(m), xp.all(m, axis=0), xp.any(m), xp.count_nonzero(m, axis=1)), M),
    (lambda xp, m: (xp.argmax(m), xp.argmin(m, axis=1), xp.argmax(m, axis=0, keepdims=True)), M),
    (lambda xp, m: (xp.cumulative_sum(m, axis=1), xp.cumulative_prod(m[0], include_initial=True)), M),
    (lambda xp, m: (xp.sort(m), xp.sort(m, axis=0), xp.argsort(m, stable=True)), M),
    (lambda xp, m: (*xp.nonzero(m), *xp.unique_all(m), *xp.unique_counts(m), *xp.unique_inverse(m)), M),
    (lambda xp, m: (xp.sort(xp.unique_values(m)), *xp.unique_all(m[:0]), *xp.nonzero(m * 0)), M),
    (lambda xp, x: (x @ x.mT, x[0] @ x[0, 0], x[0, 0] @ x[0, 0], xp.matmul(x[0, :, 0], x), xp.vecdot(x, x[0])), X),
    (lambda xp, x: (xp.tensordot(x, x[0]), xp.tensordot(x, x, axes=((0, 2), (0, 2))), xp.tensordot(x, x, axes=0)), X),
    (lambda xp, x: (xp.reshape(x, (-1, 10)), x.reshape(60), x.T, xp.permute_dims(x, (1, -1, 0))), X),
    (lambda xp, x: (xp.moveaxis(x, (0, 1), (-1, 0)), xp.squeeze(xp.expand_dims(x, axis=-2), axis=2)), X),
    (lambda xp, x: (xp.flip(x), xp.flip(x, axis=1), xp.roll(x, 7), xp.roll(x, (1, -2), axis=(0, 2))), X),
    (lambda xp, x: (xp.concat([x, x[:, :1]], axis=1), xp.concat([x, x], axis=None), xp.stack([x, -x], axis=-1)), X),
    (lambda xp, m: (xp.tile(m, (2, 1, 2)), xp.tile(m, (3,)), xp.repeat(m, 2), xp.repeat(m, 3, axis=0)), M),
    (lambda xp, m: (xp.broadcast_to(m, (2, *m.shape)), *xp.broadcast_arrays(m[0], m[:, :1])), M),
    (lambda xp, m: (xp.tril(m), xp.triu(m, k=1), xp.eye(m.shape[0], 4, k=-1), xp.asarray([1, 2]) + m[0, 0]), M),
    (lambda xp, m: (xp.zeros(m.shape), xp.ones(2, dtype=xp.int8), xp.full((1, 2), 7), xp.full_like(m, 2)), M),
    (lambda xp, m: (xp.zeros_like(m), xp.ones_like(m, dtype=xp.bool), xp.linspace(0, 1, m.shape[1])), M),
    (lambda xp, m: (xp.arange(m.shape[1]), xp.arange(9, 0, -4), xp.arange(0, 1, 0.3), xp.arange(3, 1)), M),
    (
        lambda xp, x, m: (xp.take(x, m[0], axis=2), xp.take(x, m), xp.take_along_axis(x[..., 0], m[:1, :2], axis=1)),
        X,
        M,
    ),
    (lambda xp, x: (x[1], x[-1, 2], x[..., 0], x[None, :, None, 1], x[::-1, 1:99, -2::-2], x[2:1], x[()]), X),
    (lambda xp, x: (x[x > 0], x[x[..., 0] > 0], x[:, x[0] > 0], x[[0, 2]], x[np.int64(1)], x[[]]), X),
    (lambda xp, x, m: (x[:, m[0], m[1]], x[[0, 1], :, [1, 2]], x[0, :, m[2] - 1], x[m[0, 3]], x[:, m[:2], -1]), X, M),
    (lambda xp, x, m: (x[: m[0, 3]], xp.zeros((m[0, 0], 2))), X, M),
]


@ways
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_functions(way, case):
    check(way, *case)


def test_unstack_and_iteration():
    assert [row.tolist() for row in ops.unstack(M, axis=1)] == M.T.tolist()
    assert [row.tolist() for row in mindrt.tensor(M)] == M.tolist()


def test_bfloat16_mixes_like_float16():
    x = mindrt.tensor([1.5], dtype=ops.bfloat16)
    assert [(x * other).dtype for other in (2, 0.5, np.float16(1), np.float64(1))] == [
        ops.bfloat16,
        ops.bfloat16,
        ops.float32,
        ops.float64,
    ]


ERRORS = [
    (lambda x: x + x[:, :2], "add.*cannot broadcast"),
    (lambda x: x @ x, "cannot multiply"),
    (lambda x: x[3], "index 3 is out of range"),
    (lambda x: x[[0, 3]], "index 3 is out of range"),
    (lambda x: x[0, 0, 0], "too few axes"),
    (lambda x: x[0.5], "indices must be integers"),
    (lambda x: x.sum(2), "axis 2 is out of range"),
    (lambda x: x.reshape(5, -1), "cannot reshape"),
    (lambda x: x[:0].max(), "no elements"),
    (lambda x: x.astype("int8") + 1000, "1000 does not fit int8"),
    (lambda x: x.astype("complex64"), "complex64"),
    (lambda x: x + "one", "str"),
    (lambda x: (x * 1.0) & 1, "expected integers or bools"),
]


@ways
@pytest.mark.parametrize(("function", "message"), ERRORS)
def test_errors(way, function, message):
    with pytest.raises(mindrt.InputError, match=message):
        WAYS[way](function)(mindrt.tensor(M))
