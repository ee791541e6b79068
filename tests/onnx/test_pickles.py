"""Users store pickled Models, so those in `pickles/` must open for ever. Add to them; never write them again."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import onnx
import pytest

import mindrt
from tests.onnx.making import assert_same, floats
from tests.onnx.test_files import EXPECTED, FEEDS, lookup

STORED = Path(__file__).with_name("pickles")


def stored(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_a_stored_model():
    """`y = x + Neg(w)`, where `w` is an input with the initializer [1, 2], loaded with `fuse=False`."""
    model, x = stored("model"), floats([[10, 20]])
    assert_same(model.run({"x": x}).values(), [floats([[9, 18]])])
    assert_same(model.run({"x": x, "w": floats([5, 5])}).values(), [floats([[5, 15]])])


def test_a_stored_model_that_had_external_data():
    """`y = Gather(table, ids)`, where `table` is uint8[65536] and counts 0 to 255 over and over."""
    assert_same(stored("external").run({"ids": [3, 65535]}).values(), [np.uint8([3, 255])])


def test_a_stored_tensor():
    assert_same([stored("tensor").numpy()], [floats([[1, 2]])])


@pytest.mark.parametrize("threshold", [None, 0])
def test_a_pickle_names_no_private_class(tmp_path, threshold):
    source, path = lookup(), tmp_path / "model.onnx"
    source.graph.initializer.append(onnx.numpy_helper.from_array(floats([1]), "small"))
    onnx.save(source, path, save_as_external_data=threshold is not None, size_threshold=threshold or 0)
    data = pickle.dumps(pickle.loads(pickle.dumps(mindrt.load(path))), protocol=2)
    named = {
        argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL" and "mindrt" in argument
    }
    assert named == {"mindrt.model _unpickle", "mindrt.frontends.onnx.source _unpickle"}
    assert_same(pickle.loads(data).run(FEEDS).values(), EXPECTED)


def test_a_message_that_is_loaded_stays_as_it_was():
    source = lookup()
    mindrt.load(source)
    assert source == lookup()
