"""Real exports are captured whole. At full size the double only counts; a small decoder checks the values."""

import re

import numpy as np
import pytest

import mindrt
from benchmarks import zoo
from mindrt_torch_cuda.sequence import StepSequence

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def decoders():
    """Imported before the double stands in for parts of Torch."""
    pytest.importorskip("transformers")
    return pytest.importorskip("benchmarks.gpu_decoder")


@pytest.fixture(scope="module")
def small_decoder(decoders):
    """Its file, a text, and the logits of that."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    module = decoders.build(**sizes, num_hidden_layers=2, vocab_size=50, initializer_range=0.2)
    tokens = np.random.default_rng(0).integers(0, 50, (1, 20))
    return decoders.export(module), tokens, decoders.whole_pass(module, tokens)


def load_to_count(double, name, precision="float16"):
    double.computes = False
    return mindrt.load(zoo.path(name), device="cuda", precision=precision, fallback=False)


def work_of(double, call):
    """The replays, the launches outside graphs, and the generated kernels that Python has called."""
    double.counts.clear()
    double.grids.clear()
    call()
    return double.counts["replays"], double.counts["launches"], len(double.grids)


@pytest.mark.parametrize(
    ("name", "shapes", "reach"),
    [
        ("minilm", [(3, 37), (3, 40), (3, 33)], "a range of shapes"),
        ("resnet50", [(2, 64, 64)] * 3, "one shape"),
        ("whisper", [(1, 19), (1, 20), (1, 17)], "a range of shapes at one batch"),
    ],
)
def test_a_run_is_one_replay(double, name, shapes, reach):
    model = load_to_count(double, name, None if name == "whisper" else "float16")
    *earlier, last = (zoo.feeds(name, *shape) for shape in shapes)
    for feeds in earlier:
        model.run(feeds)
    # Each feed is uploaded and copied in, each result is copied out, and the table of sizes may be copied.
    replays, launches, generated = work_of(double, lambda: model.run(last))
    assert (replays, generated) == (1, 0)
    assert launches <= 2 * len(model.inputs) + len(model.outputs) + 1
    assert model.stats().captures == 1
    assert re.findall(r"\d+ captured, each for ([\w ]*\w)", model.explain()) == [reach]


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), None), ((7, 5), "float16")], ids=["sm_90", "sm_75"])
def test_two_hundred_tokens_of_smollm2_take_few_captures(double, decoders, monkeypatch, capability, precision):
    double.properties.major, double.properties.minor = capability
    model, tokens = load_to_count(double, "smollm2", precision), np.ones((1, 209), np.int64)
    assert len(list(decoders.decode(model, tokens, 9))) == 201
    captures = model.stats().captures
    assert 0 < captures <= 12
    assert f"{captures} captured, each for a range of shapes)" in model.explain()

    # Another text. Past its prompt, nothing binds or calls a kernel, and the cache never leaves the device.
    steps = decoders.decode(model, tokens[:, :141], 120)
    next(steps)
    monkeypatch.delattr(StepSequence, "bind")
    for _ in range(20):
        assert work_of(double, lambda: next(steps)) == (1, 8, 0)
        assert double.counts["downloads"] == 1
    assert model.stats().captures == captures


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_small_decoder_gives_the_logits_of_one_whole_pass(cuda, decoders, small_decoder, precision):
    file, tokens, expected = small_decoder
    model = mindrt.load(file, device="cuda", precision=precision, fallback=False)
    logits = np.concatenate(list(decoders.decode(model, tokens, 7)), 1)
    assert zoo.error(logits, expected) < (1e-2 if precision else 1e-5)
    assert model.stats().captures == 1
    assert "1 captured, each for a range of shapes)" in model.explain()
