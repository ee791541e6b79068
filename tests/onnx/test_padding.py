"""`skip_padding` on ONNX files, with the other options and through every door."""

import pickle

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mindrt
from benchmarks import zoo
from mindrt.cli import main
from mindrt.compat import onnxruntime as stand_in
from mindrt.compat.onnxruntime import loading
from tests.graphkernel.padded_graphs import random_mask
from tests.onnx.making import model, peer

MASK = "attention_mask"
WIDTH = 64
PLAIN_MASK = "keys = Unsqueeze(real, two_axes)"
GATHERED_MASK = """
    sizes = Shape(x)  batch = Gather(sizes, zero)  length = Gather(sizes, one)
    sentences = Range(zero, batch, one)  positions = Range(zero, length, one)
    own = Shape(real)  stride = Gather(own, one)  firsts = Mul(sentences, stride)
    starts = Unsqueeze(firsts, three_axes)  places = Add(starts, positions)
    flat = Reshape(real, rest)  keys = Gather(flat, places)
"""
COUNTED_MASK = """
    sizes = Shape(x)  length = Gather(sizes, one)  positions = Range(zero, length, one)
    counts = ReduceSum(attention_mask, one_axis)  ends = Unsqueeze(counts, two_axes)  keys = Less(positions, ends)
"""


def encoder(mask=PLAIN_MASK, sizes=("batch, length", "batch, length")):
    source = model(
        f"""g (float[{sizes[0]}, {WIDTH}] x, int64[{sizes[1]}] attention_mask) => (float[?, ?, {WIDTH}] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] rest = {{-1}}, int64[1] one_axis = {{1}},
         int64[2] two_axes = {{1, 2}}, int64[3] three_axes = {{1, 2, 3}}> {{
            real = Cast<to = 9>(attention_mask)
            {mask}
            rows = MatMul(x, w)
            attended = Attention<q_num_heads = 2, kv_num_heads = 2>(rows, rows, rows, keys)
            y = MatMul(attended, w)
        }}""",
        opset=23,
    )
    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 12
    source.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return source


def feeds_for(seed):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((7, 21, WIDTH), np.float32), MASK: random_mask(random, 7, 21)}


def assert_skips(run, source, tolerance=1e-5):
    plain = mindrt.load(source, fuse=False, device_options={"native": False})
    for feeds in map(feeds_for, range(3)):
        found, is_real = run(feeds), feeds[MASK] != 0
        assert not found[~is_real].any()
        assert zoo.error(found[is_real], plain.run(feeds)["y"][is_real]) < tolerance


def assert_is_packed(loaded, source, tolerance=1e-5):
    assert loaded.report().padding == (f"left out of 2 of 2 products, where input {MASK!r} is 0",)
    assert_skips(lambda feeds: loaded.run(feeds)["y"], source, tolerance)


@pytest.mark.parametrize("mask", [PLAIN_MASK, GATHERED_MASK], ids=["plain", "gathered"])
def test_inputs_whose_sizes_have_other_names_or_none(mask):
    source = encoder(mask, ("?, ?", "sentences, tokens"))
    assert_is_packed(mindrt.load(source, skip_padding=MASK), source)


@pytest.mark.slow
def test_a_mask_that_is_only_counted():
    assert_is_packed(mindrt.load(encoder(COUNTED_MASK), skip_padding=MASK), encoder(COUNTED_MASK))


def test_a_mask_that_covers_a_past_is_not_taken_for_the_new_tokens():
    source = model(
        """g (float[b, length] x, float[b, past] before, float[b, total] attention_mask) => (float[?, ?] y) {
            all = Concat<axis = 1>(before, x)
            kept = Mul(all, attention_mask)
            total = ReduceSum(kept)
            y = Add(x, total)
        }"""
    )
    feeds = {"x": np.ones((1, 1), np.float32), "before": np.ones((1, 2), np.float32), MASK: np.float32([[0, 1, 1]])}
    loaded = mindrt.load(source, skip_padding=MASK, device_options={"native": False})
    assert loaded.run(feeds)["y"] == peer(source, feeds)[0] == 3


def test_a_branch_that_pools_to_the_fixed_length_by_chance_is_not_zeroed():
    source = model(
        """g (float[b, 3, 3] x, float[b, 3] attention_mask, bool pools) => (float[?, ?] y) {
            y = If(pools) <
                then_branch = yes () => (float[?, ?] sum) { sum = Einsum<equation = "bl,blw->bw">(attention_mask, x) },
                else_branch = no () => (float[?, ?] all) { all = Einsum<equation = "blw->bw">(x) }>
        }"""
    )
    feeds = {"x": np.ones((1, 3, 3), np.float32), MASK: np.float32([[1, 1, 0]]), "pools": np.array(True)}
    loaded = mindrt.load(source, skip_padding=MASK, device_options={"native": False})
    assert loaded.run(feeds)["y"].tolist() == [[2, 2, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_with_precision(precision):
    loaded = mindrt.load(encoder(), skip_padding=MASK, precision=precision)
    if precision == "int8":
        assert loaded.explain().count("computes in int8") == 2
    assert_is_packed(loaded, encoder(), tolerance=0.05)


def test_each_kernel_with_an_actor_of_its_own():
    assert_is_packed(mindrt.load(encoder(), skip_padding=MASK, strategy="per-kernel"), encoder())


def test_a_compiled_folder_keeps_it_apart_from_the_plain_program(tmp_path):
    onnx.save(encoder(), file := tmp_path / "model.onnx")
    result = CliRunner().invoke(main, ["compile", str(file), "--cache", str(tmp_path / "c"), "--skip-padding", MASK])
    assert result.exit_code == 0, result.output
    opened = mindrt.load(file, cache=tmp_path / "c", skip_padding=MASK)
    assert opened.report().from_cache
    assert_is_packed(opened, encoder())
    assert_is_packed(pickle.loads(pickle.dumps(opened)), encoder())
    assert not mindrt.load(file, cache=tmp_path / "c").report().from_cache


def test_install_gives_it_to_the_sessions_that_have_the_input(monkeypatch):
    monkeypatch.setattr(loading, "_installed", {})
    loading.set_options({"skip_padding": MASK})
    session = stand_in.InferenceSession(encoder().SerializeToString())
    assert_skips(lambda feeds: session.run(None, feeds)[0], encoder())
    other = stand_in.InferenceSession(model("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString())
    assert other.run(None, {"x": np.ones(1, np.float32)})[0] == -1
