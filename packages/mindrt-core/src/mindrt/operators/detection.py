"""Choosing among the boxes that a detector proposes, and reading the regions that they cover."""

from mindrt.ir import Dim, Value, ValueType, dtypes, operator, require
from mindrt.operators.elementwise import cast, equal, multiply
from mindrt.operators.indexing import take
from mindrt.operators.linear import matmul
from mindrt.operators.movement import expand_dims, iota, move_axis, reshape
from mindrt.operators.rules import common_dtype, require_exact_shape


@operator()
def suppress_overlaps(boxes: Value, scores: Value, most_overlap: Value, least_score: Value, *, limit: Dim) -> ValueType:
    """Non-maximum suppression: the int64 [images, classes, limit] numbers of the boxes kept, best first, and then -1.

    `boxes` is [images, count, 4] and holds two opposite corners, and `scores` is [images, classes, count]. A box is
    kept if it scores above `least_score`, and its intersection over union with each better box that is kept is at most
    `most_overlap`.

    All inputs have one float dtype, and the two thresholds are scalars. The corners may come in either order.
    """
    require(scores.rank == 3, "the scores must be [images, classes, boxes], not {}", scores.type)
    require_exact_shape(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes")
    for threshold in (most_overlap, least_score):
        require_exact_shape(threshold, (), "a threshold")
    common_dtype(boxes, scores, most_overlap, least_score, among=dtypes.FLOATS)
    return ValueType(dtypes.INT64, (*scores.shape[:2], limit))


@operator()
def resample_regions(x: Value, images: Value, down: Value, across: Value) -> ValueType:
    """For each region and channel, `down[region] @ x[images[region], channel] @ across[region].T`.

    `x` is [batch, channels, height, width] and finite, `down` is [regions, rows, height] and `across` is [regions,
    columns, width]. The weights are zero outside their region, so a kernel can skip most of the image.

    All three have one float dtype. `images` is int32 or int64, and is checked like the indices of `take`. The result is
    [regions, channels, rows, columns].
    """
    require(x.rank == 4 and images.rank == 1, "cannot read the images {} of {}", images.type, x.type)
    common_dtype(images, among={dtypes.INT32, dtypes.INT64})
    for weights, size in zip((down, across), x.shape[2:], strict=True):
        require_exact_shape(weights, (images.shape[0], *weights.shape[1:2], size), "the weights")
    dtype = common_dtype(x, down, across, among=dtypes.FLOATS)
    return ValueType(dtype, (images.shape[0], x.shape[1], down.shape[1], across.shape[1]))


@resample_regions.decomposes
def _(x: Value, images: Value, down: Value, across: Value) -> Value:
    # The images stand one below the other, and a region has weights for the rows of its own only.
    (batch, channels, height, width), (regions, rows, _) = x.shape, down.shape
    every = iota(size=batch)
    own = cast(equal(expand_dims(take(every, images, axis=0), 1, 2, 3), expand_dims(every, 1)), x.dtype)
    stacked = reshape(multiply(expand_dims(down, 2), own), shape=(regions, rows, batch * height))
    strips = matmul(stacked, reshape(move_axis(x, 1, 3), shape=(batch * height, width * channels)))
    return move_axis(matmul(expand_dims(across, 1), reshape(strips, shape=(regions, rows, width, channels))), 3, 1)
