"""Native random numbers: the generator against its published answers, and the draws by their distributions."""

import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import mindrt
from mindrt import operators as op
from mindrt_cpu.native.draws import threefry
from mindrt_cpu.native.program import Buffer
from tests.cpu.direct import buffer, record, run
from tests.cpu.guarded import SIZES, WIDTHS, graph_of, load_guarded


@dataclass(frozen=True)
class Encrypt:
    given: Buffer
    result: Buffer

    def emit(self, k):
        k.split(1)
        given = k.memory(self.given)
        for place, words in enumerate(threefry(given[0], given[1].broadcast(4))):
            k.memory(self.result)[place] = words.lane(3)


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, [0x6B200159, 0x99BA4EFE]),
        (2**64 - 1, 2**64 - 1, [0x1CB996FC, 0xBB002BE7]),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_generator_gives_the_known_answers_of_random123(key, counter, expected):
    result = np.zeros(2, np.uint32)
    run(record(Encrypt(buffer(0, "int64"), buffer(1, "uint32"))), np.array([key, counter], np.uint64), result)
    assert result.tolist() == expected


def drawing(*operators, dtype="float32", seed=None):
    return graph_of(
        lambda x: [it(shape=x.shape, dtype=x.dtype, seeds=op.Seeds(seed)) for it in operators], f"{dtype}[n]"
    )


def draws(model, count, dtype="float32"):
    return list(model.run({"input_0": np.empty(count, dtype)}).values())


@pytest.mark.parametrize("tiles", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions(dtype, tiles):
    model = load_guarded(drawing(op.random_uniform, op.random_normal, dtype=dtype), tiles)
    assert "numpy" not in model.explain() and "one native tape" in model.explain()
    for count in SIZES:
        assert np.isfinite(draws(model, count, dtype)).all()
    count = 40_001
    uniform, normal = draws(model, count, dtype)
    assert uniform.min() >= 0 and uniform.max() < 1
    # No seed can be given, so each bound is one that chance passes less than once in 10**12 times.
    for shares in (uniform, np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in normal])):
        assert np.abs(np.sort(shares) - np.linspace(0, 1, count)).max() < 4 / math.sqrt(count)
        assert len(np.unique(shares)) > 0.99 * count
        for other in (np.roll(shares, lag) for lag in (1, 4, 8, 16, 32, 4096)):
            assert abs(np.corrcoef(shares, other)[0, 1]) < 8 / math.sqrt(count)
    assert abs(np.corrcoef(uniform, np.abs(normal))[0, 1]) < 8 / math.sqrt(count)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_no_two_nodes_runs_threads_or_forks_draw_alike():
    model = mindrt.load(drawing(op.random_uniform, op.random_uniform))
    seen = draws(model, 8)
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    for _ in range(2):
        child = context.Process(target=lambda: queue.put(draws(model, 8)))
        child.start()
        seen += queue.get(timeout=60)
        child.join()
    with ThreadPoolExecutor(1) as pool:
        seen += pool.submit(draws, model, 8).result()
    seen += draws(model, 8)
    assert len({it.tobytes() for it in seen}) == 10


def test_a_seed_gives_the_same_numbers_on_either_kind_of_kernel():
    models = (mindrt.load(drawing(op.random_normal, seed=3), device_options={"native": it}) for it in (True, False))
    np.testing.assert_array_equal(*(draws(model, 9) for model in models))
