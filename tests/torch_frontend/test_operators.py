"""Torch's own operator samples, and the operators that have none."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from mindrt.compat import dynamo
from mindrt.frontends.torch.freezing import Weights
from mindrt.frontends.torch.registry import CONVERTERS
from mindrt.options import Options
from tests.torch_frontend import samples
from tests.torch_frontend.compare import PLAIN_KERNELS, agrees, assert_close

aten, prims = torch.ops.aten, torch.ops.prims

QUICK = """
    add div.floor_rounding pow clamp where eq __getitem__ index_put scatter_reduce.mean gather slice_scatter unfold roll
    diagonal cat as_strided searchsorted var_mean max.reduction_with_dim topk cumsum addmm matmul log_softmax
    native_layer_norm nn.functional.group_norm nn.functional.conv_transpose1d nn.functional.max_pool2d
    nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d nn.functional.pad.constant nn.functional.elu
""".split()  # noqa: SIM905

ALL_OPAQUE = re.compile(r"(linalg\.(?!vector_norm)|fft|special\.(?!entr|xlog)|sparse|jiterator|svd|pca).*")
"""Families that would only run in Torch."""

WITHOUT_SAMPLES = {
    "aten.__lshift__": lambda x: (x * 9).long() << 2,
    "aten.__rshift__": lambda x: (x * 9).long() >> 1,
    "aten._batch_norm_no_update": lambda x: aten._batch_norm_no_update(x, *x[0], x[1, 0] ** 2, 0.1, 0.1)[0],
    "aten._embedding_bag_forward_only": lambda x: F.embedding_bag(torch.tensor([[0, 2], [1, 1]]), x[0]),
    "aten._fused_rms_norm": lambda x: aten._fused_rms_norm(x, [3], x[0, 0], None),
    "aten._int_mm": lambda x: aten._int_mm(*(x * 9).to(torch.int8)),
    "aten._native_batch_norm_legit_no_training": lambda x: aten._native_batch_norm_legit_no_training(
        x, *x[0], x[1, 0] ** 2, 0.1, 0.1
    )[0],
    "aten.empty_permuted": lambda x: torch.empty_permuted((2, 3, 3), (2, 0, 1)).copy_(x),
    "aten.empty_strided": lambda x: torch.empty_strided((2, 3, 3), (1, 2, 6)).copy_(x),
    "aten.masked_select": lambda x: x.masked_select(x[0] > 0),
    "aten.nonzero": lambda x: x.relu().nonzero(),
    "aten.reflection_pad3d": lambda x: F.pad(x[None], (1, 2, 0, 1, 1, 0), "reflect"),
    "aten.replication_pad3d": lambda x: F.pad(x[None], (1, 2, 0, 1, 1, 0), "replicate"),
    "aten.square": lambda x: x.square(),
    "aten.true_divide": lambda x: torch.true_divide(x, 3),
    "aten.unsafe_split_with_sizes": lambda x: aten.unsafe_split_with_sizes(x + 1, [1, 2], 1),
    "aten.view.dtype": lambda x: (x + 1).view(torch.int32),
    "prims.broadcast_in_dim": lambda x: prims.broadcast_in_dim(x, (2, 4, 3, 3), (0, 2, 3)) + 1,
    "prims.convert_element_type": lambda x: prims.convert_element_type(x, torch.float64),
    "prims.iota": lambda x: prims.iota(4, start=3, step=-2, dtype=torch.int32, device=x.device, requires_grad=False),
    "prims.squeeze": lambda x: prims.squeeze(x[:1], (0,)) + 1,
    "prims.sum": lambda x: prims.sum(x, (0, 2)),
    "prims.var": lambda x: prims.var(x, (1,), 1.0),
    "prims.transpose": lambda x: prims.transpose(x, (2, 0, 1)) + 1,
    "prims.view_of": lambda x: prims.view_of(x) + 1,
}
"""Calls on a float32[2, 3, 3], for converters that the samples do not reach."""

TESTED_APART = re.compile(r".*(attention|transformer|lstm|gru|rnn).*")


@pytest.mark.parametrize("name", QUICK)
def test_a_share_of_the_samples(name):
    outcome = samples.check(name, most=3, gradients=True, fallback=False, **PLAIN_KERNELS)
    assert not outcome.failures and outcome.compared


@pytest.mark.parametrize("name", ["nn.functional.pixel_shuffle", "nn.functional.group_norm"])
def test_samples_with_symbolic_sizes(name):
    outcome = samples.check(name, most=2, dynamic=True, gradients=True, fallback=False, **PLAIN_KERNELS)
    assert not outcome.failures and outcome.compared


@pytest.mark.slow
def test_every_converter_agrees_on_the_samples():
    failures, targets = [], set()
    for name, info in samples.operators().items():
        if not ALL_OPAQUE.fullmatch(name):
            dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
            outcome = samples.check(name, dtype, most=3, gradients=True, **PLAIN_KERNELS)
            failures += outcome.failures
            targets |= outcome.targets
    assert not failures
    reached = {*targets, *(target.rpartition(".")[0] for target in targets), *WITHOUT_SAMPLES}
    assert not [name for name in CONVERTERS if name not in reached and not TESTED_APART.fullmatch(name)]


@pytest.mark.parametrize("name", WITHOUT_SAMPLES)
def test_operators_without_samples(name):
    # Prims cannot be made functional, and these others would be taken apart, so they are traced as they stand.
    as_written = name.startswith(("prims", "aten._fused", "aten.square", "aten.true_divide"))
    x, call = torch.randn(2, 3, 3), WITHOUT_SAMPLES[name]
    function = call if as_written else torch.func.functionalize(call)
    graph = make_fx(lambda x: tree_leaves(function(x)), tracing_mode="fake", pre_dispatch=as_written)(x)
    compiled = dynamo._Graph("sample", graph, Options(fallback=False, **PLAIN_KERNELS), Weights())
    assert_close(compiled([x]), call(x))


@pytest.mark.parametrize(
    "attend",
    [
        lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True, scale=0.5),
        lambda *qkv: aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True, scale=0.5),
        lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True, scale=0.5),
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_attention_as_torch_traces_it_for_a_gpu(attend):
    inputs = [torch.randn(2, 3, 5, 8, requires_grad=True) for _ in range(3)]
    ours = samples.on_mindrt(lambda *qkv: attend(*qkv)[0], Options(fallback=False, **PLAIN_KERNELS))(*inputs)
    theirs = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.5)
    assert_close(*((it, torch.autograd.grad(it.square().sum(), inputs)) for it in (ours, theirs)), strides=False)


@torch.no_grad()
def test_the_fused_layers_of_transformers():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True, activation="gelu").eval()
    attention = layer.self_attn
    weights = attention.in_proj_weight, attention.in_proj_bias, attention.out_proj.weight, attention.out_proj.bias

    def function(x, padding):
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        return layer(x, future, padding), aten._native_multi_head_attention(
            x, x, x, 8, 2, *weights, padding, mask_type=1
        )

    record = agrees(function, (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])))
    assert "_transformer_encoder_layer_fwd" in record.explain()


@torch.no_grad()
def test_an_lstm_that_dynamo_is_allowed_to_trace():
    lstm = torch.nn.LSTM(3, 4, bidirectional=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        agrees(lambda x: lstm(x), torch.randn(5, 2, 3), fullgraph=True)


@pytest.mark.parametrize("native", [False, True])
def test_a_bfloat16_transposed_convolution_rounds_no_partial_sum(native):
    """Eager mode is no oracle here, since without oneDNN it does round them."""
    x, weight = torch.randn(2, 4, 5, 5, 5).bfloat16(), torch.randn(4, 2, 4, 5, 6).bfloat16()

    def spread(x, weight):
        return F.conv_transpose3d(x, weight, stride=(2, 1, 1), padding=1, groups=2)

    result = samples.on_mindrt(spread, Options(device_options={"native": native}))(x, weight)
    exact, magnitude = spread(x.double(), weight.double()), spread(x.double().abs(), weight.double().abs())
    terms = weight[:2, 0].numel()
    assert ((result - exact).abs() <= 2**-8 * exact.abs() + terms * 2**-24 * magnitude).all()
