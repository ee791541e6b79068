"""The behaviour of `torch.compile(..., backend="mindrt")` that does not depend on any one operator."""

import gc
import logging
import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mindrt
from mindrt.compat import dynamo
from tests.torch_frontend.compare import PLAIN_KERNELS, agrees, assert_close, compiled


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def perceptron():
    return nn.Sequential(nn.Linear(6, 20), nn.GELU(), nn.LayerNorm(20), nn.Linear(20, 3))


@pytest.mark.smoke
def test_new_shapes_compile_nothing():
    module = perceptron()
    ours = compiled(module, dynamic=True)
    with dynamo.record() as record:
        ours(torch.randn(2, 5, 6))
        compiles = record.stats().compiles
        for shape in ((3, 9, 6), (7, 2, 6), (4, 4, 6)):
            x = torch.randn(shape)
            assert_close(ours(x), module(x))
    assert len(record.models) == 1 and record.stats().compiles == compiles and not record.opaque


@pytest.mark.parametrize("freeze", [False, True])
def test_a_linear_layer_is_one_kernel_with_its_bias_and_activation(freeze):
    record = agrees(
        nn.Sequential(nn.Linear(16, 32), nn.GELU()), torch.randn(2, 5, 16), freeze=freeze, device_options={}
    )
    assert record.stats().launches == 1


def test_weights_are_live():
    module, x = perceptron(), torch.randn(4, 6)
    ours = compiled(module, **PLAIN_KERNELS)
    changes = (
        lambda: None,
        lambda: module[0].weight.mul_(2),
        lambda: module[0].weight.data.add_(1),
        lambda: setattr(module[3].bias, "data", torch.randn(3)),
        lambda: setattr(module[3], "weight", nn.Parameter(torch.randn(3, 20))),
        lambda: module.load_state_dict(perceptron().state_dict()),
    )
    for change in changes:
        change()
        assert_close(ours(x), module(x))


def test_frozen_weights_are_constants():
    module, x = perceptron(), torch.randn(4, 6)
    ours, before = compiled(module, freeze=True), module(x)
    with dynamo.record() as record:
        assert_close(ours(x), before)
    assert len(record.models[0].inputs) == 1
    for parameter in module.parameters():
        parameter.add_(1)
    assert_close(ours(x), before)


def test_int8_rounds_the_weights_and_sees_them_change(caplog):
    module, x = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 4)), torch.randn(9, 64)
    ours = compiled(module, precision="int8")
    with dynamo.record() as record:
        for change in (lambda: None, lambda: module[0].weight.mul_(-3), lambda: None):
            change()
            assert 1e-4 < (ours(x) - module(x)).norm() / module(x).norm() < 0.02
    assert len(record.models) == 2
    assert "(computes in int8)" in record.explain() and "stays float32: weights with fewer" in record.explain()
    with torch.enable_grad():
        assert_close(ours(x), module(x))
    assert 'precision="int8" does nothing where gradients are needed' in caplog.text


def test_int8_leaves_live_weights_in_float32():
    record = agrees(nn.Linear(64, 96), torch.randn(9, 64), precision="int8", freeze=False, device_options={})
    assert "stays float32: its right operand is not one constant matrix" in record.explain()


def test_modules_that_share_a_graph_keep_their_own_frozen_weights():
    x = torch.randn(4, 6)
    for _ in range(3):
        module = perceptron()
        with dynamo.record() as record:
            assert_close(compiled(module, freeze=True, **PLAIN_KERNELS)(x), module(x))
    model = weakref.ref(record.models[0])
    del module, record
    gc.collect()
    gc.collect()
    assert model() is None


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("total", torch.zeros(3))
        self.scale = nn.Parameter(torch.randn(3))

    def forward(self, x):
        self.calls += 1
        self.scale.mul_(2)
        self.total.add_(x.sum(0))
        return self.total * self.scale / self.calls


