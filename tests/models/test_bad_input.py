"""Each way of feeding MiniLM wrongly gets an error of its own, after which the Model works."""

import numpy as np
import pytest

import mindrt
from benchmarks import zoo

GOOD = zoo.feeds("minilm", 2, 12)


@pytest.fixture(scope="module")
def minilm():
    model = mindrt.load(zoo.path("minilm"))
    return model, model.run(GOOD)["last_hidden_state"]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"input_ids": GOOD["input_ids"]}, "'attention_mask'.*'token_type_ids'.* are missing"),
        ({**GOOD, "position_ids": GOOD["input_ids"]}, "no input 'position_ids'"),
        ({**GOOD, "attention_mask": np.ones((2, 12), np.float32)}, r"'attention_mask' is float32\[2, 12\].*int64"),
        ({**GOOD, "input_ids": GOOD["input_ids"][0]}, r"'input_ids' is int64\[12\].*2 axes"),
        (
            {**GOOD, "attention_mask": np.ones((2, 9), np.int64)},
            r"^input 'attention_mask' is int64\[2, 9\], but 'sequence_length' is 12 from input 'input_ids'\.$",
        ),
        ({**GOOD, "input_ids": np.full((2, 12), 30522)}, "word_embeddings.*'input_ids'.*30522 is out of range"),
        ({**GOOD, "token_type_ids": np.full((2, 12), -3)}, "'token_type_ids'.*-3 is out of range"),
        (zoo.feeds("minilm", 1, 513), "'sequence_length' is 513 from input 'input_ids'.*at most 512"),
    ],
)
def test_a_bad_feed(minilm, feeds, message):
    model, expected = minilm
    with pytest.raises(mindrt.InputError, match=message):
        model.run(feeds)
    np.testing.assert_array_equal(model.run(GOOD)["last_hidden_state"], expected)


def test_an_empty_batch_gives_an_empty_result(minilm):
    assert minilm[0].run({name: array[:0] for name, array in GOOD.items()})["last_hidden_state"].shape == (0, 12, 384)


def test_strided_and_read_only_feeds(minilm):
    model, expected = minilm
    feeds = {name: np.repeat(array, 2, axis=1)[:, ::2] for name, array in GOOD.items()}
    for array in feeds.values():
        array.flags.writeable = False
    np.testing.assert_array_equal(model.run(feeds)["last_hidden_state"], expected)
