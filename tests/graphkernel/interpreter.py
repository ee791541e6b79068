"""What graphs and loop nests mean, in NumPy: the specification that passes and code generators are held to."""

import numpy as np

from mindrt import operators as op
from mindrt.backend import DEFAULT_LAYOUT, Builder, KernelError, KernelInfo, Sizes, ValueType, decompose, loops, prune
from mindrt_cpu.numpy_kernels import NUMPY_KERNELS


def run_graph(graph, arrays, sizes=None):
    """Run each node by its NumPy kernel or its decomposition, and each fused node by its loops if it has some."""
    if sizes is None:
        pairs = (zip(value.shape, array.shape, strict=True) for value, array in zip(graph.inputs, arrays, strict=True))
        sizes = Sizes({size: count for pair in pairs for size, count in pair if size in graph.defines})
    for check in graph.checks:
        assert sizes[check.condition], check.message.format(*check.facts)
    known = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        results = _run_node(node, [known.get(value, value.constant) for value in node.inputs], sizes)
        for value, result in zip(node.outputs, results, strict=True):
            known[value] = np.asarray(result)
            assert (known[value].dtype, known[value].shape) == (value.dtype, sizes.of(value.shape)), node
    return [known.get(value, value.constant) for value in graph.outputs]


def fold(node):
    """The results of a node whose inputs are all constants."""
    return [np.asarray(result) for result in _run_node(node, [value.constant for value in node.inputs], Sizes())]


def _run_node(node, arrays, sizes):
    if node.operator is op.fused and node.attributes["loops"]:
        return run_loops(node.attributes["loops"], node, arrays, sizes)
    return _apply(node.operator, arrays, node.attributes, sizes)


def _apply(operator, arrays, attributes, sizes):
    attributes = {name: sizes.resolve(attribute) for name, attribute in dict(attributes).items()}
    if operator is op.relayout:
        return arrays
    if operator is op.sizes:
        return [np.array(attributes["elements"]).astype(attributes["dtype"]).reshape(attributes["shape"])]
    if operator is op.fused:
        return run_graph(attributes["body"], arrays, sizes)
    if operator in NUMPY_KERNELS.functions:
        with np.errstate(all="ignore"):
            result = NUMPY_KERNELS.functions[operator](*arrays, **attributes)
        return result if isinstance(result, tuple | list) else [result]
    with Builder() as builder:
        inputs = [builder.input(ValueType(array.dtype, array.shape)) for array in arrays]
        outputs = decompose(operator.many(*inputs, **attributes)[0].producer)
    return run_graph(prune(builder.finish(outputs)), arrays, Sizes())


def run_loops(nests, node, arrays, sizes):
    """A node's outputs by its loops. Every element must be written exactly once, and every access be in bounds."""
    info = node.info or KernelInfo.plain(node, "")
    layouts = info.input_layouts or [DEFAULT_LAYOUT] * len(arrays)
    inputs = [x.transpose(layout.axes(x.ndim)).ravel() for x, layout in zip(arrays, layouts, strict=True)]
    outputs = [np.zeros(sizes[value.type.size], value.dtype) for value in node.outputs]
    writes = [np.zeros(len(output), int) for output in outputs]
    for nest in nests:
        for store, where, elements in _Nest(nest, inputs, sizes).stores():
            assert np.all(where >= 0)
            outputs[store.output][where] = elements
            np.add.at(writes[store.output], where, 1)
    assert all(np.all(counts == 1) for counts in writes)
    return [
        flat.reshape(sizes.of(layout.physical_shape(value.shape))).transpose(np.argsort(layout.axes(value.rank)))
        for flat, value, layout in zip(outputs, node.outputs, info.output_layouts, strict=True)
    ]


class _Nest:
    """Computes each step for all points at once, as an array with size 1 along the axes where it does not vary."""

    def __init__(self, nest, inputs, sizes):
        self.nest, self.inputs, self.sizes = nest, inputs, sizes
        self.extents = sizes.of(nest.extents)
        self.outer = len(self.extents) - nest.reduced
        self.results = []

    def stores(self):
        if 0 in self.extents[: self.outer]:
            return
        for step, axes in zip(self.nest.steps, self.nest.varying, strict=True):
            self.results.append(np.asarray(self._compute(step)))
            assert self.results[-1].dtype == step.dtype, step
            assert all(size == 1 or axis in axes for axis, size in enumerate(self.results[-1].shape))
        for store in self.nest.stores:
            shape = self.extents[: self.outer] + (1,) * self.nest.reduced if store.per_row else self.extents
            yield store, *(np.broadcast_to(x, shape) for x in (self._count(store.access), self.results[store.step]))

    def _count(self, access, extents=None):
        extents = self.extents if extents is None else extents
        total = np.full((1,) * len(extents), self.sizes[access.offset], np.int64)
        for index, stride in zip(np.indices(extents, sparse=True), access.strides, strict=True):
            total = total + index * self.sizes[stride] if stride != 0 else total
        return sum((self.results[step] * self.sizes[stride] for step, stride in access.indirect), total)

    def _load(self, index, where):
        assert np.all(where >= 0)
        return self.inputs[index][where]

    def _window(self, window):
        view, shape = window.view, self.sizes.of(window.view.shape)
        where = self._count(loops.Access(view.strides, view.offset), shape)
        return self._load(window.input, np.broadcast_to(where, shape))

    def _compute(self, step):
        match step:
            case loops.Load():
                return self._load(step.input, self._count(step.access))
            case loops.Position():
                return self._count(step.access)
            case loops.Scalar():
                return np.full((1,) * len(self.extents), step.value, step.dtype)
            case loops.CheckedIndex():
                index, size = self.results[step.operand].astype(np.int64), self.sizes[step.size]
                for bad in index[(index < -size) | (index >= size)]:
                    raise KernelError.bad_index(bad, size, step.origins)
                return np.where(index < 0, index + size, index)
            case loops.Compute():
                operands = [self.results[operand] for operand in step.operands]
                return _apply(step.operator, operands, step.attributes, self.sizes)[0]
            case loops.Reduce():
                operand = self.results[step.operand]
                row = np.broadcast_to(operand, operand.shape[: self.outer] + self.extents[self.outer :])
                return _apply(step.operator, [row], {"axes": tuple(range(self.outer, row.ndim))}, self.sizes)[0]
            case loops.AnchorResult():
                anchor = self.nest.anchor
                (result,) = _apply(
                    anchor.operator, [*map(self._window, anchor.operands)], anchor.attributes, self.sizes
                )
                assert result.shape == self.extents
                return result
