"""The conversions that follow where selection has given a float32 product a kernel with 16-bit operands.

Everything else stays float32, so normalisation, softmax and the arithmetic on masks lose nothing and cannot overflow.
The conversions are ordinary nodes, placed next to the arithmetic that they can be fused with.
"""

from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from mindrt import operators as op
from mindrt.ir import DType, Folder, Fusion, Graph, Narrowing, Node, Value, dtypes, rewrite
from mindrt.ir.scope import current


def why_float32(node: Node, dtype: DType) -> str | None:
    """What speaks against computing a node in `dtype`, on any device."""
    # It is how rotary embeddings multiply positions, which need every bit.
    if node.operator is op.matmul and node.inputs[0].shape[-1] == 1:
        return "an outer product has no sums to speed up"
    if dtype in dtypes.HALVES and not all(_fits(x, dtype) for x in node.inputs[: node.operator.factors]):
        return f"a weight is beyond the range of {dtype}"
    return None


def second_choice(node: Node, dtype: DType | None) -> DType | None:
    """Attention has no weights to round to bytes. Next to their error, that of bfloat16 does not show."""
    is_attention = node.operator.factors == 3 and node.output.dtype == dtypes.FLOAT32
    return dtypes.BFLOAT16 if is_attention and dtype == dtypes.INT8 else None


def narrowed_twin(product: Node, half: DType) -> Node:
    """The node that `add_conversions` would make of a product, to ask a device about. Its weights are all zero."""

    def narrowed(value: Value) -> Value:
        if value.dtype != dtypes.FLOAT32:
            return value
        zeros = None if value.constant is None else np.broadcast_to(np.zeros((), half), value.constant.shape)
        return Value(replace(value.type, dtype=half), value.name, constant=zeros)

    return _with_result_in(half, product.clone(map(narrowed, product.inputs)))


def add_conversions(graph: Graph, folder: Folder | None) -> Graph:
    """The products keep their kernel info. The nodes that are new have none yet."""
    products = {node: half for node in graph.nodes if (half := _awaited_dtype(node)) is not None}
    if not products:
        return graph
    (half,) = set(products.values())
    rounded = _rounded_at_source(graph, set(products))
    originals = iter(graph.nodes)

    def rule(node: Node) -> Value | None:
        original = next(originals)
        if original in products:
            factors = [_narrow(x, half) for x in node.inputs[: node.operator.factors]]
            masks = [_narrow_mask(x, half) for x in node.inputs[node.operator.factors :]]
            return op.widened(*current().append(_with_result_in(half, node.clone([*factors, *masks]))))
        if _only_selects(node) and all(_half_of(x, half) for x in node.inputs):
            return op.widened(node.operator(*(_narrow(x, half) for x in node.inputs), **node.attributes))
        if len(node.outputs) != 1 or original.output not in rounded:
            return None
        if _only_selects(node) or _adds_bias(node, half):
            return op.widened(node.operator(*(_narrow(x, half) for x in node.inputs), **node.attributes))
        return op.widened(op.cast(current().append(node)[0], half))

    return rewrite(graph, rule, folder)


def _awaited_dtype(node: Node) -> DType | None:
    """The dtype to which a product's operands have yet to be converted."""
    if node.info and node.info.narrowing and node.info.narrowing.converts_operands and node.operator.factors:
        return node.info.compute_dtype if node.output.dtype == dtypes.FLOAT32 else None
    return None


def _with_result_in(half: DType, fresh: Node) -> Node:
    fresh.outputs = (Value(replace(fresh.output.type, dtype=half), fresh.output.name, fresh),)
    return fresh


def _fits(value: Value, half: DType) -> bool:
    weight, largest = value.constant, _largest(half)
    return weight is None or bool(weight.min(initial=0) >= -largest and weight.max(initial=0) <= largest)


def _largest(half: DType) -> float:
    return float(ml_dtypes.finfo(half).max)  # type: ignore[no-untyped-call]


def _only_selects(node: Node) -> bool:
    """Whether each element of the output is one of the inputs', so that rounding before or after is all the same."""
    selecting = node.operator.fusion is Fusion.VIEW or node.operator in (op.concat, op.max_pool)
    return selecting and node.output.dtype == dtypes.FLOAT32


def _adds_bias(node: Node, half: DType) -> bool:
    """Whether it adds a row to a product that is already 16-bit. A backend does that within the product."""
    if node.operator is not op.add:
        return False
    row, other = sorted(node.inputs, key=lambda value: value.rank)
    product = _half_of(other, half)
    return bool(product and product.producer and product.producer.operator is op.matmul) and (
        row.rank == 1 and _fits(row, half)
    )


def _rounded_at_source(graph: Graph, products: set[Node]) -> set[Value]:
    """The computed values to store in 16 bits only: products read them, and at most residual sums besides."""
    rounded: set[Value] = set()

    def reads_rounded(reader: Node, value: Value) -> bool:
        if reader in products:
            return value not in reader.inputs[reader.operator.factors :]
        return _only_selects(reader) and reader.output in rounded

    def wants_a_copy(reader: Node) -> bool:
        if reader in products:
            return bool(reader.info and reader.info.narrowing is Narrowing.COPIES)
        return _only_selects(reader) and any(map(wants_a_copy, graph.consumers.get(reader.output, ())))

    def suits(value: Value, readers: Sequence[Node]) -> bool:
        others = [reader for reader in readers if not reads_rounded(reader, value)]
        if len(others) == len(readers) or any(reader.operator is not op.add for reader in others):
            return False
        return not (others and any(map(wants_a_copy, readers)))

    for node in reversed(graph.nodes):
        if len(node.outputs) == 1 and node.operator.fusion is not Fusion.STRUCTURAL and not node.defines:
            value = node.output
            if value not in graph.outputs and suits(value, graph.consumers.get(value, ())):
                rounded.add(value)
    return rounded


def _half_of(value: Value, half: DType) -> Value | None:
    """The 16-bit value of which `value` is the widened form, if it is one."""
    source = value.producer
    return source.inputs[0] if source and source.operator is op.convert and source.inputs[0].dtype == half else None


def _narrow(value: Value, half: DType) -> Value:
    return _half_of(value, half) or op.cast(value, half)


def _narrow_mask(mask: Value, half: DType) -> Value:
    """Exporters hide a key with float32's lowest number. As -inf, it would make NaN of a row that is all hidden."""
    if mask.dtype not in dtypes.FLOATS:
        return mask
    within = op.clip(mask, -_largest(half), _largest(half))
    return op.cast(op.where(op.equal(op.absolute(mask), np.inf), mask, within), half)
