"""Leaving padding out, and computing only the rows that are read, give what the plain run gives."""

from dataclasses import replace

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Builder, Origin, Symbol, ValueType, at, dtypes, prune, verify
from mindrt_graphkernel.passes import before_selection
from tests.graphkernel.harness import SUPPORT, AnyDevice, context_for, counts
from tests.graphkernel.padded_graphs import FLOAT, WIDTH, Maker, random_example, random_feeds

PACKING = AnyDevice(replace(SUPPORT, anchors={*SUPPORT.anchors, op.packed_attention}))
NUMPY = {"device_options": {"native": False}}


def rewritten(graph, **options):
    context = replace(context_for(PACKING, **options), outermost=True)
    for each in before_selection():
        graph = each.run(graph, context)
        verify(graph)
    return graph


def plainly(graph):
    """Each node as it stands, on NumPy."""
    return mindrt.load(graph, fuse=False, **NUMPY)


def assert_as_plain(model, plain, feeds, zeroed=()):
    """`zeroed` says for each output whether it is zero where the mask is."""
    pairs = zip(model.run(feeds).values(), plain.run(feeds).values(), strict=True)
    for place, (found, expected) in enumerate(pairs):
        if place < len(zeroed) and zeroed[place]:
            assert not found[feeds["mask"] == 0].any()
            expected = np.where(feeds["mask"][..., None] != 0, expected, 0)
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)


def check_example(seed, *, is_asked, native=False):
    example = random_example(seed, has_positions=is_asked)
    options = {"skip_padding": "mask"} if is_asked else {}
    model = mindrt.load(example.graph, **options) if native else plainly(rewritten(example.graph, **options))
    plain, random = plainly(example.graph), np.random.default_rng(seed)
    for _ in range(4):
        assert_as_plain(model, plain, random_feeds(random, example.graph, longest=16), example.has_positions)
    if example.needs_no_padding:
        (note,) = model.report().padding
        packed, total = (int(word) for word in note.split() if word.isdigit() and word != "0")
        assert note.startswith("left out of") and packed == total


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, is_asked):
    check_example(seed, is_asked=is_asked)


@pytest.mark.slow
@pytest.mark.parametrize("is_asked", [False, True])
def test_many_random_graphs(is_asked):
    for seed in range(12, 200):
        check_example(seed, is_asked=is_asked)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_in_native_code(seed):
    check_example(seed, is_asked=bool(seed % 2), native=True)


def graph_of(*steps, ids=False):
    """These steps of a `Maker` in turn, each under its own name."""
    shape = Symbol("batch"), Symbol("length")
    with Builder() as builder:
        x = builder.input(ValueType(dtypes.INT64, shape) if ids else ValueType(FLOAT, (*shape, WIDTH)), "x")
        maker = Maker(np.random.default_rng(0), builder.input(ValueType(dtypes.INT64, shape), "mask"))
        x = op.take(maker.weight(10, WIDTH), x, axis=0) if ids else x
        for step in steps:
            with at(Origin("Step", step.__name__)):
                x = step(maker, x)
    return prune(builder.finish([x]))


def attention_under(fill):
    def attention(maker, x):
        return maker._attend(x, op.multiply(op.subtract(1, maker.floats(1, 2)), fill))

    return attention


def first_token(maker, x):
    return op.pick(x, 1, 0)


ENCODER = (Maker.linear, attention_under(-1e9), Maker.linear)
CLASSIFIER = (*ENCODER, first_token)


def ragged(*lengths, length=6):
    x = np.random.default_rng(0).standard_normal((len(lengths), length, WIDTH), np.float32)
    return {"x": x, "mask": (np.arange(length) < np.array(lengths).reshape(-1, 1)).astype(np.int64)}


def test_the_last_layer_computes_only_the_row_that_is_read():
    graph = rewritten(graph_of(*CLASSIFIER))
    rows = [str(node.output.shape[:2]) for node in graph.nodes if node.operator is op.matmul]
    assert sorted(rows) == ["(1, tokens)", "(1, tokens)", "(batch, 1)", "(batch, 1)"]


