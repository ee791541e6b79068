"""A convolutional network changes layout only at its ends, whatever stands between its convolutions."""

import pytest

import mindrt
from mindrt import operators as op
from mindrt.ir import constant
from tests.cpu.guarded import check, compare, graph_of
from tests.cpu.test_windows import geometry, weights

CHANNELS = 16


def convolve(x, filters=CHANNELS):
    return op.convolution(x, weights(filters, x.shape[1], 1, 1) / 4, **geometry((1, 1)))


def squeeze_and_excite(x):
    return op.multiply(x, op.sigmoid(convolve(op.reduce_mean(x, axes=(2, 3)))))


def shuffle(x):
    batch, channels, *space = x.shape
    halves = op.reshape(x, shape=(batch, 2, channels // 2, *space))
    return op.reshape(op.transpose(halves, permutation=(0, 2, 1, 3, 4)), shape=x.shape)


def mix_channels(x):
    normalised = op.layer_norm(op.move_axis(x, 1, -1), weights(CHANNELS), weights(CHANNELS), axes=(3,), epsilon=1e-3)
    return op.add(x, op.move_axis(op.matmul(normalised, weights(CHANNELS, CHANNELS)), -1, 1))


def resize(x, cubic=None):
    for axis in (2, 3):
        coordinates = op.source_coordinates(x.shape[axis], 2 * x.shape[axis] + 1, "half_pixel")
        x = op.interpolate(x, axis, coordinates, cubic)
    return x


BETWEEN = {
    "residual": lambda x: op.relu(op.add(x, convolve(x))),
    "pool": lambda x: op.max_pool(x, window=(3, 3), **geometry((3, 3), 2)),
    "squeeze and excite": squeeze_and_excite,
    "split and join": lambda x: op.concat(convolve(op.narrow(x, 1, 8, 8), 8), op.narrow(x, 1, 0, 8), axis=1),
    "shuffle": shuffle,
    "product over channels": mix_channels,
    "reflection": lambda x: op.pad(x, constant(0.0, x.dtype), before=(0, 0, 2, 9), after=(0, 0, 1, 0), mode="reflect"),
    "repeat": lambda x: op.repeat_elements(x, (1, 1, 2, 3)),
    "linear resize": resize,
    "cubic resize": lambda x: resize(x, cubic=-0.75),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_channels_stay_last_between_convolutions(name):
    def network(x):
        return convolve(BETWEEN[name](convolve(x)))

    image = "float32[n, 8, h, w]"
    check(network, image, sizes={"n": (0, 1, 2), "h": (1, 2, 7), "w": (1, 5, 16)}, examples=8)
    graph = mindrt.load(graph_of(network, image), fuse=False)._main.build.built.graph
    assert sum(node.operator is op.relayout for node in graph.nodes) == 2


def test_a_graph_without_windows_keeps_the_default_layout():
    graph = graph_of(
        lambda x: op.softmax(op.transpose(op.exp(x), permutation=(0, 2, 1, 3)), axes=(3,)), "float32[a, b, c, d]"
    )
    assert "axes" not in mindrt.load(graph, fuse=False).explain()


@pytest.mark.parametrize(("grouped", "weight_shape"), [((4, -1), (4, 1)), ((2, 8, -1), (2, 8, 1)), ((1, -1), ())])
def test_groups_are_normalised_from_sums_by_channel(grouped, weight_shape):
    def network(x):
        x = op.add(convolve(x), weights(CHANNELS, 1, 1) * 3)
        groups, scale = op.reshape_inferring(x, (x.shape[0], *grouped)), weights(*weight_shape)
        normalised = op.layer_norm(groups, scale, -scale, axes=tuple(range(2, groups.rank)), epsilon=1e-5)
        return op.reshape(normalised, shape=x.shape)

    graph = graph_of(network, "float32[n, 8, h, w]")
    model, plain = mindrt.load(graph), mindrt.load(graph, fuse=False, device_options={"native": False})
    bodies = [node.attributes.get("body") for node in model._main.build.built.graph.nodes]
    assert op.reduce_mean in {node.operator for body in filter(None, bodies) for node in body.nodes}
    for shape in ((1, 8, 1, 1), (3, 8, 13, 7)):
        compare(model, plain, [weights(*shape)])
