"""What the exporters really write of padded text models is packed, and gives onnxruntime's results."""

import numpy as np
import pytest

import mindrt
from benchmarks import zoo
from benchmarks.engines import onnxruntime_session
from tests.graphkernel.padded_graphs import random_mask

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
pytest.importorskip("onnxruntime")

MASK = "attention_mask"
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def assert_is_packed(file, tolerance=1e-4, **options):
    model, peer = mindrt.load(file, **options), onnxruntime_session(file, threads=1)
    (note,) = model.report().padding
    _, _, _, packed, _, total, *_ = note.split()
    assert note.startswith("left out of") and packed == total
    random, compiles = np.random.default_rng(0), model.stats().compiles
    for shape in ((1, 16), (9, 7), (9, 70)):
        feeds = {**zoo.sentences(random, *shape), MASK: random_mask(random, *shape)}
        feeds = {name: feeds[name] for name in model.inputs}
        (found,), (expected,) = model.run(feeds).values(), peer(feeds)
        if found.ndim == 3:
            expected = np.where(feeds[MASK][..., None] != 0, expected, 0)
        is_number = np.isfinite(expected)
        assert np.array_equal(np.isfinite(found), is_number)
        assert zoo.error(found[is_number], expected[is_number]) < tolerance
    assert model.stats().compiles == compiles


def pooled(model, **inputs):
    states = model(**inputs).last_hidden_state
    weights = inputs[MASK].unsqueeze(-1).expand(states.size()).float()
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def export(file, family, head, attention, *, traced, **settings):
    transformers = pytest.importorskip("transformers")
    from benchmarks import exports

    transformers.set_seed(0)
    kind = transformers.AutoModelForSequenceClassification if head == "logits" else transformers.AutoModel
    configuration = transformers.AutoConfig.for_model(
        family, vocab_size=30000, initializer_range=0.2, **SMALL, **settings
    )
    example = zoo.tokens(np.random.default_rng(0), 2, 7)
    call = {"logits": exports.logits, "pooled": pooled, "states": exports.states}[head]
    module = kind.from_config(configuration, attn_implementation=attention)
    exports.export(module, str(file), example, dict.fromkeys(example, exports.TEXT), call, traced=traced)
    return file


@pytest.mark.parametrize(
    ("family", "head", "attention", "traced"),
    [
        ("bert", "logits", "eager", True),
        ("bert", "pooled", "sdpa", False),
        ("distilbert", "logits", "sdpa", True),
        ("distilbert", "pooled", "eager", True),
        ("roberta", "logits", "eager", False),
        ("roberta", "pooled", "sdpa", True),
        ("mpnet", "logits", "eager", False),
        ("mpnet", "pooled", "eager", True),
    ],
)
def test_an_export_needs_no_option(tmp_path, family, head, attention, traced):
    assert_is_packed(export(tmp_path / "model.onnx", family, head, attention, traced=traced))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_key_value_heads": 1, "use_cache": False}),
        ("deberta-v2", {}),
        ("modernbert", {"local_attention": 8, "pad_token_id": 0}),
    ],
)
def test_masks_with_a_row_for_each_query(tmp_path, family, settings):
    file = export(tmp_path / "model.onnx", family, "states", "eager", traced=True, **settings)
    assert_is_packed(file, skip_padding=MASK)


def test_the_reranker():
    assert_is_packed(zoo.path("reranker"))


def test_minilm():
    assert_is_packed(zoo.path("minilm"), skip_padding=MASK)


def test_minilm_with_microsofts_operators(tmp_path):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    optimised = optimizer.optimize_model(str(zoo.path("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0)
    assert optimised.get_fused_operator_statistics()["Attention"] == 6
    optimised.save_model_to_file(str(tmp_path / "model.onnx"))
    assert_is_packed(tmp_path / "model.onnx", skip_padding=MASK)
