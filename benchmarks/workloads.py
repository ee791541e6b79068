"""The CPU workloads: what each asks of which model, its target, and the work that no runtime can avoid."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks import zoo
from benchmarks.engines import Narrow, Run
from benchmarks.zoo import Feeds

MASK = "attention_mask"

Draw = Callable[..., Feeds]
"""Takes sizes, and gives fresh random feeds for the workload's model."""
Requests = Generator[Feeds, list[np.ndarray], None]
"""Yields feeds without end, and is sent each one's outputs."""
Script = Callable[[Draw, np.random.Generator], Requests]


@dataclass(frozen=True)
class Workload:
    model: str
    script: Script
    requests: int
    """In one turn: about half a second's worth."""
    target: float
    """The faster peer's time over mindrt's."""
    operations: Callable[[np.ndarray, Feeds], float] | None = None
    """The multiplications and additions of a request's products, from its first output and its feeds."""
    weight_bytes: float = 0
    """What a request must read from memory, at the narrowest width that holds the weights exactly."""
    narrow: Narrow | None = None
    target_without_dots: float | None = None
    """The target on a processor that has no dot product of bytes, if that is another."""
    tolerance: float | None = None
    """What the error may be, if not that of the peers' model."""
    skip_padding: str | None = None
    """mindrt's option. Answers are then compared only where that input is not 0."""

    @property
    def peers_model(self) -> str:
        return (self.narrow and self.narrow.peers_model) or self.model


def in_bytes(model: str, script: Script, requests: int, targets: tuple[float, float], **how: str) -> Workload:
    """The targets are with a dot product of bytes, and with AVX2 alone."""
    return Workload(model, script, requests, targets[0], narrow=Narrow(**how), target_without_dots=targets[1])


def in_bfloat16(model: str, script: Script, requests: int) -> Workload:
    """OpenVINO computes in bfloat16 by itself, where the processor has that."""
    return Workload(model, script, requests, 1.1, narrow=Narrow("bfloat16"), tolerance=0.05)


@dataclass(frozen=True)
class Turn:
    seconds: list[float]
    operations: list[float]
    answer: np.ndarray
    """The last request's first output, which depends on any state fed back before it."""


def play(workload: Workload, run: Run, seed: int) -> Turn:
    """The same seed gives every engine the same requests."""
    random = np.random.default_rng(seed)
    requests = workload.script(lambda *sizes: zoo.MODELS[workload.model].draw(random, *sizes), random)
    seconds, operations, outputs = [], [], None
    for _ in range(workload.requests):
        feeds = requests.send(outputs)
        start = time.perf_counter()
        outputs = run(feeds)
        seconds.append(time.perf_counter() - start)
        operations.append(workload.operations(outputs[0], feeds) if workload.operations else 0)
    wanted = feeds[workload.skip_padding] != 0 if workload.skip_padding else ...
    return Turn(seconds, operations, outputs[0][wanted])


def fixed(*sizes: int) -> Script:
    def script(draw: Draw, _: np.random.Generator) -> Requests:
        while True:
            yield draw(*sizes)

    return script


def ragged(draw: Draw, random: np.random.Generator) -> Requests:
    """32 sentences padded to 128 tokens. The first is full, and the lengths of the others are log-normal."""
    while True:
        lengths = random.lognormal(3.3, 0.7, (32, 1)).clip(4, 128).astype(int)
        lengths[0] = 128
        mask = (np.arange(128) < lengths).astype(np.int64)
        yield {**draw(32, 128), "input_ids": random.integers(1000, 30000, mask.shape) * mask, MASK: mask}


def varying(*ranges: range) -> Script:
    """A batch of one, with each further size drawn anew for every request."""

    def script(draw: Draw, random: np.random.Generator) -> Requests:
        while True:
            yield draw(1, *(int(random.choice(sizes)) for sizes in ranges))

    return script


def decoding(draw: Draw, random: np.random.Generator, first: tuple[int, int] = (1, 64)) -> Requests:
    """One token a step. The `first` request has so many new tokens and cached ones."""
    feeds = draw(1, *first)
    while True:
        _, *caches = yield feeds
        past = caches[0].shape[2]
        feeds = {
            "input_ids": random.integers(1000, 30000, (1, 1)),
            "attention_mask": np.ones((1, past + 1), np.int64),
            "position_ids": np.array([[past]]),
            **dict(zip(zoo.cache_names("past_key_values"), caches, strict=True)),
        }


def listening(draw: Draw, _: np.random.Generator) -> Requests:
    feeds = draw(1)
    while True:
        outputs = yield feeds
        feeds = {**draw(1), "state": outputs[1]}


def transformer(weights: float, layers: int, width: int) -> Callable[[np.ndarray, Feeds], float]:
    """Each token meets every weight of the products, and in each layer attends to every position."""
    return lambda _, feeds: (
        feeds["input_ids"].size * (2 * weights + 4 * layers * width * feeds["attention_mask"].shape[1])
    )


def per_element(name: str, operations: float) -> Callable[[np.ndarray, Feeds], float]:
    return lambda _, feeds: operations * feeds[name].size


