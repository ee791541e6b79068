"""Lets the readers of weights that are quantised in blocks read the blocks, so that no floats are ever stored."""

from mindrt.backend import Node, Value
from mindrt.backend import operators as op
from mindrt_graphkernel.rewrites.matching import MatchContext, Rules, made_by

BLOCKS = rules = Rules()


@rules.on(op.matmul)
def product_of_blocks(node: Node, context: MatchContext) -> Value | None:
    a, b = node.inputs
    turned = made_by(b, op.transpose)
    blocks = turned and made_by(turned.inputs[0], op.dequantize_blocks)
    return op.block_matmul(a, *blocks.inputs, bits=blocks.attributes["bits"]) if blocks else None


@rules.on(op.take)
def rows_of_blocks(node: Node, context: MatchContext) -> Value | None:
    """Only the rows that are looked up are dequantised."""
    table, indices = node.inputs
    blocks = made_by(table, op.dequantize_blocks)
    if blocks is None or node.attributes["axis"] != 0:
        return None
    rows = op.reshape(indices, shape=(indices.type.size,))
    chosen = op.dequantize_blocks(*(op.take(part, rows, axis=0) for part in blocks.inputs), **blocks.attributes)
    return op.reshape(chosen, shape=node.output.shape)