@pytest.mark.parametrize("freeze", [False, True])
def test_buffers_are_updated(freeze):
    agrees(Counter(), *torch.randn(3, 2, 3), freeze=freeze)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_frozen_buffer_that_changes_elsewhere_becomes_live(in_place):
    module, x = nn.BatchNorm1d(3).eval(), torch.randn(2, 3)
    ours = compiled(module, freeze=True, **PLAIN_KERNELS)
    with dynamo.record() as record:
        for _ in range(4):
            assert_close(ours(x), module(x))
            module.running_mean = module.running_mean.add_(1) if in_place else module.running_mean + 1
    assert [len(model.inputs) for model in record.models] == [1, 2]


def writes_through_views(x, y):
    x[:, 1] = y[0]
    x.t()[2].mul_(3)
    y.view(-1)[::2] += 1
    x.diagonal().zero_()
    return x + 1


def swaps(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


@pytest.mark.parametrize("function", [writes_through_views, swaps])
def test_arguments_are_updated_in_place(function):
    agrees(function, (torch.randn(4, 4), torch.randn(4, 4)))


def test_arguments_that_overlap():
    def function(a, b):
        a.mul_(2)
        return a.sum() + b

    ours, theirs = torch.arange(12.0), torch.arange(12.0)
    assert_close(compiled(function, fallback=False)(ours[2:8], ours[5:]), function(theirs[2:8], theirs[5:]))
    assert_close(ours, theirs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_alias_as_in_eager_mode(dynamic):
    def function(x):
        y = x + 1
        return y, y[1:, ::2], y.t(), x[0], x.clone(), y.clone(), (x * 2)[0].expand(3, -1)

    agrees(function, torch.randn(4, 6), torch.randn(5, 7), dynamic=dynamic)
    x = torch.zeros(4, 6)
    y, part, transposed, row, copy_of_x, copy_of_y, _ = compiled(function, dynamic=dynamic, **PLAIN_KERNELS)(x)
    y.fill_(7)
    row.fill_(3)
    assert (part == 7).all() and (transposed == 7).all() and (x[0] == 3).all()
    assert (copy_of_x == 0).all() and (copy_of_y == 1).all()


def test_results_belong_to_the_caller():
    ours = compiled(lambda x: (torch.ones(3), torch.ones(3), x * 2))
    first = ours(torch.ones(3))
    first[0].zero_()
    second = ours(torch.zeros(3))
    assert [part.sum().item() for part in (*first, *second)] == [0, 3, 6, 3, 3, 0]


def test_strided_arguments():
    ours = compiled(lambda x: x.sin() + 1, fallback=False)
    x = torch.randn(4, 6, 5)
    for view in (x.permute(2, 0, 1), x[1:, ::2], x[:, :1].expand(4, 3, 5), x[2:], x[:0]):
        assert_close(ours(view), view.sin() + 1)


def test_channels_last():
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2))
    x = torch.randn(2, 3, 12, 10).to(memory_format=torch.channels_last)
    agrees(module.eval().to(memory_format=torch.channels_last), x, device_options={})


def test_tensors_cross_without_a_copy(monkeypatch):
    crossed = []
    run = mindrt.Model._run_in_order

    def spy(model, feeds, **keywords):
        outputs = run(model, feeds, **keywords)
        crossed.extend(array.ctypes.data for array in (*feeds, *outputs) if array.flags.c_contiguous)
        return outputs

    monkeypatch.setattr(mindrt.Model, "_run_in_order", spy)
    x = torch.randn(4, 6).t()
    result = compiled(lambda x: x + 1)(x)
    assert crossed == [x.data_ptr(), result.data_ptr()]


def test_graph_breaks():
    def function(x):
        y = x.cos()
        if y.sum() > 0:
            return y * 2
        return y.sort().values - y.max().item()

    record = agrees(function, torch.zeros(3), torch.full((3,), 3.0))
    assert len(record.models) > 2


