"""Most tests of `cuda` run twice: on the double in `double.py`, and under the mark `gpu` on a real one."""

import pytest

pytest.importorskip("torch")

from tests.torch_cuda.double import installed


@pytest.fixture
def double(monkeypatch):
    with installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """Makes `device="cuda"` work."""
    if request.param == "double":
        request.getfixturevalue("double")


@pytest.fixture(params=["interpreted", pytest.param("real", marks=pytest.mark.gpu)])
def generating(request):
    """Options under which generated kernels run."""
    interpreted = {"device": "torch-cpu", "device_options": {"triton": "interpret"}}
    return interpreted if request.param == "interpreted" else {"device": "cuda"}
