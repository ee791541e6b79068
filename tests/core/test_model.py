"""Feeds, options and the errors that a caller meets."""

import numpy as np
import pytest

import mindrt
from tests.core.probe import graph_of, only
from tests.smoke.tiny import tiny_feeds, tiny_model, tiny_reference

FEEDS = tiny_feeds(2, 3)


@pytest.fixture(scope="module", params=["merged", "per-kernel"])
def model(request):
    return mindrt.load(tiny_model(), strategy=request.param)


def test_the_signature(model):
    assert {name: str(type) for name, type in model.inputs.items()} == {
        "ids": "int64[batch, length]",
        "scale": "float32[batch, length, 1]",
    }
    assert model.outputs == {"weights": mindrt.TensorType(np.dtype("float32"), ("batch", "length", 3, 8))}


BAD_FEEDS = [
    ({"ids": FEEDS["ids"]}, r"input 'scale' \(float32\[batch, length, 1\]\) is missing"),
    ({**FEEDS, "idz": 1}, "no input 'idz'. Did you mean 'ids'"),
    ([FEEDS["ids"]], "must be a dict"),
    ({**FEEDS, "ids": FEEDS["ids"].astype(np.int32)}, r"input 'ids' is int32\[2, 3\], but the model takes int64"),
    ({**FEEDS, "ids": FEEDS["ids"][0]}, r"input 'ids' is int64\[3\], but .* has 2 axes"),
    ({**FEEDS, "ids": FEEDS["ids"][:, :2]}, r"'scale' is float32\[2, 3, 1\], but 'length' is 2 from input 'ids'"),
    ({**FEEDS, "scale": np.ones((2, 3, 2), np.float32)}, r"but the model takes float32\[batch, length, 1\]"),
    ({**FEEDS, "ids": FEEDS["ids"] * 0 + 50}, "Gather node 'embed'.*'ids'.*index 50 is out of range"),
    ({**FEEDS, "ids": [[1, 2, 3], [1, 2]]}, "input 'ids'.*cannot be read as an array"),
    ({**FEEDS, "ids": [[0.5] * 3] * 2}, "input 'ids'.*do not all fit int64"),
    ({**FEEDS, "ids": [[2**63] * 3] * 2}, "input 'ids'.*do not all fit int64"),
    ({**FEEDS, "ids": "text"}, "input 'ids'.*str"),
    ({**FEEDS, "ids": None}, "input 'ids'.*NoneType"),
]


@pytest.mark.parametrize(("feeds", "message"), BAD_FEEDS)
def test_a_bad_feed_is_named_and_the_model_still_works(model, feeds, message):
    with pytest.raises(mindrt.InputError, match=message):
        model.run(feeds)
    np.testing.assert_allclose(only(model.run(FEEDS)), tiny_reference(FEEDS), atol=1e-5)


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


FORMS = {
    "lists": np.ndarray.tolist,
    "column-major": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "torch": lambda array: pytest.importorskip("torch").from_numpy(array),
    "tensor": mindrt.tensor,
}


@pytest.mark.parametrize("form", FORMS)
def test_feeds_come_in_many_forms(model, form):
    feeds = {name: FORMS[form](array) for name, array in FEEDS.items()}
    for results in (model.run(feeds), model.submit(feeds).result()):
        np.testing.assert_array_equal(only(results), only(model.run(FEEDS)))


def test_scalars_take_the_declared_dtype():
    model = mindrt.load(graph_of(lambda x, n: [x, n], x=[], n=(np.int8, [])))
    assert [(result.dtype, result.shape) for result in model.run({"x": 1, "n": 2}).values()] == [("f4", ()), ("i1", ())]
    with pytest.raises(mindrt.InputError, match="do not all fit int8"):
        model.run({"x": 1, "n": 200})


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "tpu"}, mindrt.DeviceError, "no device 'tpu'.*'cpu'"),
        ({"device": "cpu:1"}, mindrt.DeviceError, "no device 'cpu:1'"),
        ({"device": 0}, mindrt.InputError, "device must be a name"),
        ({"thread": 2}, mindrt.InputError, "no option 'thread'"),
        ({"threads": 0}, mindrt.InputError, "threads must be a positive integer"),
        ({"strategy": "fast"}, mindrt.InputError, "'merged', 'per-kernel'"),
        ({"device_options": {"turbo": True}}, mindrt.InputError, "no option 'turbo'"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        mindrt.load(tiny_model(), **options)


def test_what_is_no_model_is_refused():
    with pytest.raises(mindrt.ModelError, match="int"):
        mindrt.load(7)


def test_names_from_a_model_stay_text():
    model = mindrt.load(graph_of(lambda x: x, **{"\x1b[2J": ["\x07"]}))
    assert "\x1b" not in model.explain() + repr(model)
    assert "\x07" not in model.explain() + repr(model)
