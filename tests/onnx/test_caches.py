"""Caches that a state extends in place, against the same model with its caches fed back by hand."""

import numpy as np
import onnx
import pytest

import mindrt
from mindrt.backend import KernelCallbacks
from mindrt.loading.ahead import compile_ahead
from mindrt.observers import Observer
from mindrt.options import Options
from mindrt.serving.rooms import Room
from tests import least_backend
from tests.core.probe import raiser
from tests.onnx.making import assert_same, model

ATTENDING = model("""
    step (float[batch, 2, n, 8] x, float[batch, 2, past, 8] keys, float[batch, 2, 8, past] values, float[1] count)
        => (y, all_keys, all_values, next, newest) {
        one = Constant <value = float {1}> ()
        key = Tanh(x)
        value = Transpose <perm = [0, 1, 3, 2]> (x)
        all_keys = Concat <axis = 2> (keys, key)
        all_values = Concat <axis = 3> (values, value)
        across = Transpose <perm = [0, 1, 3, 2]> (all_keys)
        down = Transpose <perm = [0, 1, 3, 2]> (all_values)
        scores = MatMul(x, across)
        weights = Softmax(scores)
        y = MatMul(weights, down)
        next = Add(count, one)
        newest = Transpose <perm = [1, 0, 2, 3]> (all_keys)
    }""")
