"""On real text and pictures, `precision="bfloat16"` loses no more than OpenVINO does. `pytest -s` shows the figures."""

import numpy as np
import pytest

from benchmarks import zoo
from benchmarks.engines import Mindrt, Narrow, openvino_request
from mindrt_cpu.runtime.host import host_target
from tests.models.test_int8_accuracy import paragraphs, tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("+avx512bf16" not in host_target().features, reason="OpenVINO would compute in float32"),
]
pytest.importorskip("openvino")


def check_against_openvino(name, batches, wanted=lambda feeds: ...):
    """Both the root mean square of the error and its largest element, among the results that are `wanted`."""
    path, narrow = zoo.path(name), Narrow("bfloat16")
    ours = Mindrt(path, threads=2, narrow=narrow)
    assert "two bfloat16 at a time" in ours.model.explain()
    exact, *others = (
        np.concatenate([run(feeds)[0][wanted(feeds)] for feeds in batches])
        for run in (Mindrt(path, threads=2), ours, openvino_request(path, threads=2, narrow=narrow))
    )
    own, peers = ((np.linalg.norm(it - exact) / np.linalg.norm(exact), np.abs(it - exact).max()) for it in others)
    print(f"{name}: the relative error is {own[0]:.5f}, and OpenVINO's {peers[0]:.5f}")
    print(f"{name}: the largest difference is {own[1]:.4f}, and OpenVINO's {peers[1]:.4f}")
    assert 0 < own[0] <= peers[0] and own[1] <= peers[1]


def test_minilm():
    encoder, texts, batches = tokenizer(zoo.MINILM), sorted(paragraphs()[:256], key=len), []
    encoder.enable_truncation(128)
    encoder.enable_padding()
    for first in range(0, len(texts), 32):
        encoded = encoder.encode_batch(texts[first : first + 32])
        ids, mask = np.array([(it.ids, it.attention_mask) for it in encoded]).swapaxes(0, 1)
        batches.append({**zoo.feeds("minilm", *ids.shape), "input_ids": ids, "attention_mask": mask})
    check_against_openvino("minilm", batches, wanted=lambda feeds: feeds["attention_mask"] > 0)


def test_resnet50():
    pytest.importorskip("skimage")
    from benchmarks import pictures

    check_against_openvino("resnet50", [{"pixel_values": it} for it in np.split(pictures.crops(36, seed=0), 36)])
