"""Use one of onnxruntime's client libraries and print its answers: `python -m tests.compat.clients CLIENT RUNTIME`."""

import json
import sys
from pathlib import Path

import numpy as np


def magika():
    from magika import Magika

    files = [
        Path(__file__),
        Path(json.__file__),
        Path("LICENSE"),
        Path("pyproject.toml"),
        Path(sys.executable).resolve(),
    ]
    results = Magika().identify_paths(files)
    return [result.output.label for result in results], [result.score for result in results]


def silero():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, silence = load_silero_vad(onnx=True), np.zeros(12000)
    sound = np.concatenate([silence, *map(vowel, VOWELS), silence, *map(vowel, VOWELS[::-1]), silence])
    audio = torch.tensor(sound, dtype=torch.float32)
    segments = get_speech_timestamps(audio, model) + get_speech_timestamps(audio[::2], model, sampling_rate=8000)
    return segments, model.audio_forward(audio, 16000).flatten().tolist()


VOWELS = [(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410), (530, 1840, 2480)]
"""Formants, in hertz. Noise would give no speech to find."""


def vowel(formants):
    time = np.arange(4000) / 16000
    phase = 2 * np.pi * np.cumsum(130 - 100 * time) / 16000
    gains = {step: sum(1 / (1 + ((120 * step - peak) / 90) ** 2) for peak in formants) / step for step in range(1, 32)}
    return 0.5 * np.hanning(len(time)) ** 0.5 * sum(gain * np.sin(step * phase) for step, gain in gains.items())


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import cached_assets_path

    from benchmarks.zoo import MINILM

    TextEmbedding.add_custom_model(
        MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384, model_file="onnx/model.onnx"
    )
    texts = ["A cat.", "The kitten slept on the windowsill all afternoon.", "Taxes are due in April.", "No", "x " * 90]
    # A cache of its own, since it would take the few files that the zoo has fetched for the whole repository.
    model = TextEmbedding(MINILM, cache_dir=str(cached_assets_path("mindrt", "zoo", "fastembed")))
    vectors = np.array(list(model.embed(texts, batch_size=2)))
    return np.argsort(vectors @ vectors[0]).tolist(), vectors.tolist()


if __name__ == "__main__":
    client, runtime = sys.argv[1:]
    if runtime == "mindrt":
        sys.modules["onnxruntime"] = None  # as if it were not installed
        import mindrt.compat.onnxruntime

        mindrt.compat.onnxruntime.install()
    decisions, numbers = {"magika": magika, "silero_vad": silero, "fastembed": fastembed}[client]()
    print(json.dumps([sys.modules["onnxruntime"].__name__, decisions, numbers]))
