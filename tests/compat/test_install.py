"""`install()`, which changes a whole process, so each test has one of its own."""

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import mindrt
from mindrt.cli import main
from mindrt.compat.onnxruntime import InferenceSession, install, loading
from tests.compat.test_onnxruntime import MODEL, serialised
from tests.compat.without_onnxruntime import make_python


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    return tmp_path / "model.onnx"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    return make_python(tmp_path_factory.mktemp("python"))


def printed(program, *arguments, python=sys.executable, **variables):
    command = [python, "-W", "error", "-c", program, *map(str, arguments)]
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


def test_skip_padding_is_for_the_models_that_have_its_input(monkeypatch):
    monkeypatch.setattr(loading, "_installed", {"skip_padding": "mask"})
    masked = serialised("g (float[b, n, 1] x, int64[b, n] mask) => (float[b, n, 1] y) { y = Neg(x) }")
    (y,) = InferenceSession(masked).run(None, {"x": [[[1], [2]]], "mask": [[1, 0]]})
    assert y.tolist() == [[[-1], [0]]]
    assert InferenceSession(MODEL).run(["y"], {"x": [[1, 1]], "rows": [0]})[0].tolist() == [[2, 3]]
    monkeypatch.setattr(loading, "_installed", {"skip_padding": "rows"})
    with pytest.raises(mindrt.InputError, match="skip_padding needs a mask"):
        InferenceSession(MODEL)


def test_a_wrong_option_is_refused_at_once():
    with pytest.raises(mindrt.InputError, match="precision must be"):
        install(precision="int7")
    with pytest.raises(mindrt.InputError, match="no option 'precison'"):
        install(precison="int8")
    with pytest.raises(mindrt.InputError, match="cannot inherit plugins"):
        install(inherit=True, plugins=[object()])


def test_libraries_find_what_they_look_for_where_onnxruntime_is_absent(bare_python, path):
    program = """
import importlib.metadata, importlib.util, json, sys
assert not importlib.util.find_spec("onnxruntime")
import mindrt.compat.onnxruntime
mindrt.compat.onnxruntime.install()
mindrt.compat.onnxruntime.install()
import onnxruntime.capi._pybind_state as state
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.quantization")
assert state.InvalidArgument is InvalidArgument is mindrt.InputError and not hasattr(state, "quantize_matmul_4bits")
types = TypeHelper.get_io_numpy_type_map(state.InferenceSession(sys.argv[1]))
versions = [it.version for it in importlib.metadata.distributions(name="onnxruntime")]
print(json.dumps([versions, [type.__name__ for type in types.values()]]))
"""
    assert printed(program, path, python=bare_python) == [["1.32.0"], ["float32", "int64", "float32", "float32"]]


def test_the_type_helper_agrees_with_onnxruntimes():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("onnxruntime.transformers.io_binding_helper").TypeHelper
    from mindrt.compat.onnxruntime.transformers.io_binding_helper import TypeHelper

    for name in ("bool", "uint8", "int32", "int64", "float16", "float", "double"):
        for target in ("onnx", "numpy", "torch"):
            method = f"ort_type_to_{target}_type"
            assert getattr(TypeHelper, method)(f"tensor({name})") == getattr(theirs, method)(f"tensor({name})")
    for dtype in (torch.bool, torch.int64, torch.float16):
        assert TypeHelper.torch_type_to_numpy_type(dtype) == theirs.torch_type_to_numpy_type(dtype)


@pytest.mark.slow
def test_onnxruntimes_quantiser_still_works_and_calibrates_on_mindrt(tmp_path):
    pytest.importorskip("onnxruntime")
    program = """
import json, sys, warnings
warnings.simplefilter("ignore")
import numpy as np, onnx.parser
import mindrt.compat.onnxruntime
mindrt.compat.onnxruntime.install()
import onnxruntime
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from onnxruntime.quantization import calibrate, quantize_static
plain, small = sys.argv[1:]
onnx.save(onnx.parser.parse_model('''<ir_version: 9, opset_import: ["": 18]>
    g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }'''), plain)
feeds = {"x": np.float32([[0, 1], [1, 0.5]])}
class Reader:
    get_next = lambda self, batches=[feeds]: batches.pop() if batches else None
quantize_static(plain, small, Reader())
session = onnxruntime.InferenceSession(small)
operators = session._model.signature.operators
print(json.dumps([calibrate.onnxruntime.__name__, "QuantizeLinear" in operators, session.run(None, feeds)[0].tolist()]))
"""
    module, is_quantised, y = printed(program, tmp_path / "plain.onnx", tmp_path / "small.onnx")
    assert (module, is_quantised) == ("mindrt.compat.onnxruntime", True)
    assert y == [pytest.approx(row, abs=0.05) for row in ([3, 4], [2.5, 4])]


APP = """
import importlib.metadata, json, multiprocessing, sys

def work(path):
    version = importlib.metadata.version("onnxruntime")
    from onnxruntime import InferenceSession
    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    y, _ = session.run(None, {"x": [[1, 1]], "rows": [0]})
    return version, y.tolist(), session._model.options.precision, session._model.options.fuse

if __name__ == "__main__":
    if sys.argv[2] == "install":
        import mindrt.compat.onnxruntime
        mindrt.compat.onnxruntime.install(inherit=True, precision="int8")
    else:
        assert "mindrt" not in sys.modules and sys.hidden_has_run
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps(pool.apply(work, sys.argv[1:2])))
    sys.exit(7)
"""


@pytest.mark.parametrize("way", [pytest.param("install", marks=pytest.mark.slow), "--exec"])
def test_a_spawned_worker_inherits(way, bare_python, path, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hidden_has_run = True")
    prefix = [] if way == "install" else [sys.executable, "-m", "mindrt.cli", "exec", "--precision", "int8", "--"]
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [*prefix, bare_python, tmp_path / "app.py", path, way]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, stdout=subprocess.PIPE, check=False)
    assert (ended.returncode, json.loads(ended.stdout)) == (7, ["1.32.0", [[2, 3]], "int8", True])


def test_exec_says_why_it_cannot_start_a_program(tmp_path):
    result = CliRunner().invoke(main, ["exec", "--", str(tmp_path / "absent")])
    assert result.exit_code == 1
    assert "cannot run" in result.output and "absent" in result.output
