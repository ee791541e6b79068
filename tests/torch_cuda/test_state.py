"""A state's caches stay on the device, and one CUDA graph extends those of any state where they lie."""

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt.backend import Symbol
from tests.onnx.test_caches import GROUPED, Pair, grouped, zeros
from tests.torch_cuda.double import Graph
from tests.torch_cuda.graphs import BATCH, LENGTH, assert_close, build, plain, run
from tests.torch_cuda.test_cuda import load

PAST = Symbol("past")
FOLLOWS = {"x1": "output_1", "x2": "output_2"}
SIZE = 16


def decoder(size=SIZE):
    def step(x, keys, values):
        keys, values = op.concat(keys, op.tanh(x), axis=2), op.concat(values, op.sin(x), axis=2)
        return op.attention(x, keys, values, scale=0.3, causal_offset=PAST), keys, values

    return build(step, (BATCH, 1, LENGTH, size), *[(BATCH, 1, PAST, size)] * 2)


class Text:
    """A state, and its caches as plain kernels on the host compute them."""

    def __init__(self, model, seed, size=SIZE):
        self.model = model
        self.size = size
        self.reference = plain(decoder(size))
        self.random = np.random.default_rng(seed)
        self.caches = [zeros(1, 1, 0, size)] * 2
        self.state = model.new_state(FOLLOWS, dict(zip(FOLLOWS, self.caches, strict=True)))

    def add(self, *counts):
        for count in counts:
            x = self.random.standard_normal((1, 1, count, self.size), np.float32)
            expected, *self.caches = run(self.reference, [x, *self.caches])
            assert_close(self.model.run({"x0": x}, state=self.state).values(), [expected])

    def check(self):
        assert_close([self.state[name] for name in FOLLOWS], self.caches)


def test_one_graph_serves_two_states_as_their_rooms_grow(cuda):
    model = load(decoder(), triton=True)
    first, second = Text(model, 0), Text(model, 1)
    first.add(7, 1, 1)
    second.add(1)
    first.add(8, 1)
    second.add(1)
    assert model.stats().captures == 2
    first.check()
    second.check()


def test_a_step_copies_no_cache_and_downloads_only_its_result(double):
    text = Text(load(decoder(), triton=True), 0)
    text.add(1, 1, 14)
    for moves in (True, False):
        double.counts.clear()
        text.add(1)
        # The token is uploaded and copied in, the table is copied, and the result is copied out.
        # A room that is outgrown is made anew and copied.
        assert [double.counts[it] for it in ("launches", "replays", "downloads")] == [4 + 2 * 2 * moves, 1, 1]
    text.check()


@pytest.mark.parametrize("triton", [True, False], ids=["attention of torch", "all of torch"])
def test_rooms_that_torch_reads_are_copied_through_the_graph(cuda, triton):
    model = load(decoder(256), triton)
    texts = [Text(model, seed, 256) for seed in range(3)]
    for text in texts:
        text.add(5)
        text.check()
    assert model.stats().captures == 1


def test_a_dropped_graph_leaves_the_right_rows_in_the_rooms(double, monkeypatch):
    def lose_a_launch(graph, replay=Graph.replay):
        del graph.launches[: next(index for index, it in enumerate(graph.launches) if it[0].__name__ == "<lambda>") + 1]
        replay(graph)

    monkeypatch.setattr(Graph, "replay", lose_a_launch)
    text = Text(load(decoder(), triton=True), 0)
    text.add(1, 1, 1)
    text.check()
    assert (double.counts["replays"], text.model.stats().captures) == (1, 0)
    assert "a graph was dropped" in text.model.explain().partition("with a state")[2]


@pytest.mark.slow
def test_grouped_query_attention_is_replayed(cuda):
    random = np.random.default_rng(0)
    pair = Pair(mindrt.load(GROUPED, device="cuda"), dict.fromkeys(("keys", "values"), zeros(2, 1, 0, 8)))
    pair.step(grouped(random, 4, [3, 3], 4))
    for last in range(4, 9):
        pair.step(grouped(random, 1, [last, last], last + 1))
    assert pair.model.explain().count("1 captured, each for a range of shapes") == 2
