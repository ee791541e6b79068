"""Recurrent layers, attention and signals, against onnxruntime."""

import numpy as np
import pytest

import mindrt
from tests.onnx.neural.peer import agree, fixed, integers, normal, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, direction="forward", steps=5, lengths=None):
    count, width, states = 1 + (direction == "bidirectional"), 6 * GATES[kind], 1 + (kind == "LSTM")
    weights = [fixed(normal(count, *shape) / 2) for shape in ((width, 4), (width, 6), (2 * width,))]
    inputs = [normal(steps, 3, 4), *weights, lengths, *(normal(count, 3, 6, seed=seed) for seed in range(states))]
    return inputs, {"hidden_size": 6, "direction": direction, "outputs": 1 + states}


@pytest.mark.parametrize("lengths", [None, np.int32([5, 0, 2])], ids=["whole", "ragged"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_recurrent_layers(kind, direction, lengths):
    inputs, settings = layer(kind, direction, lengths=lengths)
    agree(kind, inputs, **settings)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    ("kind", "unusual"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("RNN", {"activations": ["Relu"]}),
        ("RNN", {"activations": ["ScaledTanh"], "activation_alpha": [0.3], "activation_beta": [2.0]}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.6]}),
    ],
    ids=str,
)
def test_unusual_recurrent_layers(kind, unusual, steps):
    inputs, settings = layer(kind, steps=steps)
    agree(kind, inputs, **settings, **unusual)


def test_peepholes():
    inputs, settings = layer("LSTM", "bidirectional")
    agree("LSTM", [*inputs, fixed(normal(2, 18))], **settings)


def test_a_length_past_the_end_is_refused():
    inputs, settings = layer("GRU", lengths=np.int32([5, 9, 2]))
    with pytest.raises(mindrt.InputError, match="out of range"):
        run("GRU", inputs, **settings)


@pytest.mark.parametrize("settings", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.7}], ids=str)
@pytest.mark.parametrize("mask", [None, normal(3, 7), normal(2, 1, 3, 7) > -1], ids=["none", "floats", "bools"])
def test_attention_with_a_past(mask, settings):
    new, past = (normal(2, 3, 16, seed=seed) for seed in (1, 2)), (normal(2, 2, 4, 8, seed=seed) for seed in (3, 4))
    agree(
        "Attention",
        [normal(2, 3, 32), *new, mask, *past],
        opset=23,
        q_num_heads=4,
        kv_num_heads=2,
        outputs=3,
        **settings,
    )


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    inputs = [normal(2, 3, 16), normal(9, 2), normal(9, 2, seed=1), integers(np.int64, 2, 3, low=0, high=9)]
    agree("RotaryEmbedding", inputs, opset=23, num_heads=2, rotary_embedding_dim=4, interleaved=interleaved)


@pytest.mark.parametrize("length", [None, fixed(5), fixed(12)], ids=["own", "cut", "lengthened"])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 1, 0)])
def test_fourier_transform(parts, inverse, onesided, length):
    agree("DFT", [normal(2, 7, 3, parts), length, fixed(1)], inverse=inverse, onesided=onesided, tolerance=1e-4)


@pytest.mark.parametrize("length", [None, 5, 12, 15])
def test_inverse_transform_to_a_real_signal(length):
    """Against NumPy: onnxruntime departs from it, and from ONNX's reference, when the spectrum is cut."""
    half = normal(2, 7, 2)
    (found,) = run("DFT", [half, length and fixed(length)], inverse=1, onesided=1)
    np.testing.assert_allclose(found[..., 0], np.fft.irfft(half[..., 0] + 1j * half[..., 1], length), atol=1e-6)


def test_short_time_transform():
    agree("STFT", [normal(2, 50, 1), fixed(6), fixed(normal(16)), fixed(16)])


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("kind", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(kind, periodic):
    agree(kind, [fixed(11)], periodic=periodic)


def test_mel_weights():
    agree("MelWeightMatrix", [fixed(40), fixed(400), fixed(16000), fixed(20, np.float32), fixed(7600, np.float32)])
