"""`install()`, which changes a whole process, so each test has one of its own."""

import json
import os
import subprocess
import sys

import pytest

import mindrt
from mindrt.compat.onnxruntime import install
from tests.compat.test_onnxruntime import MODEL


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    return tmp_path / "model.onnx"


def printed(program, *arguments, **variables):
    command = [sys.executable, "-W", "error", "-c", program, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


SESSION = """
import json, sys
import mindrt.compat.onnxruntime
mindrt.compat.onnxruntime.install(**json.loads(sys.argv[2]))
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession(sys.argv[1], options)
y, _ = session.run(None, {"x": [[1, 1]], "rows": [0]})
answers = [y.tolist(), session.get_modelmeta().producer_name, session.get_inputs()[0].type]
settings = session._model.options
print(json.dumps([answers, settings.precision, settings.threads, "onnx" in sys.modules]))
"""


def test_sessions_take_the_options_and_start_from_the_folder(path, tmp_path):
    folder, answers = str(tmp_path / "compiled"), [[[2, 3]], "me", "tensor(float)"]
    options = {"precision": "int8", "threads": 1}
    assert printed(SESSION, path, json.dumps(options | {"cache": folder})) == [answers, "int8", 1, True]
    assert printed(SESSION, path, json.dumps(options), MINDRT_MODEL_CACHE=folder) == [answers, "int8", 1, False]


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(mindrt.InputError, match="precision must be"):
        install(precision="int7")
    with pytest.raises(mindrt.InputError, match="no option 'precison'"):
        install(precison="int8")