def test_python_numbers_that_change():
    def function(x, count, factor):
        return x[:, :count] * factor + count, x.shape[1] * 2, x / math.sqrt(x.shape[1]), x.shape[1] / 4

    calls = [(torch.randn(2, 6 + step), 2 + step, 0.5 - step) for step in range(4)]
    assert len(agrees(function, *calls).models) <= 2


def test_sizes_computed_through_floats():
    def function(x):
        return F.interpolate(x, scale_factor=1.7, mode="linear"), x[..., : int(x.shape[-1] * 0.3)] + 1

    agrees(function, *(torch.randn(2, 3, length) for length in (10, 17, 30)), dynamic=True)


def test_sizes_that_depend_on_data():
    def function(x):
        chosen = x[x > 0]
        return chosen * 2, torch.ones(chosen.numel() + 1), torch.unique(x.round()), x * x.max().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        record = agrees(function, torch.randn(9), torch.randn(9), -torch.ones(9), fullgraph=True, fallback=True)
    assert len(record.models) == 1 and all("unique" in line for line in record.opaque)


def test_views_whose_start_depends_on_data():
    calls = [(torch.randn(5, 3), torch.tensor(start)) for start in (1, 3, -2)]
    agrees(lambda x, start: (x + 1).narrow(0, start, 2), *calls, fullgraph=True)
    agrees(lambda x, start: x.narrow(0, start, 2), *calls, fullgraph=True, fallback=True, least_compiles=0)


def test_a_view_of_an_argument_in_another_dtype():
    calls = torch.randn(5, 3), torch.randn(6, 4)
    agrees(lambda x: x[2:].view(torch.int32), *calls, dynamic=True, fallback=True, least_compiles=0)
    agrees(lambda x: (x[2:] + 1).view(torch.int32), *calls, dynamic=True)


def test_promotion():
    def function(small, whole, truth, half):
        scalar = torch.tensor(2.5, dtype=torch.float64)
        return (
            *(small + whole, small - 200, small * 0.5, whole / 2, whole // -2, whole % 3, whole > 0.5, whole**2),
            *(truth + truth, truth * whole, ~truth, truth.sum(), truth.cumsum(0), torch.where(truth, 1, 0.5)),
            *(half * scalar, half * 1e5 / 1e5, half == 0.1, half + whole, whole.float().mean(), whole.to(torch.int8)),
        )

    arguments = torch.tensor([0, 100, 255], dtype=torch.uint8), torch.tensor([-7, 0, 2**40 + 1])
    agrees(function, (*arguments, torch.tensor([True, False, True]), torch.tensor([0.1, 0.5, -0.25]).half()))


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        agrees(perceptron(), torch.randn(4, 6), tolerance=2e-2)


@pytest.mark.parametrize("freeze", [False, True])
def test_inference_mode(freeze):
    with torch.inference_mode():
        agrees(perceptron(), torch.randn(4, 6), freeze=freeze)


def test_random_numbers_follow_torchs_seed():
    record = agrees(lambda x: (F.dropout(x, 0.5) + torch.rand_like(x), torch.randint(9, (4,))), torch.randn(5, 7))
    assert not record.opaque


def test_control_flow():
    def function(x, limit):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        return torch.while_loop(lambda i, y: i < limit, lambda i, y: (i + 1, y * 2 + x), (torch.tensor(0), y))

    agrees(function, (torch.ones(3), torch.tensor(3)), (-torch.ones(5), torch.tensor(0)), dynamic=True, fullgraph=True)


def test_a_loop_that_reads_a_number_on_each_trip():
    def function(count):
        return torch.while_loop(lambda i: torch.full((), i.item()) < 5, lambda i: (i + 2,), (count,))

    agrees(function, torch.tensor(0), torch.tensor(7), fullgraph=True)


def test_many_threads():
    module = perceptron()
    ours, inputs = compiled(module, dynamic=True), [torch.randn(rows, 6) for rows in range(7, 40)]
    ours(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(torch.no_grad()(ours), inputs)), [module(x) for x in inputs])


