"""Arithmetic on sizes gives what kernels give, at any depth, and exporters' chains of it still leave no kernel."""

import numpy as np
import pytest

import mindrt
from mindrt import ops
from tests.onnx.making import assert_same, model, run
from tests.onnx.test_edge_cases import backend, options  # noqa: F401  # fixtures

# ruff: noqa: F811  # a test's parameter names the imported fixture

CONSTANTS = """<
    int32 hash = {1103515245}, int32 thousand = {1000}, int32 zero32 = {0}, int32 page = {65536}, int32 three = {3},
    int64 golden = {6364136223846793005}, int64 prime = {1000003}, int64 zero = {0}, int64 one = {1},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1}, int64[1] end = {9223372036854775807},
    float half = {0.5}, float billion = {1e9}, float nought = {0}, float unit = {1}
>"""
SIZES = "shape = Shape(x)  a = Gather(shape, one)  a32 = Cast<to = 6>(a)"


def sized(steps):
    """A model of `a`, the size of an axis of an empty tensor, which can be huge at no cost."""
    return model(f"g (uint8[none, n] x) => (y) {CONSTANTS} {{ {SIZES}  {steps} }}")


def fed(steps):
    return model(f"g (int64 a) => (y) {CONSTANTS} {{ a32 = Cast<to = 6>(a)  {steps} }}")


def empty(size):
    return {"x": np.zeros((0, size), np.uint8)}


def test_a_product_wraps(options):
    assert_same(run(sized("p = Mul(a32, hash)  y = Mod(p, thousand)"), empty(7), **options), [np.int32(123)])


@pytest.mark.parametrize(
    "steps",
    [
        "y = Identity(a32)",
        "y = Cast<to = 7>(a32)",
        "y = Less(a32, zero32)",
        "y = Abs(a32)",
        "p = Mul(a32, three)  y = Div(p, three)",
        "p = Mul(a32, page)  y = Cast<to = 9>(p)",
        "p = Mul(a32, a32)  y = Max(p, a32)",
        "p = Mul(a32, hash)  q = Div(p, page)  y = Cast<to = 1>(q)",
        "p = Mul(a, golden)  y = Mod(p, prime)",
        "p = Mul(a, a)  q = Div(p, prime)  y = Neg(q)",
        "y = Div(a, a)",
        "p = Unsqueeze(a32, first)  q = Concat<axis = 0>(p, p, p)  y = ReduceProd(q)",
        "p = Cast<to = 3>(a)  y = Add(p, p)",
        "p = Cast<to = 13>(a)  y = Mul(p, p)",
        "p = Cast<to = 1>(a32)  q = Mul(p, half)  y = Cast<to = 7>(q)",
        "p = Mul(a32, hash)  q = Mod(p, thousand)  r = Cast<to = 7>(q)  s = Unsqueeze(r, first) y = ConstantOfShape(s)",
        "p = Mul(a32, three)  q = Mod(p, thousand)  y = Range(zero32, q, three)",
    ],
)
def test_a_size_behaves_as_a_number_that_is_fed(steps, options):
    by_size = mindrt.load(sized(steps), **options)
    by_number = mindrt.load(fed(steps), fuse=False, device_options={"native": False})
    for size in (0, 7, 65536, 2**30 + 5, 2**31, 2**31 + 8, 2**40 + 3):
        assert_same(by_size.run(empty(size)).values(), by_number.run({"a": np.array(size)}).values(), tolerance=0)


def test_a_float_size_that_does_not_fit_is_cast_as_the_host_casts(options):
    source = sized("p = Cast<to = 1>(a)  q = Mul(p, billion)  r = Cast<to = 6>(q)  y = Div(r, three)")
    with np.errstate(invalid="ignore"):
        expected = np.int32(int(np.float32(7e9).astype(np.int32)) / 3)
    assert_same(run(source, empty(7), **options), [expected])


def test_a_range_ends_where_its_float_bound_does():
    source = sized("p = Cast<to = 1>(a)  q = Range(nought, p, unit)  y = Size(q)")
    assert_same(run(source, empty(2**24 + 1)), [np.int64(2**24)])


def test_a_shape_made_in_int32_leaves_no_kernel_and_is_checked():
    source = model("""
    g (float[batch, length, 6] x) => (y) <int32[1] six = {6}, int32[1] two = {2}, int32[1] rest = {-1},
                                         int64[1] first = {0}, int64[1] second = {1}> {
        shape = Shape(x)  narrow = Cast<to = 6>(shape)
        b = Gather(narrow, first)  l = Gather(narrow, second)
        rows = Mul(b, l)  all = Mul(rows, six)  pairs = Div(all, two)
        unknown = Equal(pairs, rest)  chosen = Where(unknown, two, pairs)
        joined = Concat<axis = 0>(chosen, two)  wide = Cast<to = 7>(joined)  flat = Reshape(x, wide)
        again = Cast<to = 7>(narrow)  back = Reshape(flat, again)  y = Add(back, x)
    }""")
    compiled = mindrt.load(source)
    assert compiled.outputs["y"].shape == ("batch", "length", 6)
    assert compiled.explain().count(" on cpu") == 1
    assert_same(compiled.run({"x": np.ones((2, 3, 6), np.float32)}).values(), [np.full((2, 3, 6), 2, np.float32)])
    with pytest.raises(mindrt.InputError, match="computed from 2147483656, which does not fit int32"):
        compiled.run({"x": np.zeros((0, 2**31 + 8, 6), np.float32)})


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [(0, 2**31 - 1, 1), (-1, -(2**31), -1), (-1, 1 - 2**31, -1), (2**31 - 1, 0, -1), (-(2**31), 2**62, 2**31 - 1)],
)
def test_a_large_bound_is_no_infinity(start, stop, step, options):
    bounds = (
        f"<int64[1] start = {{{start}}}, int64[1] stop = {{{stop}}}, int64[1] step = {{{step}}}, int64[1] axis = {{1}}>"
    )
    source = model(f"g (uint8[none, n] x) => (y) {bounds} {{ y = Slice(x, start, stop, axis, step) }}")
    compiled = mindrt.load(source, **options)
    for size in (5, 2**31 + 8):
        assert_same(compiled.run(empty(size)).values(), [empty(size)["x"][:, start:stop:step]])


