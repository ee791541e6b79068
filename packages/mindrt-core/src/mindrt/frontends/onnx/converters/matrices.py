"""Converters for matrix products and determinants."""

from collections.abc import Sequence

from mindrt import operators as op
from mindrt.frontends.onnx.registry import converter
from mindrt.ir import Value, constant, dtypes, require


@converter("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return op.dot(a, b)


@converter("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int,
) -> Value:
    require(b.rank == 2 and (a.rank == 2 or opset >= 29), "cannot multiply the matrices {} and {}", a.type, b.type)
    product = op.dot(op.matrix_transpose(a) if transA and a.rank > 1 else a, op.matrix_transpose(b) if transB else b)
    whole = a.dtype in dtypes.FLOATS or (alpha.is_integer() and beta.is_integer())

    def scaled(x: Value, factor: float) -> Value:
        exact = x if whole else op.cast(x, dtypes.FLOAT64)
        return exact if factor == 1 else op.multiply(exact, factor)

    if c is None or beta == 0:
        return op.cast(scaled(product, alpha), a.dtype)
    op.require_broadcasts_to(c.shape, product.shape)
    total = op.add(scaled(product, alpha), scaled(c, beta))
    return op.cast(op.reshape(total, shape=product.shape), a.dtype)


@converter("Einsum")
def einsum(first: Value, *others: Value, equation: str) -> Value:
    return op.einsum(equation, first, *others)


@converter("Det")
def determinant(x: Value) -> Value:
    """Gaussian elimination. Each column takes its pivot from the rows that have not served yet, without moving them."""
    require(x.rank >= 2, "expected square matrices, not {}", x.type)
    op.common_dtype(x, among=dtypes.FLOATS)
    size, last = op.same_size(x.shape[-2], x.shape[-1], "expected square matrices, not {}", x.type), x.rank - 1
    batch, rows = x.shape[:-2], op.expand_dims(op.iota(size=size), 1)

    def eliminate(trip: Value, going: Value, matrix: Value, free: Value, product: Value) -> Sequence[Value]:
        column = op.take(matrix, op.expand_dims(trip, 0), axis=last)
        chosen = op.argmax(op.where(free, op.absolute(column), -1), axis=last - 1)
        pivot = op.take_along_axis(column, chosen, axis=last - 1)
        row = op.take_along_axis(matrix, op.broadcast_to(chosen, shape=(*batch, 1, size)), axis=last - 1)
        factors = op.where(op.equal(pivot, 0), 0, op.divide(column, pivot))
        # Bringing the row to the top would take one swap for each free row above it.
        swaps = op.reduce_sum(op.cast(op.logical_and(free, op.less(rows, chosen)), dtypes.INT64), axes=(last - 1,))
        signed = op.where(op.equal(op.remainder(swaps, 2), 0), pivot, op.negative(pivot))
        still_free = op.logical_and(free, op.not_equal(rows, chosen))
        return going, op.subtract(matrix, op.multiply(factors, row)), still_free, op.multiply(product, signed)

    square = op.reshape(op.widened(x), shape=(*batch, size, size))
    initial = [square, op.full((*batch, size, 1), True, dtypes.BOOL), op.full((*batch, 1, 1), 1, square.dtype)]
    *_, product = op.loop(op.scalar_of(size), constant(True), initial, eliminate)
    return op.cast(op.reshape(product, shape=batch), x.dtype)
