"""Export the zoo's PyTorch models as their users would: `torch.onnx.export` with dynamic sizes."""

import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import transformers

from benchmarks import zoo

Axes = Mapping[str, Mapping[int, str]]

TEXT = {0: "batch", 1: "length"}
IMAGE = {0: "batch", 2: "height", 3: "width"}


class Positional(torch.nn.Module):
    """Gives a Hugging Face model plain tensors for inputs and outputs."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str], call: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.names, self.call = model, names, call

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.call(self.model, **dict(zip(self.names, tensors, strict=True)))


def logits(model: torch.nn.Module, **inputs: torch.Tensor) -> torch.Tensor:
    return model(**inputs).logits


def states(model: torch.nn.Module, **inputs: torch.Tensor) -> torch.Tensor:
    return model(**inputs).last_hidden_state


def export(
    model: torch.nn.Module,
    file: str,
    example: zoo.Feeds,
    axes: Axes,
    call: Callable[..., object] = logits,
    outputs: Sequence[str] = ("logits",),
    traced: bool = False,
) -> None:
    """The example's sizes must be above 1 and unlike each other, or the exporter takes them as fixed or as equal."""
    dynamic = {"dynamic_axes": axes} if traced else {"dynamic_shapes": (tuple(dict(axes[name]) for name in example),)}
    torch.onnx.export(
        Positional(model, list(example), call).eval(),
        tuple(map(torch.from_numpy, example.values())),
        file,
        input_names=list(example),
        output_names=list(outputs),
        dynamo=not traced,
        **dynamic,
    )


def resnet50(file: str) -> None:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, file, zoo.feeds("resnet50", 2, 224, 256), {"pixel_values": IMAGE})


def smollm2(file: str) -> None:
    past = zoo.cache_names("past_key_values")

    def step(model: torch.nn.Module, **inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = [inputs.pop(name) for name in past]
        cache = transformers.DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))
        scores = logits(model, **inputs, past_key_values=cache)
        return scores, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    model = transformers.LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    axes = {
        "input_ids": TEXT,
        "attention_mask": {0: "batch", 1: "total"},
        "position_ids": TEXT,
        **{name: {0: "batch", 2: "past"} for name in past},
    }
    export(model, file, zoo.feeds("smollm2", 2, 5, 7), axes, step, ["logits", *zoo.cache_names("present")])


def whisper(file: str) -> None:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", use_cache=False)
    export(model, file, zoo.feeds("whisper", 2, 5), {"input_features": {0: "batch"}, "decoder_input_ids": TEXT})


def whisper_encoder(file: str) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(model, file, zoo.feeds("whisper-encoder", 2), {"input_features": {0: "batch"}}, states, ["states"])


def vit(file: str) -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(model, file, zoo.feeds("vit", 2), {"pixel_values": {0: "batch"}})


def t5(file: str) -> None:
    """By the older, tracing exporter, which most published files come from. The default one fails on T5."""
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", use_cache=False)
    axes = {"input_ids": TEXT, "attention_mask": TEXT, "decoder_input_ids": {0: "batch", 1: "written"}}
    export(model, file, zoo.feeds("t5", 2, 7, 5), axes, traced=True)


def mobilenet(file: str) -> None:
    """MobileNetV2 from its configuration, with seeded weights."""
    torch.manual_seed(0)
    configuration = transformers.MobileNetV2Config(num_labels=1001, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(configuration)
    # Untrained activations would fade to zero, so batch norm takes its statistics from one batch.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 128, 128))
    export(model, file, zoo.feeds("mobilenet", 2, 224, 256), {"pixel_values": IMAGE})


def distilgpt2(file: str) -> None:
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    export(model, file, zoo.feeds("distilgpt2", 2, 7), {"input_ids": TEXT, "attention_mask": TEXT})


def distilbert(file: str) -> None:
    model = transformers.DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased")
    example = zoo.tokens(np.random.default_rng(0), 2, 7)
    export(model, file, example, {"input_ids": TEXT, "attention_mask": TEXT}, states, ["last_hidden_state"])


def reranker(file: str) -> None:
    model = transformers.BertForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    example = zoo.feeds("reranker", 2, 7)
    export(model, file, example, dict.fromkeys(example, TEXT))


def wav2vec2(file: str) -> None:
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export(model, file, zoo.feeds("wav2vec2", 2, 8000), {"input_values": {0: "batch", 1: "samples"}})


RECIPES = {
    recipe.__name__: recipe
    for recipe in (
        resnet50,
        smollm2,
        whisper,
        whisper_encoder,
        vit,
        t5,
        mobilenet,
        distilgpt2,
        distilbert,
        reranker,
        wav2vec2,
    )
}

if __name__ == "__main__":
    RECIPES[sys.argv[1]](sys.argv[2])
