"""The example plugin and the asyncio server."""

import asyncio
import json
import logging
import runpy
import types

import numpy as np
import onnx.parser
import pytest

import mindrt
from benchmarks import zoo

AUDITED = """
<ir_version: 9, opset_import: ["": 18, "example.audit": 1]>
audited (float[n] x) => (float[n] y) {
    doubled = Add(x, x)
    seen = example.audit.Audit<label = "doubled">(doubled)
    y = Softmax(seen)
}
"""


def test_the_audit_plugin(request, caplog):
    plugin = types.SimpleNamespace(
        **runpy.run_path(request.config.rootpath / "examples/mindrt-audit/src/mindrt_audit.py")
    )
    model = mindrt.load(onnx.parser.parse_model(AUDITED), plugins=[plugin])
    with caplog.at_level(logging.INFO):
        assert model.run({"x": [3, 3]})["y"].tolist() == [0.5, 0.5]
    started, doubled, softmax, finished = (message.partition(": ")[2] for message in caplog.messages)
    assert (started, doubled, finished) == ("started", "'doubled' lies in [6, 6]", "finished")
    assert "Softmax" in softmax
    assert softmax.endswith("[0.5, 0.5]")
    with pytest.raises(mindrt.UnsupportedError, match="Audit"):
        mindrt.load(onnx.parser.parse_model(AUDITED))


def test_the_asyncio_server_answers_many_clients(request):
    embedder = runpy.run_path(request.config.rootpath / "examples/serve_asyncio.py")["Embedder"]()

    async def ask(port, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(text.encode() + b"\n")
        answer = json.loads(await reader.readline())
        writer.close()
        return np.array(answer["embedding"]) / np.linalg.norm(answer["embedding"])

    async def clients():
        async with await asyncio.start_server(embedder.converse, "127.0.0.1", 0) as server:
            texts = ["A cat sleeps.", "The kitten is taking a nap on the sofa.", "Interest rates rose."]
            return await asyncio.gather(*(ask(server.sockets[0].getsockname()[1], text) for text in texts))

    cat, kitten, rates = asyncio.run(clients())
    assert cat @ kitten > 0.5 > cat @ rates


@pytest.mark.slow
def test_generating_text_with_state(request, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr("sys.argv", ["", str(zoo.path("smollm2")), "What is the capital of France?"])
    runpy.run_path(request.config.rootpath / "examples/generate_text.py")
    assert capsys.readouterr().out.startswith("The capital of France is Paris.")
