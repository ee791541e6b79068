"""What `test_ray` runs inside its namespaces. It refuses to start anywhere else."""

import json
import os
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import ray
from tokenizers import Tokenizer

import mindrt
import mindrt.compat.ray
from benchmarks import zoo
from examples import demo
from mindrt.backend import hookimpl


class Saboteur:
    """A plugin under which the first worker to reach its second batch kills itself."""

    def __init__(self, marker):
        self.marker, self.runs = marker, 0

    @hookimpl
    def mindrt_run_started(self, context):
        assert context.threads == 1
        self.runs += 1
        if self.runs == 2:
            with suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


def data(model_file, _):
    @ray.remote(num_cpus=2)
    def threads_for_two_cpus():
        return mindrt.compat.ray.load(model_file)._options.threads

    assert ray.get(threads_for_two_cpus.remote()) == 2

    # The first blocks have rows of one length, and the others rows of many.
    feeds = [zoo.feeds("minilm", 1, 12 if row < 24 else 3 + row % 5, seed=row) for row in range(48)]
    rows = [{"row": row, **{name: array[0] for name, array in feed.items()}} for row, feed in enumerate(feeds)]
    dataset, saboteur = ray.data.from_items(rows, override_num_blocks=8), Saboteur(Path.home() / "killed")
    # Half a CPU each leaves Ray one to read with.
    results = mindrt.compat.ray.predict(dataset, model_file, batch_size=6, workers=2, num_cpus=0.5, plugins=[saboteur])
    results = results.take_all()

    assert saboteur.marker.exists()
    assert sorted(result["row"] for result in results) == list(range(48))
    model = mindrt.load(model_file)
    for result in results:
        expected = model.run(feeds[result["row"]])["last_hidden_state"][0]
        np.testing.assert_allclose(result["last_hidden_state"], expected, rtol=0, atol=1e-5)

    # With every default, and a model that Ray ships as bytes.
    text = '<ir_version: 9, opset_import: ["": 18]> g (int32[n] id) => (int32[n] y) { y = Neg(id) }'
    negated = mindrt.compat.ray.predict(ray.data.range(500), onnx.parser.parse_model(text).SerializeToString())
    assert sorted((row["id"], row["y"]) for row in negated.take_all()) == [(row, -row) for row in range(500)]


def serve(model_file, tokenizer_file):
    from ray import serve

    from examples.ray_serve import Embedder

    def post(body):
        with urllib.request.urlopen("http://127.0.0.1:8000/", json.dumps(body).encode(), timeout=60) as response:
            return json.load(response)["embedding"]

    serve.run(Embedder.bind(model_file, tokenizer_file))
    for body in ({"text": 3}, {}, []):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(body)
    with ThreadPoolExecutor(len(demo.SENTENCES)) as clients:
        vectors = list(clients.map(post, [{"text": text} for text in demo.SENTENCES]))

    model, tokenizer = mindrt.load(model_file), Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    expected = [demo.embed(model, tokenizer.encode(text).ids) for text in demo.SENTENCES]
    np.testing.assert_allclose(vectors, expected, rtol=0, atol=1e-5)
    serve.shutdown()


if __name__ == "__main__":
    interfaces = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    if [interface["ifname"] for interface in interfaces if interface] != ["lo"]:
        sys.exit("Ray would reach the network from here. Run test_ray.py, which isolates it.")
    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=200 * 2**20)
    try:
        {"data": data, "serve": serve}[sys.argv[1]](*sys.argv[2:])
    finally:
        ray.shutdown()