def test_on_torchs_own_kernels():
    pytest.importorskip("mindrt_torch_cuda")
    module = nn.Sequential(perceptron(), Special())
    agrees(module, torch.randn(6, 4).t(), device="torch-cpu", device_options={}, fallback=True)


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
def test_the_device_follows_the_tensors(freeze):
    calls = [torch.randn(6, rows, device="cuda").t() for rows in (4, 9)]
    record = agrees(
        nn.Sequential(perceptron(), Special()).cuda(), *calls, freeze=freeze, device_options={}, fallback=True
    )
    assert "on cuda" in record.explain()


class Special(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1) * 2


SPECIAL = rf"aten\.lgamma node '1' at .*test_backend\.py:{Special.forward.__code__.co_firstlineno + 1}"


def test_an_operator_that_mindrt_lacks_is_opaque(caplog):
    with caplog.at_level(logging.WARNING, "mindrt"):
        record = agrees(
            nn.Sequential(nn.Tanh(), Special()), torch.randn(3), torch.randn(5), fallback=True, dynamic=True
        )
    assert len(record.opaque) == len(caplog.records) == 1
    for text in (record.opaque[0], record.explain(), record.models[0].explain(), caplog.text):
        assert re.search(SPECIAL, text)


def test_without_fallback_it_raises():
    with pytest.raises(mindrt.UnsupportedError, match=SPECIAL):
        compiled(nn.Sequential(nn.Tanh(), Special()), fallback=False)(torch.randn(3))


@torch.library.custom_op("mindrt_tests::accumulate", mutates_args=("total",))
def accumulate(x: torch.Tensor, total: torch.Tensor, times: int) -> torch.Tensor:
    total.add_(x.sum() * times)
    return x.clone()


accumulate.register_fake(lambda x, total, times: torch.empty_like(x))


def test_a_custom_operator_that_writes_to_its_argument():
    calls = [(torch.randn(size), torch.zeros(2)) for size in (3, 5)]
    agrees(lambda x, total: accumulate(x * 2, total, len(x)) + total[0], *calls, fallback=True, dynamic=True)


def test_an_operator_with_an_effect():
    module = nn.Linear(3, 3)
    ours = compiled(lambda x: torch.linalg.inv(x) @ module.weight, freeze=True, **PLAIN_KERNELS)
    assert_close(ours(torch.eye(3) * 2), module.weight / 2)
    with pytest.raises(mindrt.RunError, match=r"_linalg_check_errors at .*singular"):
        ours(torch.zeros(3, 3))


def test_complex_numbers_pass_between_opaque_nodes():
    def function(x, turns):
        rotated = torch.view_as_complex(x.view(-1, 2, 2) + 1) * turns.conj()
        return torch.view_as_real(rotated).flatten(1) * 2, torch.fft.rfft(x).t(), rotated.real

    agrees(function, (torch.randn(3, 4), torch.randn(2, dtype=torch.complex64)), fallback=True)


def test_a_graph_that_cannot_be_expressed_runs_in_torch():
    def function(x):
        return x.as_strided((4,), (1,)) + 1

    x = torch.arange(9.0)[::3]
    with dynamo.record() as record:
        assert_close(compiled(function)(x), function(x))
    assert not record.models and "outside its tensor" in record.explain()


@pytest.mark.parametrize("index", [10, -1])
def test_a_bad_index_names_the_module_and_the_line(index):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList([nn.Embedding(10, 4)])

        def forward(self, words):
            return self.tables[0](words) + 1

    ours, line = compiled(Reader()), Reader.forward.__code__.co_firstlineno + 1
    with pytest.raises(mindrt.InputError, match=rf"aten\.embedding node 'tables\.0' at .*test_backend\.py:{line}\b"):
        ours(torch.tensor([1, index]))
    assert ours(torch.tensor([1, 2])).shape == (2, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frozen": True}, "no option 'frozen'"), ({"freeze": 1}, "freeze"), ({"cache": "folder"}, "takes no cache")],
)
def test_bad_options(options, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(torch.sin, **options)(torch.ones(2))
