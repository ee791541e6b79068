"""Rewrites group normalisation between convolutions, where tensors are channels-last.

There a group is a few elements of every pixel, so a sweep over one reads whole cache lines for little of each. Sums by
channel read memory in order, and those of a group are combined afterwards.
"""

from __future__ import annotations

import numpy as np

from mindrt.backend import Graph, Node, PassContext, Value, dims, dtypes, rewrite
from mindrt.backend import operators as op


def normalise_groups_by_channel(graph: Graph, context: PassContext) -> Graph:
    on_cpu = context.device is not None and context.device.name == "cpu" and context.options.fuse
    operators = {node.operator for node in graph.nodes}
    return (
        rewrite(graph, _by_channel, context.folder)
        if on_cpu and {op.convolution, op.layer_norm} <= operators
        else graph
    )


def _by_channel(node: Node) -> Value | None:
    """For `layer_norm` of an image that was reshaped to [batch, groups, ...]."""
    if node.operator is not op.layer_norm:
        return None
    grouped, *weights = node.inputs
    if not (grouped.producer and grouped.producer.operator is op.reshape and grouped.dtype == dtypes.FLOAT32):
        return None
    (x,), axes = grouped.producer.inputs, tuple(range(2, grouped.rank))
    if min(x.rank, grouped.rank) < 3 or node.integers("axes") != axes or x.shape[0] != grouped.shape[0]:
        return None
    (batch, channels, *space), groups = x.shape, grouped.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and 0 < groups < channels and channels % groups == 0):
        return None
    members, ones = channels // groups, (1,) * len(space)
    sizes = [(*[1] * (grouped.rank - it.rank), *it.shape) for it in weights]
    if any(it[0] != 1 or dims.product(it[3:]) != 1 or (it[2] != 1 and grouped.shape[2] != members) for it in sizes):
        return None

    def by_group(image: Value) -> Value:
        return op.reshape(op.reduce_mean(image, axes=tuple(range(2, x.rank))), shape=(batch, groups, members))

    def by_channel(value: Value) -> Value:
        return op.reshape(op.broadcast_to(value, shape=(batch, groups, members)), shape=(batch, channels, *ones))

    means = by_group(x)
    centred, mean = op.subtract(x, by_channel(means)), op.reduce_mean(means, axes=(2,))
    # A group's variance is that within its channels plus that between them.
    apart = op.subtract(means, mean)
    variance = op.reduce_mean(op.add(by_group(op.multiply(centred, centred)), op.multiply(apart, apart)), axes=(2,))
    scale, bias = (op.reshape(it, shape=size[:3]) for it, size in zip(weights, sizes, strict=True))
    # The sum with zeros gives each channel an element in memory, so that the last sweep need not divide its loop.
    zeros = np.zeros(members, np.float32)
    factor = op.add(op.multiply(op.rsqrt(op.add(variance, node.attribute("epsilon", float))), scale), zeros)
    scaled = op.multiply(op.subtract(x, by_channel(op.add(mean, zeros))), by_channel(factor))
    return op.reshape(op.add(scaled, by_channel(op.add(bias, zeros))), shape=grouped.shape)
