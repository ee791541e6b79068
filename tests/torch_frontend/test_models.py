"""Models from transformers: tiny ones of many kinds, and four with their real weights."""

import pytest
import torch

import mindrt
from mindrt.compat import dynamo
from tests.torch_frontend.compare import assert_close, compiled

transformers = pytest.importorskip("transformers")

slow = pytest.mark.slow


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 60, (batch, length)), "attention_mask": mask}


def translation(batch, length):
    return {**text(batch, length), "decoder_input_ids": torch.randint(3, 60, (batch, length - 3))}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 5 * length, 4 * length + 1)}


def waveforms(batch, length):
    return {"input_values": torch.randn(batch, 20 * length)}


ENCODER = {
    "vocab_size": 60,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TINY = {
    "bert": (ENCODER, text),
    "llama": ({**ENCODER, "num_key_value_heads": 1}, text),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, images),
    "deberta-v2": (
        {**ENCODER, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        text,
    ),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
    "wav2vec2": ({**ENCODER, "conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}, waveforms),
}
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": text,
    "distilbert/distilgpt2": text,
    "google-t5/t5-small": translation,
    "microsoft/resnet-50": images,
}
SHAPES = ((2, 7), (3, 16), (4, 29))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def tiny(kind):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY[kind][0])).eval()


def assert_matches(module, inputs, **options):
    ours = compiled(module, fallback=False, **options)
    with dynamo.record() as record:
        for shape in SHAPES:
            feeds = inputs(*shape)
            for tensor in feeds.values():
                for axis in (0, 2, 3) if tensor.ndim == 4 else (0, 1):
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
            assert_close(ours(**feeds).last_hidden_state, module(**feeds).last_hidden_state)
    assert record.models and not record.opaque
    return record


@pytest.mark.parametrize("kind", [kind if kind == "bert" else pytest.param(kind, marks=slow) for kind in TINY])
def test_tiny_models(kind):
    assert len(assert_matches(tiny(kind), TINY[kind][1], freeze=True).models) == 1


@slow
def test_an_exported_model():
    module, feeds = tiny("bert"), text(2, 7)
    sizes = dict.fromkeys(feeds, (torch.export.Dim("batch"), torch.export.Dim("length", max=512)))
    model = mindrt.load(torch.export.export(module, (), feeds, dynamic_shapes=sizes), fallback=False)
    for shape in ((1, 3), *SHAPES):
        feeds = text(*shape)
        results = {name: torch.from_numpy(result) for name, result in model.run(feeds).items()}
        expected = dict(module(**feeds))
        assert results.keys() == expected.keys()
        assert_close(results, expected)


@slow
@pytest.mark.parametrize("name", REAL)
def test_real_models(name):
    assert_matches(transformers.AutoModel.from_pretrained(name).eval(), REAL[name])


@slow
def test_generation_gives_the_same_tokens():
    module = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompt = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")("A runtime is", return_tensors="pt")
    expected = module.generate(**prompt, max_new_tokens=16, do_sample=False)
    module.forward = compiled(module.forward, fallback=False)
    with dynamo.record() as record:
        assert module.generate(**prompt, max_new_tokens=16, do_sample=False).tolist() == expected.tolist()
    assert 1 <= len(record.models) <= 3
