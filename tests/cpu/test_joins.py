"""Parts of a concatenation that other kernels read too are written once, where the result wants them."""

import re
from functools import partial

import numpy as np
import pytest

from mindrt import operators as op
from mindrt.backend import KernelCallbacks
from mindrt.observers import Observer
from tests.cpu.guarded import check, compare, draw, graph_of, load_guarded
from tests.cpu.test_windows import geometry, weights

IMAGE = "float32[n, 16, h, w]"
SIZES = {"n": (0, 1, 2), "h": (1, 2, 13), "w": (1, 7, 20)}


def layer(x, filters=16, window=(3, 3)):
    kernel = weights(filters, x.shape[1], *window) / np.float32(8 * x.shape[1] ** 0.5)
    margin = tuple(size // 2 for size in window)
    return op.tanh(op.convolution(x, kernel, **{**geometry(window, 1, 1), "before": margin, "after": margin}))


def split_block(x, width=16):
    """YOLOv8's C2f."""
    parts = op.split(layer(x, 2 * width, (1, 1)), 1, (width, width))
    for _ in range(2):
        parts.append(op.add(parts[-1], layer(layer(parts[-1], width), width)))
    return layer(op.concat(*parts, axis=1), 8, (1, 1))


def dense_block(x, width=16):
    x = layer(x, width)
    for _ in range(3):
        x = op.concat(x, layer(x, width), axis=1)
    return layer(x)


def pooling_pyramid(x):
    parts = [layer(x)]
    for _ in range(3):
        parts.append(
            op.max_pool(parts[-1], window=(3, 3), **{**geometry((3, 3), 1, 1), "before": (1, 1), "after": (1, 1)})
        )
    return layer(op.concat(*parts, axis=1))


def in_two_concatenations(x):
    shared = layer(x)
    return layer(op.concat(shared, layer(shared), axis=1)), layer(
        op.concat(shared, op.exp(layer(x, 16, (1, 1))), axis=1)
    )


def half_in_another(x):
    shared = layer(x, 32)
    half = op.concat(op.narrow(shared, 1, 0, 16), layer(x, 32, (1, 1)), axis=1)
    return layer(half), layer(op.concat(shared, layer(shared), axis=1))


def also_an_output(x):
    shared = layer(x)
    return op.reshape(shared, shape=(shared.type.size,)), layer(op.concat(shared, layer(shared), axis=1))


def joined_in(model):
    return sum(map(int, re.findall(r"never copied: (\d+)", model.explain())))


@pytest.mark.parametrize(
    ("block", "joined"),
    [
        (split_block, 2),
        (dense_block, 3),
        (pooling_pyramid, 3),
        (in_two_concatenations, 1),
        (half_in_another, 1),
        (also_an_output, 0),
    ],
)
def test_blocks(block, joined):
    assert joined_in(load_guarded(graph_of(block, IMAGE))) == joined
    check(block, IMAGE, sizes=SIZES, examples=6)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_result_may_be_an_output(axis):
    def layers(x):
        first = op.matmul(x, weights(32, 32))
        return op.concat(first, op.matmul(first, weights(32, 32)), axis=axis)

    check(layers, "float32[n, 32]", kernel="never copied: 1")


@pytest.mark.parametrize(
    ("count", "ending"),
    [
        (70, lambda steps: op.concat(*steps, axis=1)),
        (6, lambda steps: op.concat(op.concat(*steps, axis=1), steps[0], axis=1)),
        (6, lambda steps: (op.nonzero(op.pick(steps[-1], 1, 0)), op.concat(*steps, axis=1))),
    ],
    ids=["many", "nested", "on a later tape"],
)
def test_no_room_is_left_that_will_not_be_joined(count, ending):
    def unrolled(x):
        steps = [x]
        for _ in range(count):
            steps.append(op.tanh(op.matmul(steps[-1], weights(32, 32) / 8)))
        return ending(steps[1:])

    model = load_guarded(graph_of(unrolled, "float32[n, 32]"))
    wide = [it for it in model.report().kernels if it.name == "native matmul" and it.results != ("float32[n, 32]",)]
    assert len(wide) <= joined_in(model) + 1
    check(unrolled, "float32[n, 32]", examples=4)


def test_an_observer_sees_no_leftovers():
    class Finite(Observer):
        def mindrt_kernel_callbacks(self, context):
            return KernelCallbacks(after=lambda event: seen.extend(context.read(it).sum() for it in event.outputs))

    seen = []
    model = load_guarded(graph_of(split_block, IMAGE))
    feeds = {"input_0": draw(np.random.default_rng(0), np.dtype("float32"), (1, 16, 5, 5))}
    np.testing.assert_array_equal(*model.run(feeds, observers=[Finite()]).values(), *model.run(feeds).values())
    assert len(seen) > 5 and np.isfinite(seen).all()


def random_network(x, seed):
    """Layers that read any earlier tensor, and concatenations of any few."""
    random = np.random.default_rng(seed)
    tensors = [layer(x, 32, (1, 1))]

    def earlier():
        return tensors[-min(int(random.geometric(0.4)), len(tensors))]

    def some_channels(x):
        return op.narrow(x, 1, int(random.choice([0, x.shape[1] - 16])), 16)

    steps = [
        lambda: layer(earlier(), int(random.choice([16, 21, 32])), [(1, 1), (3, 3)][random.integers(2)]),
        lambda: op.concat(*(earlier() for _ in range(random.integers(2, 4))), axis=1),
        lambda: op.add(some_channels(earlier()), some_channels(earlier())),
        lambda: some_channels(earlier()),
        lambda: op.softmax(earlier(), axes=(1,)),
    ]
    for choice in random.choice(len(steps), 12, p=[0.45, 0.3, 0.1, 0.1, 0.05]):
        if (made := steps[choice]()).shape[1] <= 200:
            tensors.append(made)
    return layer(op.concat(tensors[-1], earlier(), axis=1)), earlier()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(it, marks=pytest.mark.slow) for it in range(4, 40))])
def test_random_networks(seed):
    check(partial(random_network, seed=seed), IMAGE, sizes=SIZES, examples=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("block", "precision"), [(split_block, "int8"), (dense_block, "int8"), (dense_block, "bfloat16")]
)
def test_narrow_kernels_read_a_part_where_it_lies(block, precision):
    graph = graph_of(lambda x: block(x, 64), "float32[n, 64, h, w]")
    joined, copied = (load_guarded(graph, precision=precision, strategy=it) for it in ("merged", "per-kernel"))
    assert joined_in(joined) and not joined_in(copied)
    compare(joined, copied, [weights(2, 64, 9, 11)])
