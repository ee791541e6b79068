"""Strings, sequences, maps, optionals and small numbers on the command line."""

import json
from contextlib import chdir

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from mindrt.cli import main

GRAPH = """
<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 2]>
g (string[n] words, seq(float[k]) parts, map(int64, float) scores, optional(int64[1]) extra, int4[2] nibbles)
    => (doubled, longer, maps, extra, nibbles) {
    doubled = StringConcat (words, words)
    row = ai.onnx.ml.DictVectorizer <int64_vocabulary = [3, 7]> (scores)
    longer = SequenceInsert (parts, row)
    maps = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (row)
}"""
GIVEN = ['words=["é","\\u001b"]', "parts=[[1],[2,3]]", 'scores={"7":0.5}', "extra=null", "nibbles=[-8,7]"]
INPUTS = [part for each in GIVEN for part in ("-i", each)]


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with chdir(tmp_path):
        onnx.save(onnx.parser.parse_model(GRAPH), "m.onnx")
        yield


def call(command, *arguments, status=0):
    result = CliRunner().invoke(main, [command, "m.onnx", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def test_as_json():
    assert json.loads(call("run", *INPUTS, "--json")) == {
        "doubled": ["éé", "\x1b\x1b"],
        "longer": [[1], [2, 3], [[0, 0.5]]],
        "maps": [{"a": 0, "b": 0.5}],
        "extra": None,
        "nibbles": [-8, 7],
    }


def test_as_a_table():
    lines = [" ".join(line.split()) for line in call("run", *INPUTS).splitlines()]
    assert "doubled string[2] ['éé' '\\x1b\\x1b']" in lines
    assert "maps sequence(map(string, float32[])) [{'a': 0, 'b': 0.5}]" in lines
    assert "nibbles int4[2] [-8 7]" in lines


def test_files_hold_no_pickle():
    np.save("words.npy", np.array(["a", "bc"]))
    call("run", "-i", "words.npy", *INPUTS[2:], "--only", "doubled", "--only", "nibbles", "-o", "out.npz")
    with np.load("out.npz", allow_pickle=False) as saved:
        assert (saved["doubled"].tolist(), saved["nibbles"].tolist()) == (["aa", "bcbc"], [-8, 7])
    assert "'longer' is no tensor" in call("run", *INPUTS, "-o", "out.npz", status=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [("words=[1]", "not a string"), ("parts=1", "JSON array"), ('scores={"a":1}', "whole"), ("nibbles=[8,0]", "fit")],
)
def test_a_bad_input(given, message):
    assert message in call("run", "-i", given, status=1)


def test_the_other_commands_make_inputs_up():
    declared = json.loads(call("inspect", "--json"))["inputs"]
    assert declared["words"] == {"dtype": "string", "shape": ["n"]}
    assert declared["parts"] == {"kind": "sequence", "content": {"dtype": "float32", "shape": ["k"]}}
    assert "box_maps" in call("profile")
    call("verify")
