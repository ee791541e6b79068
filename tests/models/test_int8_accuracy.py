"""What `precision="int8"` costs real models on real text and pictures. `pytest -s` shows the figures."""

from pydoc_data.topics import topics

import numpy as np
import pytest

import mindrt
from benchmarks import zoo

pytestmark = pytest.mark.slow
tokenizers = pytest.importorskip("tokenizers")


def paragraphs():
    """The prose of Python's language reference, which comes with every Python."""
    blocks = (block for _, text in sorted(topics.items()) for block in text.split("\n\n"))
    prose = (it for it in blocks if len(it) > 30 and it[0].isupper() and it.rstrip().endswith("."))
    return list(dict.fromkeys(" ".join(it.split()) for it in prose))


def tokenizer(repository):
    return tokenizers.Tokenizer.from_file(str(zoo.on_hub(repository, "tokenizer.json")()))


def both_ways(name, batches, digest, kernel="matmul", share=0.9):
    """What `digest` makes of each batch's feeds and first output, in float32 and then in int8."""
    for precision in (None, "int8"):
        with mindrt.load(zoo.path(name), precision=precision) as model:
            if precision:
                products = [line for line in model.explain().splitlines() if f"native {kernel}" in line]
                assert sum("computes in int8" in line for line in products) >= share * len(products) > 0
            yield np.concatenate([digest(feeds, next(iter(model.run(feeds).values()))) for feeds in batches])


@pytest.mark.parametrize(
    ("name", "repository", "least"),
    [("minilm", zoo.MINILM, 0.998), ("distilbert", "distilbert/distilbert-base-uncased", 0.99)],
)
def test_embeddings_keep_their_direction(name, repository, least):
    encoder, texts, batches = tokenizer(repository), sorted(paragraphs()[:256], key=len), []
    encoder.enable_truncation(128)
    encoder.enable_padding()
    for first in range(0, len(texts), 16):
        encoded = encoder.encode_batch(texts[first : first + 16])
        ids, mask = np.array([(it.ids, it.attention_mask) for it in encoded]).swapaxes(0, 1)
        batches.append({**zoo.feeds(name, *ids.shape), "input_ids": ids, "attention_mask": mask})

    def embeddings(feeds, states):
        sums = (states * feeds["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    exact, narrow = both_ways(name, batches, embeddings)
    cosines = (exact * narrow).sum(1)
    print(f"{name}: the least cosine of {len(cosines)} is {cosines.min():.5f}")
    assert cosines.min() >= least


def test_perplexity_rises_by_less_than_3_percent():
    ids = tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct").encode("\n\n".join(paragraphs()[:200])).ids
    batches = [{**zoo.feeds("smollm2", 1, 512, 0), "input_ids": it} for it in np.reshape(ids[:4096], (-1, 1, 512))]

    def surprises(feeds, logits):
        scores = logits[0, :-1] - logits[0, :-1].max(1, keepdims=True)
        return np.log(np.exp(scores).sum(1)) - scores[np.arange(len(scores)), feeds["input_ids"][0, 1:]]

    exact, narrow = (np.exp(it.mean()) for it in both_ways("smollm2", batches, surprises))
    print(f"smollm2: a perplexity of {exact:.3f} becomes {narrow:.3f}")
    assert exact < 40 and narrow < 1.03 * exact


@pytest.mark.parametrize(
    ("name", "count", "colours", "layers"),
    [
        ("vit", 72, {"colours": ((0.5,) * 3,) * 2}, {}),
        ("resnet50", 144, {}, {"kernel": "convolution", "share": 0.75}),
    ],
    ids=["vit", "resnet50"],
)
def test_a_classifier_keeps_its_class_as_often_as_a_quantised_file(name, count, colours, layers):
    pytest.importorskip("skimage")
    from benchmarks import pictures
    from benchmarks.engines import onnxruntime_session

    batches = [{"pixel_values": it} for it in np.split(pictures.crops(count, seed=0, **colours), count)]
    exact, narrow = both_ways(name, batches, lambda _, logits: logits, **layers)
    peer = onnxruntime_session(zoo.path(f"{name}-int8"), threads=2)
    peers = np.concatenate([peer(feeds)[0] for feeds in batches])
    own_kept, peer_kept = (np.sum(it.argmax(1) == exact.argmax(1)) for it in (narrow, peers))
    print(f"{name}: of {len(exact)} classes, {own_kept} are kept, and by onnxruntime {peer_kept}")
    assert own_kept >= peer_kept
