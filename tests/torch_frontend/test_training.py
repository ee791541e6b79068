"""Forward and backward graphs both run on mindrt, and give eager mode's gradients."""

import copy
import logging
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mindrt.compat import dynamo
from tests.torch_frontend.compare import PLAIN_KERNELS, assert_close, compiled, gradients_agree


class LanguageModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding = nn.Embedding(23, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True)
        self.head = nn.Linear(16, 23)
        self.head.weight = self.embedding.weight

    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(words.shape[1] - 1)
        scores = self.head(self.layer(self.embedding(words[:, :-1]), mask, is_causal=True))
        return F.cross_entropy(scores.flatten(0, 1), words[:, 1:].flatten())


@pytest.mark.parametrize(
    ("dropout", "lengths"), [(0.0, [9] * 20), pytest.param(0.1, range(9, 29), marks=pytest.mark.slow)]
)
def test_twenty_steps_give_eager_modes_losses_and_gradients(dropout, lengths):
    theirs = LanguageModel(dropout)
    ours = copy.deepcopy(theirs)
    players = [
        (run, module, torch.optim.SGD(module.parameters(), 0.02, momentum=0.9))
        for run, module in ((compiled(ours, fallback=False), ours), (theirs, theirs))
    ]
    with dynamo.record() as record:
        for step, length in enumerate(lengths):
            words, found = torch.randint(23, (4, length)), []
            for run, module, optimiser in players:
                torch.manual_seed(step)
                optimiser.zero_grad()
                loss = run(words)
                loss.backward()
                found.append([loss, torch.cat([parameter.grad.flatten() for parameter in module.parameters()])])
                optimiser.step()
            assert_close(*found)
    assert len(record.models) == 2 * len(set(lengths[:2])) and "(backward)" in record.explain()


def test_a_convolutional_network_with_batch_norm_and_dropout():
    module = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), nn.Dropout(0.3)),
        *(nn.Conv2d(4, 4, 3, padding=1, groups=2), nn.GroupNorm(2, 4), nn.ConvTranspose2d(4, 2, 3, 2), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)),
    )
    gradients_agree(module, *torch.randn(2, 2, 3, 14, 11))


class Attention(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked
        self.project = nn.Linear(8, 32)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        mask = (x[:, None, None, :, 0] > -1) if self.masked else None
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=not self.masked, enable_gqa=True)


@pytest.mark.parametrize("masked", [False, True])
def test_grouped_attention(masked):
    record = gradients_agree(Attention(masked), torch.randn(2, 5, 8), torch.randn(3, 7, 8), dynamic=masked or None)
    assert not record.opaque


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        gradients_agree(nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 2)), torch.randn(4, 6), tolerance=2e-2)


def test_checkpointing():
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(lambda x: F.linear(x, self.weight, self.bias).tanh(), x, use_reentrant=False).exp()

    gradients_agree(Checkpointed(4, 3), torch.randn(2, 4))


def test_a_result_can_be_updated_in_place_and_used_twice():
    module, x = nn.Linear(4, 3), torch.randn(2, 5, 4)
    found = []
    for run in (compiled(module, **PLAIN_KERNELS), module):
        loss = run(x).relu_().sum() + run(x * 2).square().sum()
        found.append([torch.autograd.grad(loss, module.weight, retain_graph=True) for _ in range(2)])
    assert_close(*found)


def test_freezing_leaves_training_correct(caplog):
    with caplog.at_level(logging.WARNING, "mindrt"):
        gradients_agree(nn.Linear(4, 3), torch.randn(2, 4), freeze=True)
    assert "torch.no_grad()" in caplog.text


@pytest.mark.slow
def test_the_example(request, capsys):
    runpy.run_path(str(request.config.rootpath / "examples/torch_compile.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "compiled: [5, 8]" in printed and "exported: [6]" in printed


class Recurrent(nn.Module):
    """Starts from learned states, and gives those of the outputs, hidden state and cell state that `kept` picks."""

    def __init__(self, kept, **options):
        super().__init__()
        self.layer, self.kept = nn.LSTM(3, 4, **options), kept
        self.states = nn.Parameter(torch.randn(2, self.layer.num_layers * (1 + self.layer.bidirectional), 2, 4))

    def forward(self):
        shape = (2, 3, 3) if self.layer.batch_first else (3, 2, 3)
        outputs, states = self.layer(torch.linspace(-2, 2, 18).reshape(shape), tuple(self.states))
        return torch.cat([each.flatten() for each in (outputs, *states)[self.kept]])


@pytest.mark.parametrize(
    ("kept", "options"),
    [
        (slice(3), {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (slice(1), {"bias": False}),
        (slice(2, 3), {}),
    ],
)
def test_an_lstm_whose_input_needs_no_gradient(kept, options):
    """Torch then traces oneDNN's kernel, and not the steps."""
    module = Recurrent(kept, **options)
    with torch._dynamo.config.patch(allow_rnn=True), dynamo.record() as record:
        results = compiled(module, fullgraph=True, fallback=False, **PLAIN_KERNELS)(), module()
        seed = torch.randn_like(results[0])
        assert_close(*([result, *torch.autograd.grad(result, [*module.parameters()], seed)] for result in results))
    assert "lstm" in record.models[0].explain() and "(backward)" in record.explain()