@pytest.mark.parametrize(("step", "times"), [(2**63 - 1, 1), (2**47, 1), (1000, 7)])
def test_a_step_that_is_never_taken_may_be_of_any_length(step, times, options):
    steps = " ".join(f"x{index + 1} = Slice(x{index}, first, end, first, step)" for index in range(times))
    constants = CONSTANTS.replace("<", f"<int64[1] step = {{{step}}},")
    source = model(f"g (float[rows, columns] x0) => (y) {constants} {{ {steps}  y = Neg(x{times}) }}")
    x = np.arange(140_000, dtype=np.float32).reshape(2, -1)
    assert_same(run(source, {"x0": x}, **options), [-x[:1]])


def test_a_traced_size_is_a_python_number(options):
    hashed = mindrt.jit(lambda x: x + x.shape[0] * 6364136223846793005**2 % 100, **options)
    shifted = mindrt.jit(lambda x: x + x.shape[0] * 20, **options)
    x = np.zeros(7, np.int8)
    assert_same([np.asarray(hashed(x))], [x + 7 * 6364136223846793005**2 % 100])
    assert_same([np.asarray(shifted(x[:6]))], [x[:6] + 120])
    with pytest.raises(mindrt.InputError, match="140 does not fit int8"):
        shifted(x)
    wrapped = mindrt.jit(lambda x: ops.asarray(x.shape[0], dtype=np.int32) * 1103515245 % 1000, **options)
    assert_same([np.asarray(wrapped(x))], [np.int32(123)])


def test_a_size_under_torch_compile_wraps_once_it_is_a_tensor():
    torch = pytest.importorskip("torch")

    def function(x):
        narrow = torch.full((), x.shape[0], dtype=torch.int32) * 1103515245
        return narrow % 1000, narrow.long(), torch.full((2,), x.shape[0]) * 6364136223846793005 // 7

    compiled = torch.compile(function, backend="mindrt", dynamic=True, options={"fallback": False})
    for size in (7, 11):
        torch.testing.assert_close(compiled(torch.zeros(size)), function(torch.zeros(size)), rtol=0, atol=0)


def chain(count, step):
    steps = "\n".join(step.format(this=index, next=index + 1) for index in range(count))
    return model(f"g (float[n] x0) => (x{count}) {CONSTANTS} {{ {steps} }}")


def test_many_slices_in_a_row(options):
    x = np.arange(500, dtype=np.float32)
    compiled = mindrt.load(chain(240, "x{next} = Slice(x{this}, second, last)"), **options)
    for size in (500, 7):
        assert_same(compiled.run({"x0": x[:size]}).values(), [x[:size][240:-240]])


def test_many_rolls_in_a_row(options):
    roll = """tail{this} = Slice(x{this}, second, end)  head{this} = Slice(x{this}, first, second)
        x{next} = Concat<axis = 0>(tail{this}, head{this})"""
    x = np.arange(7, dtype=np.float32)
    assert_same(run(chain(160, roll), {"x0": x}, **options), [np.roll(x, -160)])


def test_a_sum_of_many_inputs_each_with_a_size_of_its_own(options):
    names = [f"x{index}" for index in range(40)]
    declared = ", ".join(f"float[{name}_size] {name}" for name in names)
    compiled = mindrt.load(model(f"g ({declared}) => (y) {{ y = Sum({', '.join(names)}) }}"), **options)
    feeds = {name: np.ones(3 if index % 7 == 5 else 1, np.float32) for index, name in enumerate(names)}
    assert_same(compiled.run(feeds).values(), [np.full(3, 40, np.float32)])
    with pytest.raises(mindrt.InputError, match="cannot broadcast"):
        compiled.run({**feeds, "x39": np.ones(2, np.float32)})


def test_a_composite_reads_sizes_that_an_earlier_stretch_made(options):
    source = model("""g (uint8[n] x, bool[1] kept) => (found, y) <int64[1] first = {0}> {
        shape = Shape(x)  found = NonZero(kept)  y = ReduceMean(shape, first)
    }""")
    feeds = {"x": np.zeros(5, np.uint8), "kept": np.array([True])}
    assert_same(run(source, feeds, **options), [np.zeros((1, 1), np.int64), np.array([5])])
