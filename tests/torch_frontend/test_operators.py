"""Torch's own operator samples, and the operators that have none."""

import re

import pytest
import torch
import torch.nn.functional as F

from mindrt.frontends.torch.registry import CONVERTERS
from mindrt.options import Options
from tests.torch_frontend import samples
from tests.torch_frontend.compare import PLAIN_KERNELS, agrees, assert_close

aten = torch.ops.aten

QUICK = """
    add div.floor_rounding pow clamp where eq __getitem__ index_put scatter_reduce.mean gather slice_scatter unfold roll
    diagonal cat as_strided searchsorted var_mean max.reduction_with_dim topk cumsum addmm matmul log_softmax
    native_layer_norm nn.functional.group_norm nn.functional.conv_transpose1d nn.functional.max_pool2d
    nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d nn.functional.pad.constant nn.functional.elu
""".split()  # noqa: SIM905

ALL_OPAQUE = re.compile(r"(linalg\.(?!vector_norm)|fft|special\.(?!entr|xlog)|sparse|jiterator|svd|pca).*")
"""Families that would only run in Torch."""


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
    print(CONVERTERS.keys() - targets - {target.rpartition(".")[0] for target in targets})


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