IMAGE = 3 * 224 * 224
MINILM = (transformer(10.62e6, 6, 384), 4 * 10.62e6)
AGAINST_PUBLISHED = {"precision": "int8", "peers_model": "minilm-int8"}

WORKLOADS = {
    "minilm-1x16": Workload("minilm", fixed(1, 16), 100, 1.2, *MINILM),
    "minilm-1x128": Workload("minilm", fixed(1, 128), 16, 1.15, *MINILM),
    "minilm-32x128": Workload("minilm", fixed(32, 128), 2, 1.05, *MINILM),
    "minilm-stream": Workload("minilm", varying(range(4, 129)), 40, 1.2, *MINILM),
    "minilm-bytes-1x128": in_bytes("minilm", fixed(1, 128), 40, (1.8, 1.2), **AGAINST_PUBLISHED),
    "minilm-bytes-32x128": in_bytes("minilm", fixed(32, 128), 2, (1.8, 1.2), **AGAINST_PUBLISHED),
    "minilm-ragged": Workload("minilm", ragged, 3, 3.5, skip_padding=MASK),
    "minilm-ragged-bytes": replace(in_bytes("minilm", ragged, 3, (3.0, 3.0), **AGAINST_PUBLISHED), skip_padding=MASK),
    "reranker": Workload("reranker", ragged, 3, 3.5),
    "minilm-bf16": in_bfloat16("minilm", fixed(32, 128), 3),
    "minilm-int8": in_bytes("minilm-int8", fixed(1, 128), 40, (1.7, 1.1)),
    "resnet50": Workload("resnet50", fixed(1), 8, 1.1, per_element("pixel_values", 8.18e9 / IMAGE), 4 * 25.5e6),
    "resnet50-int8": in_bytes("resnet50-int8", fixed(1), 30, (1.15, 1.0)),
    "resnet50-bytes": in_bytes("resnet50", fixed(1), 20, (1.0, 1.0), precision="int8", peers_model="resnet50-int8"),
    "mobilenet-int8": in_bytes("mobilenet-int8", fixed(1), 80, (1.1, 1.0)),
    "yolov8n": Workload("yolov8n", fixed(1, 320, 320), 30, 1.0),
    "text-recogniser": Workload("text-recogniser", fixed(6, 48, 320), 4, 1.0),
    "whisper-encoder": Workload("whisper-encoder", fixed(1), 3, 1.2),
    "resnet50-bf16": in_bfloat16("resnet50", fixed(1), 16),
    "decode": Workload("smollm2", decoding, 16, 1.6, transformer(134.5e6, 30, 576), 2 * 134.5e6),
    "prefill-int4": in_bytes("smollm2-int4", fixed(1, 256, 0), 2, (1.2, 1.1)),
    "decode-int4": in_bytes("smollm2-int4", partial(decoding, first=(64, 0)), 24, (2.4, 1.7)),
    "piper": Workload("piper", fixed(60), 5, 1.1, lambda speech, _: 0.88e9 + 231e3 * speech.size, 4 * 15.6e6),
    "silero": Workload("silero", listening, 1000, 1.0),
    "log-mel": Workload("log-mel", fixed(1, 160000), 40, 5.0),
    "nemo-features": Workload("nemo-features", fixed(1, 160000), 40, 1.2),
    "kaldi-features": Workload("kaldi-features", fixed(1, 160000), 40, 1.2),
    "wespeaker-features": Workload("wespeaker-features", fixed(1, 160000), 30, 1.2),
    "loop-of-products": Workload("loop-of-products", fixed(1000), 40, 1.2),
}

HELD_OUT = {
    "mobilenet": Workload(
        "mobilenet", varying(range(128, 321), range(128, 321)), 40, 1.0, per_element("pixel_values", 0.6e9 / IMAGE)
    ),
    "distilgpt2": Workload("distilgpt2", varying(range(16, 97)), 6, 1.0, transformer(81.06e6, 6, 768), 4 * 81.06e6),
    "vit-bytes": in_bytes("vit", fixed(1), 6, (1.1, 1.0), precision="int8", peers_model="vit-int8"),
    "vit-int8": in_bytes("vit-int8", fixed(1), 6, (1.1, 1.0)),
    "wav2vec2": Workload(
        "wav2vec2", varying(range(16000, 48001)), 3, 1.0, per_element("input_values", 0.87e6), 4 * 94.4e6
    ),
    "lcnet-int8": in_bytes("lcnet-int8", fixed(1), 80, (1.1, 1.0)),
    # The geometric mean of these five is to be 1.25.
    "text-detector": Workload("text-detector", fixed(1, 736, 736), 4, 1.0),
    "yolox": Workload("yolox", fixed(1, 416, 416), 10, 1.0),
    "picodet": Workload("picodet", fixed(1, 800, 608), 8, 1.0),
    "lcnet": Workload("lcnet", fixed(1), 80, 1.0),
    "basic-pitch": Workload("basic-pitch", fixed(1), 20, 1.0),
}
"""No kernel is tuned on these, so a quick run leaves them out unless they are named."""
