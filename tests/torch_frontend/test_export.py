"""`mindrt.load` on exported programs and `.pt2` files."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.utils._pytree import tree_leaves

import mindrt
from tests.torch_frontend.compare import PLAIN_KERNELS, assert_close


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def load(module, example, sizes=None, **options):
    module = module if isinstance(module, nn.Module) else Function(module)
    program = export(module, (example,), dynamic_shapes=sizes and (sizes,))
    return mindrt.load(program, **{"fallback": False, **PLAIN_KERNELS, **options})


def assert_agrees(model, module, *inputs):
    for x in inputs:
        results = model.run(dict.fromkeys(model.inputs, x.numpy()))
        with torch.no_grad():
            assert_close(list(map(torch.from_numpy, results.values())), tree_leaves(module(x)), strides=False)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.places = nn.Parameter(torch.randn(16, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, words, scale=2):
        states = self.layer(self.embedding(words) * scale + self.places[: words.shape[1]])
        return {"states": states, "pooled": states[:, 0]}


@pytest.fixture(scope="module")
def encoder():
    module, sizes = Encoder().eval(), {0: Dim("batch"), 1: Dim("length", min=3, max=16)}
    program = export(module, (torch.randint(11, (2, 5)), 2), dynamic_shapes=(sizes, None))
    return module, program, mindrt.load(program, fallback=False)


def test_dynamic_dimensions(encoder):
    module, _, model = encoder
    assert str(model.inputs) == "{'words': int64[batch, length]}"
    assert str(model.outputs) == "{'states': float32[batch, length, 8], 'pooled': float32[batch, 8]}"
    compiles = model.stats().compiles
    assert_agrees(model, module, *(torch.randint(11, shape) for shape in ((1, 3), (4, 16), (3, 3))))
    assert model.stats().compiles == compiles and "attention" in model.explain()


@pytest.mark.parametrize(("length", "message"), [(2, "'length' must be at least 3"), (17, "must be at most 16")])
def test_ranges_are_enforced(encoder, length, message):
    with pytest.raises(mindrt.InputError, match=message):
        encoder[2].run({"words": np.zeros((2, length), np.int64)})


def test_errors_name_the_module_and_the_line(encoder):
    line = Encoder.forward.__code__.co_firstlineno + 1
    with pytest.raises(mindrt.InputError, match=rf"node 'embedding' at .*test_export\.py:{line}\b.*index 11"):
        encoder[2].run({"words": np.full((2, 4), 11)})


def test_pickling(encoder):
    module, _, model = encoder
    twin = pickle.loads(pickle.dumps(model))
    assert twin.inputs == model.inputs and twin.outputs == model.outputs
    assert_agrees(twin, module, torch.randint(11, (3, 7)))


def test_a_file_must_be_trusted(tmp_path):
    module, path = nn.Linear(3, 2), tmp_path / "linear.pt2"
    torch.export.save(export(module, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("batch", max=9)},)), path)
    for source in (path, str(path), path.read_bytes()):
        with pytest.raises(mindrt.ModelError, match=r"pickle can run any code.*trusted=True"):
            mindrt.load(source)
        model = mindrt.load(source, trusted=True, **PLAIN_KERNELS)
        assert_agrees(model, module, torch.randn(1, 3), torch.randn(9, 3))
    with pytest.raises(mindrt.InputError, match="at most 9"):
        model.run({"input": np.zeros((10, 3), np.float32)})


def test_files_that_are_not_programs(tmp_path):
    (tmp_path / "empty.pt2").touch()
    torch.save({"weight": torch.ones(2)}, weights := io.BytesIO())
    for source in (tmp_path / "empty.pt2", tmp_path / "missing.pt2", weights.getvalue()):
        with pytest.raises(mindrt.ModelError, match="cannot read"):
            mindrt.load(source, trusted=True)


def test_other_sources_do_not_import_torch():
    script = """
import sys
from mindrt.frontends.torch import open_source
from mindrt.options import Options
assert all(open_source(source, Options()) is None for source in ("model.onnx", b"", b"PK", object()))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_weights_are_copied():
    module, x = nn.Linear(30, 20), torch.randn(4, 30)
    program, before = export(module, (x,)), module(x).detach()
    model = mindrt.load(program, **PLAIN_KERNELS)
    module.weight.data.zero_()
    assert_agrees(model, lambda x: before, x)
    assert_close(program.module()(x), module(x))


def test_derived_dimensions():
    def pairs(x):
        return x[1:].view(-1, 2).sum(1)

    model = load(pairs, torch.randn(7), {0: 2 * Dim("half", max=50) + 1})
    assert_agrees(model, pairs, torch.randn(5), torch.randn(21))
    with pytest.raises(mindrt.InputError, match=r"8 does not fit the size 2\*half \+ 1"):
        model.run({"x": np.zeros(8, np.float32)})


def test_sizes_that_depend_on_data():
    def function(x):
        count = (x > 1).sum().item()
        torch._check(count < 5)
        return x[x > 0] * 2, x.nonzero(), torch.arange(count)

    model = load(function, torch.randn(4, 3), {0: Dim("rows")})
    assert_agrees(model, function, torch.randn(2, 3), torch.zeros(5, 3))
    with pytest.raises(mindrt.InputError, match="assertion failed"):
        model.run({"x": np.full((2, 3), 2, np.float32)})


def test_updated_buffers_are_inputs_and_outputs():
    module, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    model = load(module, x)
    results = model.run({"input": x, **dict(module.named_buffers())})
    assert_close(torch.from_numpy(results["output_0"]), module(x).detach())
    for name, buffer in module.named_buffers():
        assert_close(torch.from_numpy(results[f"updated_{name}"]), buffer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(3, 4, batch_first=True, proj_size=2, bias=False),
        lambda: nn.GRU(3, 4, 2, batch_first=True, bidirectional=True),
        lambda: nn.RNN(3, 4, batch_first=True, nonlinearity="relu"),
    ],
    ids=["lstm", "projecting", "gru", "rnn"],
)
def test_recurrent_layers(make):
    module = make().eval()
    model = load(module, torch.randn(2, 5, 3), {0: Dim("batch")})
    assert_agrees(model, module, torch.randn(1, 5, 3), torch.randn(4, 5, 3))


def test_attention_of_any_rank():
    def function(x):
        flat = F.scaled_dot_product_attention(x[0, 0], x[0, 1], x[1, 0], is_causal=True)
        return flat, F.scaled_dot_product_attention(x, x[:1], x[:, :1], x[..., :1, :5] > -1)

    x = torch.randn(2, 2, 3, 5, 6)
    assert_agrees(load(function, x), function, x)


def test_opaque_nodes():
    x = torch.rand(4)
    assert_agrees(load(lambda x: x.digamma() + 1, x, {0: Dim("size")}, fallback=True), lambda x: x.digamma() + 1, x[:3])
    with pytest.raises(mindrt.UnsupportedError, match=r"aten\.digamma.*aten\.lgamma"):
        load(lambda x: x.digamma() + x.lgamma(), x)