FOLLOWS = {"keys": "all_keys", "values": "all_values", "count": "next"}
GROUPED = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
    step (float[batch, n, 32] x, float[batch, 1, past, 8] keys, float[batch, 1, past, 8] values,
          int32[batch] last, int32 total) => (y, all_keys, all_values) {
        y, all_keys, all_values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (x, "", "", keys, values, last, total)
    }""")


def zeros(*shape):
    return np.zeros(shape, np.float32)


class Pair:
    """A state, and beside it the values that it should have."""

    def __init__(self, loaded, held, state=None):
        self.model = loaded
        self.held = dict(held)
        self.state = state or loaded.new_state({name: FOLLOWS[name] for name in held}, held)

    def step(self, feeds, **options):
        expected = self.model.run({**feeds, **self.held})
        results = self.model.run(feeds, state=self.state, **options)
        assert_same(list(results.values()), [expected[name] for name in results])
        self.held = {name: expected[FOLLOWS[name]] for name in self.held}
        for array in results.values():
            array[...] = np.nan
        self.check()

    def check(self):
        assert_same([self.state[name] for name in self.held], list(self.held.values()))

    def copy(self):
        return Pair(self.model, self.held, self.state.copy())


def attending(source=ATTENDING, batch=2, **options):
    held = {"keys": zeros(batch, 2, 0, 8), "values": zeros(batch, 2, 8, 0), "count": zeros(1)}
    return Pair(mindrt.load(source, **options), held)


def tokens(random, count=1, batch=2):
    return {"x": random.standard_normal((batch, 2, count, 8), np.float32)}


def grouped(random, count, last, total):
    x = random.standard_normal((len(last), count, 32), np.float32)
    return {"x": x, "last": np.array(last, np.int32), "total": np.array(total, np.int32)}


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def moves(monkeypatch):
    """The capacity of each buffer that the keys have been copied to."""
    capacities = []
    around = Room.around

    def counting(cache, contents, capacity, device):
        capacities.extend([capacity] * (cache.input == "keys"))
        return around(cache, contents, capacity, device)

    monkeypatch.setattr(Room, "around", counting)
    return capacities


@pytest.mark.parametrize(
    "options", [{}, {"strategy": "per-kernel"}, {"device_options": {"native": False}}, {"device": "torch-cpu"}], ids=str
)
def test_a_concatenated_cache_moves_only_when_its_room_doubles(options, random, moves):
    if "device" in options:
        pytest.importorskip("torch")
    pair = attending(**options)
    compiles = pair.model.stats().compiles
    for count in (5, 0, 3, *[1] * 40, 700):
        pair.step(tokens(random, count))
    assert moves == [16, 34, 70, 1496]
    assert pair.model.stats().compiles == compiles


def test_the_buffer_stays_where_it_is(random):
    pair = attending()
    addresses = set()
    for _ in range(8):
        pair.step(tokens(random), outputs=["y"])
        addresses.add(pair.state._snapshot.rooms.by_name["keys"].buffer.array.ctypes.data)
    assert len(addresses) == 1


def test_a_device_that_cannot_write_in_place_carries_the_cache(random, moves):
    pair = attending(device="least", plugins=[least_backend])
    pair.step(tokens(random, 3))
    pair.step(tokens(random))
    assert moves == []


def test_any_mix_of_runs_copies_resets_and_failures_keeps_each_state_right(random):
    first = attending()
    pairs = [first.copy()]
    for _ in range(150):
        pair = pairs[random.integers(len(pairs))]
        feeds = tokens(random, random.integers(4))
        match random.integers(8):
            case 0:
                pairs.append(pair.copy())
            case 1:
                pair.state.reset()
                pair.held = first.held
            case 2:
                with pytest.raises(mindrt.RunError):
                    pair.model.run(feeds, state=pair.state, observers=[FailingAfterAWrite()])
            case 3:
                pair.step(feeds, outputs=["all_keys"])
            case _:
                pair.step(feeds)
        for each in pairs[-5:]:
            each.check()


class FailingAfterAWrite(Observer):
    def mindrt_kernel_callbacks(self, context):
        return KernelCallbacks(after=lambda event: "write_rows" in event.kernel and raiser(ValueError())())


def test_a_refused_run_names_the_cache_and_costs_no_copy(random, moves):
    pair = attending()
    pair.step(tokens(random, 3))
    with pytest.raises(mindrt.InputError, match=r"input 'keys' is float32\[2, 2, 3, 8\], but 'batch' is 1"):
        pair.model.run(tokens(random, batch=1), state=pair.state)
    with pytest.raises(mindrt.InputError, match=r"input 'x' .* has 4 axes"):
        pair.model.run({"x": zeros(2)}, state=pair.state)
    pair.step(tokens(random))
    assert moves == [16]


def test_rooms_count_against_the_memory_limit_and_shrink_to_fit_it(random, moves):
    row = 2 * 2 * 2 * 8 * 4
    held = {"keys": zeros(2, 2, 1000, 8), "values": zeros(2, 2, 8, 1000), "count": zeros(1)}
    loaded = mindrt.load(ATTENDING, memory_limit=2800 * row)
    state = loaded.new_state(FOLLOWS, held)
    for _ in range(20):
        loaded.run(tokens(random), state=state, outputs=["y"])
    (capacity,) = moves
    loaded.trim()
    assert 1020 < capacity < 1300
    assert loaded.stats().bytes_held == (1000 + capacity) * row + 8
    with pytest.raises(mindrt.OutOfMemoryError, match="the state needs"):
        loaded.run(tokens(random, 2000), state=state, outputs=["y"])
    assert state["keys"].shape == (2, 2, 1020, 8)


@pytest.mark.parametrize("options", [{}, {"device_options": {"native": False}}, {"device": "torch-cpu"}], ids=str)
@pytest.mark.parametrize("length", [0, 40], ids=["growing", "allocated"])
def test_grouped_attention_appends_in_place(length, options, random, moves):
    if "device" in options:
        pytest.importorskip("torch")
    pair = Pair(mindrt.load(GROUPED, **options), dict.fromkeys(("keys", "values"), zeros(2, 1, length, 8)))
    pair.step(grouped(random, 4, [3, 3], 4))
    for last in range(4, 30):
        pair.step(grouped(random, 1, [last, last], last + 1))
    assert moves == ([88] if length else [16, 34])


def test_grouped_attention_may_go_back_over_filled_rows(random, moves):
    pair = Pair(mindrt.load(GROUPED), dict.fromkeys(("keys", "values"), zeros(2, 1, 0, 8)))
    pair.step(grouped(random, 4, [1, 3], 4))
    prompt = pair.copy()
    # The shorter sequence first writes over its padding.
    for step in range(8):
        pair.step(grouped(random, 1, [2 + step, 4 + step], 5 + step))
    assert len(moves) == 2
    before = pair.copy()
    pair.step(grouped(random, 1, [3, 3], 4))
    pair.step(grouped(random, 1, [4, 4], 100))
    for untouched in (prompt, before):
        with pytest.raises(mindrt.RunError):
            pair.model.run(grouped(random, 1, [4, 4], 13), state=untouched.state, observers=[FailingAfterAWrite()])
        with pytest.raises(mindrt.InputError):
            pair.model.run(grouped(random, 1, [50, 50], 51), state=untouched.state)
        untouched.check()
        untouched.step(grouped(random, 1, [4, 4], 13))


def test_a_folder_that_was_compiled_ahead_has_the_program_with_rooms(tmp_path, random, moves):
    path = tmp_path / "model.onnx"
    onnx.save(ATTENDING, path)
    compile_ahead(path, Options(), tmp_path / "folder", [None])
    pair = attending(path, cache=tmp_path / "folder")
    for _ in range(3):
        pair.step(tokens(random, 2))
    assert (pair.model.stats().compiles, moves) == (0, [16])


def test_a_load_with_a_folder_keeps_the_program_with_rooms(tmp_path, random):
    attending(cache=tmp_path)
    pair = attending(cache=tmp_path)
    pair.step(tokens(random, 2))
    assert pair.model.stats().compiles == 0
    pair.step(tokens(random), outputs=["y"])


def test_the_program_with_rooms_shares_the_packed_weights(random):
    source = model("""
        step (float[n, 256] x, float[past, 256] keys) => (y, all_keys) {
            key = MatMul(x, weights)
            all_keys = Concat <axis = 0> (keys, key)
            y = ReduceSum(all_keys)
        }""")
    weights = random.standard_normal((256, 256), np.float32)
    source.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    pair = Pair(mindrt.load(source), {"keys": zeros(0, 256)})
    pair.step({"x": np.eye(2, 256, dtype=np.float32)})
    builds = (pair.model._main, *pair.model._variants.values())
    calls = [call for it in builds for kernel in it.build.program.kernels for call in getattr(kernel, "calls", ())]
    held = {it.ctypes.data for call in calls for it in call.arguments if getattr(it, "nbytes", 0) >= weights.nbytes}
    assert (len(builds), len(held)) == (2, 1)
