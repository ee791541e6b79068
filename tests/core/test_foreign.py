"""A feed means what it means to its own library, by whichever way it comes in."""

import numpy as np
import onnx
import pytest
from onnx import helper

import mindrt
from mindrt import ops
from mindrt.compat import onnxruntime


def doubling(dtype):
    """A model that gives twice its input, as float64."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("Cast", ["x"], ["wide"], to=onnx.TensorProto.DOUBLE),
        helper.make_node("Add", ["wide", "wide"], ["y"]),
    ]
    x, y = helper.make_tensor_value_info("x", code, ["n"]), helper.make_empty_tensor_value_info("y")
    graph = helper.make_graph(nodes, "doubling", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def double(x):
    return 2 * ops.astype(x, ops.float64)


def returned_by_a_call(data, dtype):
    return mindrt.jit(lambda x: double(ops.python_call(lambda _: data, x)))(np.zeros(2, dtype))


WAYS = {
    "run": lambda data, dtype: mindrt.load(doubling(dtype)).run({"x": data})["y"],
    "submit": lambda data, dtype: mindrt.load(doubling(dtype)).submit({"x": data}).result()["y"],
    "session": lambda data, dtype: onnxruntime.InferenceSession(doubling(dtype)).run(None, {"x": data})[0],
    "OrtValue": lambda data, dtype: double(onnxruntime.OrtValue.from_dlpack(data).numpy()),
    "tensor": lambda data, dtype: double(mindrt.tensor(data)),
    "eager": lambda data, dtype: double(data),
    "jit": lambda data, dtype: mindrt.jit(double)(data),
    "captured": lambda data, dtype: mindrt.jit(lambda x: x + double(data))(np.zeros(2)),
    "python_call": returned_by_a_call,
}
ways = pytest.mark.parametrize("way", WAYS)

TORCH_TENSORS = {
    "negated": (lambda torch: torch.tensor([1 + 2j, 3 + 4j]).conj().imag, ops.float32),
    "bfloat16": (lambda torch: torch.tensor([-2, 0, -4], dtype=torch.bfloat16)[::2], ops.bfloat16),
    "differentiable": (lambda torch: -torch.tensor([2.0, 4.0], requires_grad=True), ops.float32),
    "parameter": (lambda torch: torch.nn.Parameter(torch.tensor([-2.0, -4.0])), ops.float32),
    "sparse": (lambda torch: torch.tensor([-2.0, -4.0]).to_sparse(), ops.float32),
}


@pytest.mark.parametrize("kind", TORCH_TENSORS)
def test_torch_tensors(kind):
    make, dtype = TORCH_TENSORS[kind]
    tensor = make(pytest.importorskip("torch"))
    assert {way: WAYS[way](tensor, dtype).tolist() for way in WAYS} == {way: [-4, -8] for way in WAYS}
    assert WAYS["run"]([*tensor.to_dense()], dtype).tolist() == [-4, -8]
    assert mindrt.load(doubling(dtype), device="torch-cpu").run({"x": tensor})["y"].tolist() == [-4, -8]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_torch_tensors_without_plain_values_are_refused(device):
    torch = pytest.importorskip("torch")
    model, ones = mindrt.load(doubling(ops.float32), device=device), torch.ones(2)
    for tensor in (
        ones.to("meta"),
        ones.to(torch.float8_e4m3fn),
        ones.to(torch.complex64).conj(),
        torch.masked.masked_tensor(ones, torch.tensor([True, False])),
        torch.nested.nested_tensor([ones, ones[:1]]),
    ):
        for call in (model.run, lambda feeds: model.submit(feeds).result()):
            with pytest.raises(mindrt.InputError, match="input 'x'"):
                call({"x": tensor})


@ways
def test_a_mask_is_never_dropped(way):
    assert WAYS[way](np.ma.array([1.0, 2.0], mask=False), ops.float64).tolist() == [2, 4]
    with pytest.raises(mindrt.MindrtError, match="masked elements"):
        WAYS[way](np.ma.array([1.0, 2.0], mask=[False, True]), ops.float64)


def test_a_mask_within_a_list():
    with pytest.raises(mindrt.InputError, match=r"input 'x'.*masked elements"):
        WAYS["run"]([1.0, np.ma.masked], ops.float64)


@ways
def test_any_byte_but_zero_is_true(way):
    assert WAYS[way](np.array([255, 2], np.uint8).view(bool), ops.bool).tolist() == [2, 2]


def passed_through(data, dtype):
    source = onnx.load_from_string(doubling(dtype))
    source.graph.output[0].name = "x"
    return mindrt.load(source).run({"x": data})["x"]


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.0, 2.0], ops.int64),
        ([2**53 + 1, -2.0], ops.int64),
        ([2**63 + 1, 1], ops.uint64),
        ([-(2.0**63)], ops.int64),
        ([255.0, -0.0], ops.uint8),
        ([1.0, 0.0], ops.bool),
        ([], ops.int32),
    ],
)
def test_whole_numbers_take_the_inputs_dtype(data, dtype):
    result = passed_through(data, dtype)
    assert (result.dtype, result.tolist()) == (dtype, data)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([1.5], ops.int64),
        ([np.nan], ops.int64),
        ([np.inf], ops.int64),
        ([2.0**63], ops.int64),
        ([-1.0], ops.uint64),
        ([256.0], ops.uint8),
        ([2.0], ops.bool),
    ],
)
def test_other_numbers_are_refused(data, dtype):
    with pytest.raises(mindrt.InputError, match=f"do not all fit {dtype}"):
        passed_through(data, dtype)
