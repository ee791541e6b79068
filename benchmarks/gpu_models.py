"""The GPU workloads' models, built from their configurations with seeded weights, so that nothing is fetched."""

import io
import warnings

import numpy as np
import torch
import transformers

from benchmarks import zoo

_ENCODERS = {"minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}, "bert": {}}
"""How each differs from BERT-base, which is the default configuration."""


class FirstToken(torch.nn.Module):
    """BERT's vector for the first token. It makes the mask itself: the library's way reads it on the host."""

    def __init__(self, config: transformers.BertConfig) -> None:
        super().__init__()
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        hidden = self.bert.embeddings(input_ids=input_ids, token_type_ids=torch.zeros_like(input_ids))
        added = (1 - attention_mask[:, None, None, :].to(hidden.dtype)) * torch.finfo(hidden.dtype).min
        return self.bert.encoder(hidden, attention_mask=added)[0][:, 0].float()


class Pooled(torch.nn.Module):
    """ResNet's pooled vector, for float32 pixels."""

    def __init__(self, config: transformers.ResNetConfig) -> None:
        super().__init__()
        self.resnet = transformers.ResNetModel(config)
        # Untrained, the default scales double the variance in each block, and float16 overflows.
        for layer in self.resnet.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                torch.nn.init.uniform_(layer.weight, 0.5, 1)
                torch.nn.init.normal_(layer.bias, std=0.1)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.resnet(pixel_values.to(self.resnet.dtype)).pooler_output.flatten(1).float()


def build(name: str, shallow: bool = False) -> torch.nn.Module:
    """`shallow` keeps one layer of each kind, for a dry run on the processor."""
    torch.manual_seed(0)
    if name in _ENCODERS:
        settings = _ENCODERS[name] | ({"num_hidden_layers": 1} if shallow else {})
        module = FirstToken(transformers.BertConfig(**settings, attn_implementation="sdpa"))
    else:
        module = Pooled(transformers.ResNetConfig(**({"depths": [1] * 4} if shallow else {})))
    return module.eval().requires_grad_(False)


def feeds(name: str, batch: int, size: int, seed: int = 0) -> zoo.Feeds:
    """`size` is the length of a text, or the side of an image."""
    random = np.random.default_rng(seed)
    return zoo.tokens(random, batch, size) if name in _ENCODERS else zoo.images(random, batch, size, size)


def export(name: str, module: torch.nn.Module, side: int = 224) -> bytes:
    """An ONNX file for any batch, and any length of text. Torch's older exporter needs no further package."""
    text, file = name in _ENCODERS, io.BytesIO()
    example = feeds(name, 2, 9 if text else side)
    axes = dict.fromkeys(example, {0: "batch", 1: "length"} if text else {0: "batch"})
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.from_numpy, example.values()))
        torch.onnx.export(module, tensors, file, input_names=list(example), dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def least_cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """The worst agreement between a row of one and the same row of the other."""
    a, b = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (actual, expected))
    return float((a * b).sum(1).min())
