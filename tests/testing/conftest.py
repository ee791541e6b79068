"""What onnxruntime answers, for backends to be compared with."""

import pytest

from benchmarks import zoo


@pytest.fixture(scope="package")
def minilm_answers():
    session = pytest.importorskip("onnxruntime").InferenceSession(zoo.path("minilm"))
    requests = [zoo.feeds("minilm", 1, 4), zoo.feeds("minilm", 2, 7)]
    return [(feeds, session.run(None, feeds)[0]) for feeds in requests]
