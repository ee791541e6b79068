"""What PyTorch's exporters and decompositions really write is recognised, and gives PyTorch's results."""

import io

import numpy as np
import pytest

import mindrt
from tests.graphkernel.harness import kernels

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")
functional = torch.nn.functional
attend = functional.scaled_dot_product_attention


def rms_norm(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def grouped(x, weight):
    shared = x[:, :2, None].expand(-1, -1, 2, -1, -1).reshape(x.shape)
    return attend(x, shared, shared)


def by_hand(x, weight):
    scores = (x @ x.transpose(-2, -1) / 8**0.5).masked_fill(x[:, :1, None, :, 0] > 1, -1e9)
    return scores.softmax(-1) @ x


FUNCTIONS = {
    "layer norm": (lambda x, weight: functional.layer_norm(x, (8,), weight, -weight), "layer_norm"),
    "rms norm": (rms_norm, "rms_norm"),
    "gelu": (lambda x, weight: functional.gelu(x), "gelu"),
    "gelu by tanh": (lambda x, weight: functional.gelu(x, approximate="tanh"), "gelu"),
    "silu": (lambda x, weight: functional.silu(x), "sigmoid multiply"),
    "softmax": (lambda x, weight: x.softmax(-1), "softmax"),
    "attention": (lambda x, weight: attend(x, x, x), "attention"),
    "causal attention": (lambda x, weight: attend(x, x, x, is_causal=True), "attention"),
    "masked attention": (lambda x, weight: attend(x, x, x, x[:, :1, None, :, 0] < 1), "attention"),
    "grouped attention": (grouped, "attention"),
    "attention by hand": (by_hand, "attention"),
}
MASKED = {"masked attention", "attention by hand"}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.linspace(0.5, 2, 8))

    def forward(self, x):
        return self.function(x, self.weight)


SIZES = {"x": {0: "batch", 2: "length"}}


def old_exporter(module, x):
    file = io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False, opset_version=14, input_names=["x"], dynamic_axes=SIZES)
    return file.getvalue()


def new_exporter(module, x):
    return torch.onnx.export(
        module, (x,), dynamo=True, opset_version=18, dynamic_shapes=SIZES, verbose=False
    ).model_proto


def decomposed(module, x):
    """Decomposed as far as PyTorch goes, past its core operators."""
    aten = torch.ops.aten
    further = [aten.native_layer_norm, aten.gelu, aten.silu, aten._softmax, aten._safe_softmax]
    table = {**torch.export.default_decompositions(), **torch._decomp.get_decompositions(further)}
    return torch.export.export(module, (x,)).run_decompositions(table)


@pytest.mark.parametrize("export", [old_exporter, new_exporter, decomposed])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_one_kernel(name, export):
    function, expected = FUNCTIONS[name]
    module, x = Module(function).eval(), torch.randn(2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    model = mindrt.load(export(module, x))
    *for_the_mask, last = kernels(model._main.build.built.graph)
    assert (last, len(for_the_mask)) == (expected, name in MASKED)
    (found,) = model.run({"x": x.numpy()}).values()
    np.testing.assert_allclose(found, module(x).detach().numpy(), atol=1e-5)