def test_a_row_with_a_second_reader_is_not_computed_twice():
    def both(maker, x):
        return op.add(op.pick(x, 1, 0), op.pick(x, 1, 1))

    assert counts(rewritten(graph_of(Maker.linear, both)))["matmul"] == 1


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (ENCODER, {}, ["computed in 3 products, since an output has a result for every position. skip_padding='mask'"]),
        (
            (Maker.linear, Maker.convolution, Maker.linear),
            {"skip_padding": "mask"},
            ["left out of 1 of 3 products", "computed in 2 products, since Step node 'convolution' mixes positions"],
        ),
        (
            (Maker.linear, Maker.centred, attention_under(-1e9), Maker.masked_mean),
            {},
            ["left out of 1 of 2 products", "computed in 1 product, since Step node 'centred' mixes positions"],
        ),
        (
            (attention_under(-1e4), Maker.masked_mean),
            {},
            ["computed in 1 product, since Step node 'attention' lowers padded keys by only 10000"],
        ),
        ((attention_under(-1e4), Maker.masked_mean), {"skip_padding": "mask"}, ["left out of 1 of 1 products"]),
    ],
)
def test_explain_names_the_node_where_rows_mix(steps, options, expected):
    lines = [
        it for it in plainly(rewritten(graph_of(*steps), **options)).explain().splitlines() if it.startswith("padding")
    ]
    assert len(lines) == len(expected)
    assert all(line.startswith(f"padding: {start}") for line, start in zip(lines, expected, strict=True))


def test_an_axis_that_has_the_fixed_length_by_chance_is_not_zeroed():
    with Builder() as builder:
        x = builder.input(ValueType(FLOAT, (2, 6, WIDTH)), "x")
        maker = Maker(np.random.default_rng(0), builder.input(ValueType(dtypes.INT64, (2, 6)), "mask"))
        halving = op.Geometry(strides=(2,), dilations=(1,), before=(0,), after=(0,))
        channels = op.convolution(op.matrix_transpose(x), maker.weight(6, WIDTH, 2), **halving)
        classes = op.matmul(first_token(maker, x), maker.weight(WIDTH, 6))
        graph = builder.finish([x, op.reduce_max(channels, axes=(2,)), classes])
    assert_as_plain(mindrt.load(graph, skip_padding="mask", **NUMPY), plainly(graph), ragged(1, 3), [True])


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)])
def test_an_output_with_one_axis_of_all_tokens_is_zeroed_only_if_their_order_is_known(order):
    def flatten(maker, x):
        return op.reshape(op.transpose(x, permutation=order), shape=(maker.batch * maker.length, WIDTH))

    graph, feeds = graph_of(Maker.linear, flatten, Maker.linear), ragged(2, 5, 3)
    expected = plainly(graph).run(feeds)["output_0"]
    if order == (0, 1, 2):
        expected *= feeds["mask"].reshape(-1, 1)
    found = plainly(rewritten(graph, skip_padding="mask")).run(feeds)["output_0"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_row_that_the_data_chooses_is_read_once_it_is_known():
    def counted_row(maker, x):
        return op.narrow(x, 1, op.nonzero(op.pick(maker.mask, 0, 0)).shape[0], 1)

    graph = graph_of(Maker.linear, counted_row)
    assert_as_plain(plainly(rewritten(graph)), plainly(graph), ragged(2, 3))


def test_a_state_may_carry_a_cache_that_has_the_axes_of_the_mask():
    shape = Symbol("batch"), Symbol("length")
    with Builder() as builder:
        x = builder.input(ValueType(FLOAT, (*shape, WIDTH)), "x")
        past = builder.input(ValueType(FLOAT, (*shape, Symbol("known"))), "past")
        maker = Maker(np.random.default_rng(0), builder.input(ValueType(dtypes.INT64, shape), "mask"))
        graph = builder.finish([maker.masked_mean(maker.linear(x)), op.concat(past, x, axis=2)])
    model, feeds = mindrt.load(graph), ragged(2, 3)
    assert model.report().padding[0].startswith("left out") and model.signature.caches
    state = model.new_state({"past": "output_1"}, {"past": feeds["x"]})
    mean, present = plainly(graph).run({**feeds, "past": feeds["x"]}).values()
    np.testing.assert_allclose(model.run(feeds, state=state)["output_0"], mean, atol=1e-5)
    np.testing.assert_array_equal(state["past"], present)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
def test_a_nan_that_is_fed_in_the_padding_spreads_as_before(order):
    shape = Symbol("batch"), Symbol("length"), WIDTH
    with Builder() as builder:
        x = builder.input(ValueType(FLOAT, tuple(shape[axis] for axis in order)), "x")
        maker = Maker(np.random.default_rng(0), builder.input(ValueType(dtypes.INT64, shape[:2]), "mask"))
        graph = builder.finish([maker.masked_mean(maker.linear(op.transpose(x, permutation=order)))])
    feeds = ragged(2, 3, 4)
    feeds["x"][1, 5, 0] = np.nan
    feeds["x"] = feeds["x"].transpose(order)
    model = plainly(rewritten(graph))
    assert model.report().padding[0].startswith("left out")
    assert np.isnan(model.run(feeds)["output_0"]).any(axis=(1, 2)).tolist() == [False, True, False]


def test_a_huge_number_in_the_padding_outweighs_a_finite_mask_as_before():
    graph, feeds = graph_of(*CLASSIFIER), ragged(2, 3)
    feeds["x"][1, 4:] = [[1e12], [-1e12]]
    assert abs(plainly(graph).run(feeds)["output_0"][1]).max() > 1e6
    assert_as_plain(plainly(rewritten(graph)), plainly(graph), feeds)


def test_a_bad_index_in_the_padding_fails_unless_results_are_not_wanted_there():
    graph = graph_of(*CLASSIFIER, ids=True)
    feeds = {"x": np.array([[1, 2, 99]]), "mask": np.array([[1, 1, 0]])}
    with pytest.raises(mindrt.InputError, match="99"):
        plainly(rewritten(graph)).run(feeds)
    found = plainly(rewritten(graph, skip_padding="mask")).run(feeds)["output_0"]
    np.testing.assert_allclose(found, plainly(graph).run({**feeds, "x": np.array([[1, 2, 3]])})["output_0"], atol=1e-5)


@pytest.mark.parametrize("options", [NUMPY, {"fuse": False, **NUMPY}])
def test_a_device_without_the_kernels_gives_the_same_zeros(options):
    graph = graph_of(*ENCODER)
    model = mindrt.load(graph, skip_padding="mask", **options)
    assert_as_plain(model, plainly(graph), ragged(6, 0, 2), [True])
    assert "padding: computed, and then set to zero, since" in model.explain()
    assert "padding" not in mindrt.load(graph_of(*CLASSIFIER), **options).explain()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("masks", "names 'masks', but the model's inputs are 'x', 'mask'"),
        ("x", "input 'x' is float32"),
        (True, "not True"),
    ],
)
def test_a_name_that_is_no_mask_is_refused(name, message):
    with pytest.raises(mindrt.InputError, match=message):
        mindrt.load(graph_of(*ENCODER), skip_padding=name, **NUMPY)


