"""The stand-in behaves as onnxruntime does. Tests that take `ort` run on both, so the real one checks the test."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import mindrt
from mindrt.compat import onnxruntime as stand_in
from mindrt.compat.onnxruntime import element_types, providers

HEADER = '<ir_version: 9, opset_import: ["": 18], producer_name: "me", model_version: 3, metadata_props: ["a": "b"]>'
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def serialised(graph):
    return onnx.parser.parse_model(HEADER + graph).SerializeToString()


MODEL = serialised("""
    shift (float[n, 2] x, int64[?] rows, float[2] w) => (float[n, 2] y, float[?, 2] z) <float[2] w = {1, 2}> {
        y = Add(x, w)
        z = Gather(x, rows)
    }""")
ENDLESS = serialised("""
    endless (bool go, float[1] x) => (float[1] y) {
        y = Loop("", go, x) <body = body (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
            d = Identity(c)
            b = Neg(a)
        }>
    }""")
X = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
FEEDS = {"x": X, "rows": np.array([2])}
Y, Z = [[2, 4], [4, 6], [6, 8]], [[5, 6]]


@pytest.fixture(params=["mindrt", "onnxruntime"])
def ort(request):
    return stand_in if request.param == "mindrt" else pytest.importorskip("onnxruntime")


@pytest.fixture
def session(ort):
    return ort.InferenceSession(MODEL)


@pytest.fixture
def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


def lists(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("names", "expected"), [(None, [Y, Z]), ([], [Y, Z]), (["z"], [Z]), (["z", "y"], [Z, Y]), (["z", "z"], [Z, Z])]
)
def test_outputs_come_in_the_order_asked(session, names, expected):
    assert lists(session.run(names, FEEDS)) == expected


def test_feeds_may_be_lists_values_and_none(ort, session):
    assert lists(session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X), "rows": [2], "w": None})) == [Y, Z]
    assert lists(session.run(["y"], {**FEEDS, "w": np.zeros(2, np.float32)})) == [X.tolist()]


def test_a_session_describes_its_model(session):
    def described(arguments):
        return [(argument.name, argument.type, argument.shape) for argument in arguments]

    assert described(session.get_inputs()) == [("x", "tensor(float)", ["n", 2]), ("rows", "tensor(int64)", [None])]
    assert described(session.get_outputs()) == [("y", "tensor(float)", ["n", 2]), ("z", "tensor(float)", [None, 2])]
    assert described(session.get_overridable_initializers()) == [("w", "tensor(float)", [2])]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map) == (
        "me",
        "shift",
        3,
        {"a": "b"},
    )
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})


def test_sizes_keep_the_names_and_numbers_that_the_file_gives_them(ort):
    graph = "g (float[n, 2] x, float[m] u) => (float[k, j] y, float[7] v) { y = Neg(x) v = Abs(u) }"
    model = onnx.parser.parse_model(HEADER + graph)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "?"
    session = ort.InferenceSession(model.SerializeToString())
    assert [it.shape for it in session.get_inputs() + session.get_outputs()] == [["?", 2], ["m"], ["k", 2], [7]]


def test_the_private_attributes_that_libraries_read_are_there(ort, session, tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    assert (session._model_path, session._model_bytes) == (None, MODEL)
    session = ort.InferenceSession(tmp_path / "model.onnx")
    assert (session._model_path, session._model_bytes) == (str(tmp_path / "model.onnx"), None)
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert [it.name for it in session._inputs_meta + session._outputs_meta] == ["x", "rows", "y", "z"]
    assert (session._model_meta.graph_name, session._sess_options.intra_op_num_threads) == ("shift", 0)
    assert CPU in ort.capi._pybind_state.get_available_providers()


def test_element_types_are_numbered_and_named_as_in_onnx():
    for code, dtype in element_types._DTYPES.items():
        assert dtype == onnx.helper.tensor_dtype_to_np_dtype(code)
        assert element_types.type_name(dtype) == f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def test_errors_are_caught_by_onnxruntimes_names(ort, session, errors, tmp_path):
    for wrong in ({"other": X}, {"x": X.astype(np.float64)}, {"x": X[0]}, {"rows": np.array([3])}):
        with pytest.raises(errors.InvalidArgument):
            session.run(None, FEEDS | wrong)
    with pytest.raises(errors.InvalidArgument):
        session.run(["other"], FEEDS)
    with pytest.raises(ValueError, match="rows"):
        session.run(None, {"x": X})
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(b"junk")
    with pytest.raises(TypeError):
        ort.InferenceSession(3)


def test_inputs_may_disagree_on_a_named_size(ort):
    session = ort.InferenceSession(
        serialised("g (float[n] a, float[n] b) => (float[m] c) { c = Concat<axis=0>(a, b) }")
    )
    for a, b in (([1], [2]), ([1], [2, 3]), ([1, 2], [3, 4])):
        assert lists(session.run(None, {"a": np.array(a, np.float32), "b": b})) == [a + b]
    assert session.get_inputs()[1].shape == ["n"]


def test_run_async_reports_results_and_errors(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session, calls = ort.InferenceSession(MODEL, options), queue.Queue()
    session.run_async(["z"], FEEDS, lambda *arguments: calls.put(arguments), "mine")
    outputs, *rest = calls.get(timeout=60)
    assert (lists(outputs), rest) == ([Z], ["mine", ""])
    session.run_async(None, {**FEEDS, "rows": np.array([7])}, lambda *arguments: calls.put(arguments), None)
    outputs, _, message = calls.get(timeout=60)
    assert outputs == [] and "7" in message
    with pytest.raises(ValueError, match="rows"):
        session.run_async(None, {"x": X}, print, None)


def test_terminate_fails_runs_until_it_is_cleared(ort, session, errors):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate"):
        session.run(None, FEEDS, options)
    options.terminate = False
    assert lists(session.run(None, FEEDS, options)) == [Y, Z]


def test_terminate_stops_a_run_under_way():
    started = threading.Event()

    class Watcher(mindrt.observers.Observer):
        def mindrt_run_started(self, context):
            started.set()

    def terminate():
        started.wait(60)
        options.terminate = True

    session, options = stand_in.InferenceSession(ENDLESS), stand_in.RunOptions()
    session._profilers = [Watcher()]
    threading.Thread(target=terminate).start()
    with pytest.raises(mindrt.RunError, match="terminate"):
        session.run(None, {"go": np.array(True), "x": np.ones(1, np.float32)}, options)
    assert started.is_set()


def test_options_have_onnxruntimes_fields_defaults_and_numbers():
    real = pytest.importorskip("onnxruntime")
    for kind in ("SessionOptions", "RunOptions"):
        theirs, ours = getattr(real, kind)(), getattr(stand_in, kind)()
        for name in dir(theirs):
            if not name.startswith("_") and not callable(default := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(default, "value", default), name
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        numbers = {name: int(member) for name, member in getattr(real, kind).__members__.items()}
        assert getattr(stand_in, kind).__members__ == numbers
    assert all(hasattr(real, name) for name in set(stand_in.__all__) - {"install"})


def test_options_keep_entries_and_refuse_misspellings(ort):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 3)
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert ort.InferenceSession(MODEL, options).get_inputs()[0].shape == [3, 2]
    with pytest.raises(RuntimeError):
        ort.RunOptions().get_run_config_entry("absent")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_options_reach_the_model():
    options = stand_in.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = stand_in.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = stand_in.InferenceSession(MODEL, options)._model.options
    assert (settings.threads, settings.fuse, settings.fallback) == (1, False, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda options: options.add_session_config_entry("optimization.enable_gelu_approximation", "1"),
        lambda options: options.add_session_config_entry("session.set_denormal_as_zero", "1"),
        lambda options: options.add_initializer("w", None),
        lambda options: options.register_custom_ops_library("operators.so"),
        lambda options: setattr(options, "optimized_model_filepath", "optimised.onnx"),
    ],
)
def test_what_would_change_results_is_refused(change):
    options = stand_in.SessionOptions()
    with pytest.raises(mindrt.UnsupportedError):
        change(options)
        stand_in.InferenceSession(MODEL, options)


def test_profiling_writes_a_trace(ort, session, tmp_path):
    assert session.end_profiling() == ""
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    profiled = ort.InferenceSession(MODEL, options)
    profiled.run(None, FEEDS)
    file = Path(profiled.end_profiling())
    assert file.parent == tmp_path
    assert any(event["dur"] > 0 for event in json.loads(file.read_text()))


def test_a_missing_provider_is_never_a_silent_cpu_run(monkeypatch):
    monkeypatch.setitem(providers.DEVICES, CUDA, "absent")
    assert (stand_in.get_available_providers(), stand_in.get_device()) == ([CPU], "CPU")
    with pytest.warns(UserWarning, match=CUDA):
        assert stand_in.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 1}), CPU]).get_providers() == [CPU]
    with pytest.raises(mindrt.DeviceError, match="mindrt-torch-cuda"):
        stand_in.InferenceSession(MODEL, providers=[CUDA])


def test_the_cuda_provider_names_a_device(monkeypatch):
    monkeypatch.setattr(providers, "get_available_providers", lambda: [CUDA, CPU])
    chosen = providers.choose_provider([CUDA, CPU], [{"device_id": 1, "gpu_mem_limit": 4096}, {}])
    assert chosen.keywords() == {"device": "cuda:1", "memory_limit": 4096}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "arguments",
    [
        (CPU,),
        ({CPU},),
        ([], []),
        (None, [{}]),
        ([[CPU, {}]],),
        ([(CPU, {"use_arena": 0}), CPU],),
        ([CPU], {}),
        ([CPU], {"device_id": 0}),
        ([CPU], [None]),
        ([CPU], [{}, {}]),
        (["CoreMLExecutionProvider"],),
        ([3],),
    ],
)
def test_a_new_session_takes_providers_in_any_form(ort, arguments):
    assert ort.InferenceSession(MODEL, None, *arguments).get_providers() == [CPU]


def test_options_in_a_loose_form_reach_their_provider(monkeypatch):
    monkeypatch.setattr(providers, "get_available_providers", lambda: [CUDA, CPU])
    for options in ({"device_id": 1}, {CUDA: {"device_id": 1}}, [{"device_id": 1}], [{"device_id": 1}, None]):
        assert providers.choose_provider([CUDA, CPU], options).keywords()["device"] == "cuda:1"
    with pytest.warns(UserWarning, match="not 3"):
        stand_in.InferenceSession(MODEL, providers=[3])
    with pytest.raises(mindrt.InputError, match="not 3"):
        stand_in.InferenceSession(MODEL, providers=[3], enable_fallback=0)


@pytest.mark.parametrize("arguments", [(3,), ([3],), ([CPU], [{}, {}]), ([(CPU, {})], [{}])])
def test_malformed_providers_are_refused(session, arguments):
    with pytest.raises((TypeError, ValueError)):
        session.set_providers(*arguments)


def test_values_share_memory_with_arrays(ort, session):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", array.ctypes.data, 24)
    value.update_inplace(2 * X)
    assert array.tolist() == np.asarray(value).tolist() == (2 * X).tolist()
    (result,) = session.run_with_ort_values(
        ["z"], {"x": value, "rows": ort.OrtValue.ortvalue_from_numpy(np.array([0]))}
    )
    assert result.numpy().tolist() == [[2, 4]]


def test_bindings_read_and_fill_the_callers_buffers(ort, session):
    x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("rows", FEEDS["rows"])
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert y.tolist() == Y
    assert lists(binding.copy_outputs_to_cpu()) == [Z, Y]

    x += 1
    z = ort.OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("z", z)
    session.run_with_iobinding(binding)
    assert z.numpy().tolist() == binding.get_outputs()[0].numpy().tolist() == [[6, 7]]


def test_values_stay_on_another_device(monkeypatch):
    if not any(device.name == "torch-cpu" and device.usable for device in mindrt.devices()):
        pytest.skip("torch-cpu stands in for CUDA here")
    monkeypatch.setitem(providers.DEVICES, CUDA, "torch-cpu")
    monkeypatch.setattr(providers.Provider, "keywords", lambda _: {"device": "torch-cpu"})
    session = stand_in.InferenceSession(MODEL, providers=[CUDA])
    assert session.get_providers() == [CUDA, CPU]
    x, binding = stand_in.OrtValue(mindrt.tensor(0 * X, device="torch-cpu")), session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("rows", FEEDS["rows"])
    binding.bind_output("y", "torch-cpu")
    binding.bind_output("z")
    x.update_inplace(X)
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["torch-cpu", "cpu"]
    assert lists(binding.copy_outputs_to_cpu()) == [Y, Z]


def test_a_buffer_of_the_wrong_shape_is_left_alone():
    session, small = stand_in.InferenceSession(MODEL), np.zeros((1, 2), np.float32)
    binding = session.io_binding()
    for name, feed in FEEDS.items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(mindrt.InputError, match="output 'y' does not fit"):
        session.run_with_iobinding(binding)
    assert not small.any()
    with pytest.raises(mindrt.InputError, match="address 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [3, 2], 0)
