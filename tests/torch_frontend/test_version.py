"""A Torch that is too old gets the version needed, and no failed import from inside it."""

import runpy

import pytest
import torch

import mindrt
from mindrt.compat import dynamo
from mindrt.frontends.torch.version import require_recent_torch


def test_every_way_in_names_the_version(monkeypatch):
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(1),))
    monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    for enter in (
        lambda: runpy.run_path(dynamo.__file__),
        lambda: mindrt.load(program),
        lambda: mindrt.load("model.pt2", trusted=True),
    ):
        with pytest.raises(mindrt.UnsupportedError, match=r"needs torch 2\.9 or later .* this is torch 2\.8\.0\+cpu"):
            enter()


@pytest.mark.parametrize("version", ["2.9.0a0+50eac81.nv25.09", "2.10.0", "3.0.0"])
def test_later_versions_pass(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    assert require_recent_torch() is None
