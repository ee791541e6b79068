"""SmolLM2's architecture with seeded weights, exported with a key-value cache, and a loop that decodes with it."""

import io
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers

import mindrt

_SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "initializer_range": 1 / 24,
}
_PAST, _PRESENT = "past_key_values", "present"


class GrowingCache:
    """All that a layer asks of a cache. The library's own changes from release to release."""

    def __init__(self, past: Sequence[torch.Tensor]) -> None:
        self.tensors = list(past)

    def update(
        self, key: torch.Tensor, value: torch.Tensor, layer: int, *unused: object, **ignored: object
    ) -> list[torch.Tensor]:
        for index, new in enumerate((key, value), 2 * layer):
            self.tensors[index] = torch.cat([self.tensors[index], new], 2)
        return self.tensors[2 * layer : 2 * layer + 2]


class CachedStep(torch.nn.Module):
    """Maps tokens, their mask and positions, and the cache to the logits and the longer cache."""

    def __init__(self, model: transformers.LlamaForCausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: torch.Tensor, present: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        body, cache = self.model.model, GrowingCache(past)
        hidden = body.embed_tokens(tokens)
        own = torch.arange(tokens.shape[1]) + past[0].shape[2]
        visible = (torch.arange(present.shape[1]) <= own[:, None]) & (present[:, None, None, :] != 0)
        mask = torch.where(visible, 0.0, torch.finfo(hidden.dtype).min)
        rotations = body.rotary_emb(hidden, positions)
        for layer in body.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rotations, past_key_values=cache)
        return self.model.lm_head(body.norm(hidden)), *cache.tensors


def build(**changes: float) -> transformers.LlamaForCausalLM:
    torch.manual_seed(0)
    configuration = transformers.LlamaConfig(**_SMOLLM2 | changes, attn_implementation="sdpa")
    return transformers.LlamaForCausalLM(configuration).eval().requires_grad_(False)


def export(model: transformers.LlamaForCausalLM) -> bytes:
    """An ONNX file with the usual names. Torch's older exporter needs no further package."""
    settings, file = model.config, io.BytesIO()
    parts = [f"{layer}.{part}" for layer in range(settings.num_hidden_layers) for part in ("key", "value")]
    text = {0: "batch", 1: "length"}
    axes = {"input_ids": text, "attention_mask": {0: "batch", 1: "total"}, "position_ids": text}
    axes |= {f"{_PAST}.{part}": {0: "batch", 2: "past"} for part in parts}
    example = [torch.ones(2, size, dtype=torch.int64) for size in (5, 12, 5)]
    example += [torch.zeros(2, settings.num_key_value_heads, 7, settings.head_dim) for _ in parts]
    names = {"input_names": list(axes), "output_names": ["logits", *(f"{_PRESENT}.{part}" for part in parts)]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(CachedStep(model).eval(), tuple(example), file, **names, dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def whole_pass(model: transformers.LlamaForCausalLM, tokens: np.ndarray) -> np.ndarray:
    """The library's own logits for every position, without a cache."""
    return model(torch.from_numpy(tokens), use_cache=False).logits.numpy()


def decode(model: mindrt.Model, tokens: np.ndarray, prompt: int) -> Iterator[np.ndarray]:
    """The logits for the first `prompt` tokens, and then for each of the others in turn."""
    batch, total = tokens.shape
    caches = {name: type.shape for name, type in model.inputs.items() if name.startswith(_PAST)}
    empty = {name: np.zeros((batch, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}
    state = model.new_state({name: name.replace(_PAST, _PRESENT) for name in caches}, initial=empty)
    for start, end in zip([0, *range(prompt, total)], range(prompt, total + 1), strict=True):
        feeds = {
            "input_ids": tokens[:, start:end],
            "attention_mask": np.ones((batch, end), np.int64),
            "position_ids": np.tile(np.arange(start, end), (batch, 1)),
        }
        yield model.run(feeds, state=state)["logits"]
