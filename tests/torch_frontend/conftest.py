import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_torch():
    """Torch keeps compiled code for each function, and remembers which of its sizes have changed."""
    torch.compiler.reset()
    torch.manual_seed(0)