@pytest.fixture(scope="module")
def encoder():
    graph = graph_of(*ENCODER)
    return mindrt.load(graph, skip_padding="mask"), plainly(graph)


def test_no_mask_compiles_anything(encoder):
    model, plain = encoder
    assert "native packed_attention" in model.explain()
    compiles = model.stats().compiles
    for feeds in (
        ragged(6, 2, 0),
        ragged(0, 0),
        ragged(6),
        ragged(),
        ragged(0, length=0),
        ragged(1, 140, 33, length=150),
    ):
        for _ in range(3):
            assert_as_plain(model, plain, feeds, [True])
    assert model.stats().compiles == compiles


def test_a_repeated_count_of_tokens_needs_no_actors(encoder, monkeypatch):
    model, plain = encoder
    expected = plain.run(ragged(3, 4))["output_0"] * ragged(3, 4)["mask"][..., None]
    model.run(ragged(5, 2))
    monkeypatch.setattr(type(model), "_serve", None)
    np.testing.assert_allclose(model.run(ragged(3, 4))["output_0"], expected, atol=1e-5)


def test_a_mask_that_does_not_fit_is_named(encoder):
    for _ in range(3):
        with pytest.raises(mindrt.InputError, match="input 'mask' is int64"):
            encoder[0].run({**ragged(3, 4), "mask": np.array([[1, 0]])})
