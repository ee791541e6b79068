"""Tensor, eager mode's cache, and OpRuntimeInfo."""

import pickle

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt import ops
from mindrt.backend import DEFAULT_LAYOUT, Sizes
from mindrt.compiler.pipeline import Compiler
from mindrt.frontends.python import eager as dispatch
from tests.core.probe import floats, graph_of


@pytest.fixture
def selections(monkeypatch):
    """The graphs for which eager mode has selected kernels."""
    graphs, original = [], Compiler.compile_plainly
    monkeypatch.setattr(Compiler, "compile_plainly", lambda self, graph: graphs.append(graph) or original(self, graph))
    dispatch.CALLS.clear()
    return graphs


def test_identical_calls_select_once_and_see_their_own_inputs(selections):
    for number in (1, 2, 3):
        x = mindrt.tensor(floats(number, 0))
        assert (x + x).tolist() == (x * float(2)).tolist() == [2 * number, 0]
        assert (x * (number / 2)).tolist() == [number**2 / 2, 0]
    assert len(selections) == 2


def test_another_dtype_or_attribute_misses(selections):
    for dtype, axis, count in (("f4", 0, 1), ("f4", 0, 1), ("f8", 0, 2), ("f4", 1, 3)):
        assert ops.sum(mindrt.tensor([[1, 2]], dtype=dtype), axis=axis).tolist() == ([3] if axis else [1, 2])
        assert len(selections) == count


def test_the_cache_is_bounded(selections, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_CALLS", 4)
    for size in range(10):
        ops.negative(np.ones(size))
    assert len(dispatch.CALLS) == 4


def test_runtime_info_holds_what_a_launch_needs():
    model = mindrt.load(graph_of(op.less, x=["n", 3], y=[3]), device_options={"native": False})
    graph = model._main.build.built.graph
    info = graph.nodes[0].runtime_info
    assert (info.input_count, info.output_count, info.workspace_count) == (2, 1, 0)
    assert (info.output_dtype(0), info.output_formats) == (np.bool_, (DEFAULT_LAYOUT,))
    assert Sizes(dict.fromkeys(graph.defines, 5)).of(info.output_sizes) == (15,)
    for run in ("first", "second"):
        tensors = {slot: (run, declared.name) for slot, declared in enumerate(model._main.build.program.slots)}
        assert (info.input_tensor(1, tensors), info.output_tensor(0, tensors)) == ((run, "y"), (run, ""))
    for look_up in (info.input_tensor, info.output_tensor):
        with pytest.raises(IndexError):
            look_up(2, tensors)


def test_a_tensor_never_changes():
    array = floats(1, 2)
    x = mindrt.tensor(array)
    array[0] = x.numpy()[1] = np.asarray(x.reshape(1, 2))[0, 0] = 9
    assert x.tolist() == [1, 2]
    assert not np.asarray(x, copy=False).flags.writeable
    with pytest.raises(TypeError, match="cannot be changed"):
        x[0] = 1


def test_a_tensor_meets_other_libraries():
    torch = pytest.importorskip("torch")
    x = mindrt.tensor(torch.tensor([[1.0, 2.0]]))
    assert (x.shape, x.dtype, x.ndim, x.size, len(x), x.device) == ((1, 2), np.float32, 2, 2, 1, "cpu")
    assert np.shares_memory(np.from_dlpack(x), torch.from_dlpack(x).numpy())
    assert torch.from_dlpack(x[:, ::-1]).tolist() == [[2, 1]]
    assert type(floats(1, 1) + x) is mindrt.Tensor
    assert pickle.loads(pickle.dumps(x)).tolist() == [[1, 2]]
    assert (float(x[0, 1]), bool(x[0, 0]), [10, 20][mindrt.tensor(1)]) == (2, True, 20)
    assert repr(x) == "tensor([[1., 2.]], dtype=float32, device='cpu')"


def test_devices_are_never_mixed_or_guessed():
    pytest.importorskip("torch")
    x, y = mindrt.tensor([1.0]), mindrt.tensor([1.0], device="torch-cpu")
    assert ((y + 1).device, ops.zeros(1, device="torch-cpu").device) == ("torch-cpu", "torch-cpu")
    with pytest.raises(mindrt.InputError, match="on 'cpu' and 'torch-cpu'"):
        x + y
    with pytest.raises(mindrt.DeviceError, match="no device 'abacus'"):
        mindrt.tensor([1.0], device="abacus")


def test_numpy_takes_a_tensor_for_an_array():
    array = floats(1, -2, 3)
    x = mindrt.tensor(array)
    for function in (np.abs, np.tanh, np.sum, np.mean, np.max, np.min, np.all, np.any, np.argmax, np.argmin):
        np.testing.assert_allclose(function(x), function(array), rtol=1e-6, strict=True)
    for mixed in (array * x, array @ x, array < x, np.float32(2) - x):
        assert type(mixed) is mindrt.Tensor


def test_a_tensor_has_pythons_manners():
    x = mindrt.tensor([[1.25, 2.5]])
    assert (f"{x.sum():.1f}", round(x.max() + 0.25), 2.5 in x, 3 in x) == ("3.8", 3, True, False)
    assert x not in (None, "auto")


def test_calls_that_look_alike_do_not_share_kernels():
    low, high = mindrt.tensor([0.0]), mindrt.tensor([5.0])
    assert (ops.clip(low, high).tolist(), ops.clip(2, low, high).tolist()) == ([5], [2])


def test_a_long_list_is_data_and_no_part_of_a_key(selections):
    rows, x = [list(range(100)), list(range(100, 0, -1))], mindrt.tensor(np.arange(101 * 101).reshape(101, 101))
    for shift in (0, 1):
        assert (x[0] + [shift] * 101).tolist() == list(range(shift, 101 + shift))
    assert len(selections) == 2
    assert x[rows[0], rows[1]].tolist() == x.numpy()[rows[0], rows[1]].tolist()
    assert ops.stack(rows).tolist() == rows
    assert ops.concat([rows[0], [7]]).tolist() == [*rows[0], 7]


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_write_through_dlpack_changes_no_later_result(device):
    torch = pytest.importorskip("torch")
    for _ in range(3):
        for make in (lambda: ops.zeros(2, device=device), lambda: ops.asarray([0.0, 0.0], device=device)):
            shared = torch.from_dlpack(make())
            assert shared.tolist() == [0, 0]
            shared[0] = 9


def test_the_device_reads_what_numpy_cannot():
    torch = pytest.importorskip("torch")
    x = mindrt.tensor(torch.tensor([1.5], dtype=torch.bfloat16), device="torch-cpu")
    assert (x.dtype, (x + torch.ones(1, requires_grad=True)).tolist()) == (ops.bfloat16, [2.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + {"a": 1}, "this dict holds"),
        (lambda x: x[0, 7], r"index 7 is out of range for axis 1 of float64\[2, 3\]"),
        (lambda x: x[None, 1, -4], r"index -4 is out of range for axis 1"),
        (lambda x: ops.arange(0, np.inf), "cannot count from 0.0 to inf"),
        (lambda x: mindrt.tensor([300], dtype="uint8"), "do not all fit uint8"),
        (lambda x: mindrt.tensor(x, device=["cpu"]), "device must be a name"),
        (lambda x: ops.python_call(np.sum, x, results=-1), "a count of results"),
        (lambda x: mindrt.jit("cpu"), "jit takes a function"),
        (lambda x: mindrt.jit(abs, plugins=x.dtype.type), "plugins must be a list"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(mindrt.InputError, match=message):
        call(mindrt.tensor(np.ones((2, 3))))
