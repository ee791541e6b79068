"""The one window through which the passes see what kernel selection has decided, or will decide, about a node."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from mindrt.backend import (
    DEFAULT_LAYOUT,
    DType,
    KernelInfo,
    Layout,
    Node,
    PassContext,
    Shape,
    Value,
    dtypes,
    layout_of,
)


class Callback(ABC):
    """Answers questions about nodes, and keeps the kernel info of those that a pass makes.

    The *infer* shape and type are the model's. The plain ones are the kernel's: the shape in the order of memory, and
    the dtype that it computes in.
    """

    uses_device_info: bool
    """Whether nodes have had their kernels selected."""

    def __init__(self, context: PassContext) -> None:
        self.context = context

    def input_infer_shape(self, node: Node, index: int = 0) -> Shape:
        return node.inputs[index].shape

    def output_infer_shape(self, node: Node, index: int = 0) -> Shape:
        return node.outputs[index].shape

    def input_infer_type(self, node: Node, index: int = 0) -> DType:
        return _in_the_model(node, node.inputs[index].dtype)

    def output_infer_type(self, node: Node, index: int = 0) -> DType:
        return _in_the_model(node, node.outputs[index].dtype)

    @abstractmethod
    def input_shape(self, node: Node, index: int = 0) -> Shape: ...

    @abstractmethod
    def output_shape(self, node: Node, index: int = 0) -> Shape: ...

    @abstractmethod
    def input_type(self, node: Node, index: int = 0) -> DType: ...

    @abstractmethod
    def output_type(self, node: Node, index: int = 0) -> DType: ...

    @abstractmethod
    def input_format(self, node: Node, index: int = 0) -> Layout: ...

    @abstractmethod
    def output_format(self, node: Node, index: int = 0) -> Layout: ...

    @abstractmethod
    def processor(self, node: Node) -> str:
        """The device that runs a node."""

    @abstractmethod
    def target(self, detailed: bool = False) -> str:
        """The Model's device; with detail, its CPU features or GPU architecture."""

    @abstractmethod
    def set_fused_kernel_info(self, node: Node) -> None:
        """A fused node reads what its producers write, and writes what its body's last nodes do."""

    @abstractmethod
    def set_basic_kernel_info(self, node: Node, output_layouts: Sequence[Layout]) -> None:
        """A new node reads what its producers write, and writes `output_layouts`."""

    @abstractmethod
    def set_empty_kernel_info(self, node: Node) -> None: ...

    @abstractmethod
    def reset_kernel_info(self, node: Node) -> None:
        """Select again. A node that the device declines is left without info."""

    @abstractmethod
    def reset_input_kernel_info(self, node: Node, indices: Iterable[int]) -> None:
        """Take the layouts of some inputs from their producers again, and keep the rest."""


class CallbackImpl(Callback):
    """For the passes after kernel selection: it answers from each node's `KernelInfo`."""

    uses_device_info = True

    def input_shape(self, node: Node, index: int = 0) -> Shape:
        return self.input_format(node, index).physical_shape(self.input_infer_shape(node, index))

    def output_shape(self, node: Node, index: int = 0) -> Shape:
        return self.output_format(node, index).physical_shape(self.output_infer_shape(node, index))

    def input_type(self, node: Node, index: int = 0) -> DType:
        return _computed_as(node, self.input_infer_type(node, index))

    def output_type(self, node: Node, index: int = 0) -> DType:
        return _computed_as(node, self.output_infer_type(node, index))

    def input_format(self, node: Node, index: int = 0) -> Layout:
        return node.info.input_layouts[index] if node.info and node.info.input_layouts else DEFAULT_LAYOUT

    def output_format(self, node: Node, index: int = 0) -> Layout:
        return layout_of(node.outputs[index])

    def processor(self, node: Node) -> str:
        return node.info.device if node.info and node.info.device else self.target()

    def target(self, detailed: bool = False) -> str:
        device = self.context.device
        if device is None:
            return self.context.options.device
        return device.target(detailed=True) if detailed else device.name

    def set_fused_kernel_info(self, node: Node) -> None:
        body = node.bodies["body"]
        parts = [inner.info for inner in body.nodes if inner.info]
        narrowed = next((info for info in parts if info.compute_dtype is not None), KernelInfo())
        node.info = replace(
            narrowed,
            device=self.target(),
            input_layouts=_layouts(node.inputs),
            output_layouts=_layouts(body.outputs),
            note="; ".join(dict.fromkeys(info.note for info in parts if info.note)),
        )

    def set_basic_kernel_info(self, node: Node, output_layouts: Sequence[Layout]) -> None:
        node.info = replace(
            node.info or KernelInfo(),
            device=self.processor(node),
            input_layouts=_layouts(node.inputs),
            output_layouts=tuple(output_layouts),
        )

    def set_empty_kernel_info(self, node: Node) -> None:
        node.info = KernelInfo()

    def reset_kernel_info(self, node: Node) -> None:
        node.info = None
        node.info = self.context.select(node)

    def reset_input_kernel_info(self, node: Node, indices: Iterable[int]) -> None:
        layouts = [self.input_format(node, index) for index in range(len(node.inputs))]
        for index in indices:
            layouts[index] = layout_of(node.inputs[index])
        node.info = replace(node.info or KernelInfo(), input_layouts=tuple(layouts))


class CallbackImplWithInferShape(CallbackImpl):
    """For the passes before kernel selection: it answers from inferred types, and needs no backend."""

    uses_device_info = False

    def input_type(self, node: Node, index: int = 0) -> DType:
        return self.input_infer_type(node, index)

    def output_type(self, node: Node, index: int = 0) -> DType:
        return self.output_infer_type(node, index)

    def input_format(self, node: Node, index: int = 0) -> Layout:
        return DEFAULT_LAYOUT

    def output_format(self, node: Node, index: int = 0) -> Layout:
        return DEFAULT_LAYOUT

    def processor(self, node: Node) -> str:
        return self.target()

    def set_fused_kernel_info(self, node: Node) -> None:
        """Selection will give the node its info."""

    def set_basic_kernel_info(self, node: Node, output_layouts: Sequence[Layout]) -> None:
        node.info = KernelInfo(output_layouts=tuple(output_layouts))

    def reset_kernel_info(self, node: Node) -> None:
        """Nothing has been selected yet."""

    def reset_input_kernel_info(self, node: Node, indices: Iterable[int]) -> None:
        """Nothing has been selected yet."""


def _layouts(values: Iterable[Value]) -> tuple[Layout, ...]:
    return tuple(map(layout_of, values))


def _in_the_model(node: Node, dtype: DType) -> DType:
    """What a tensor was before selection had it converted."""
    info = node.info
    converted = info and info.narrowing and info.narrowing.converts_operands and dtype == info.compute_dtype
    return dtypes.FLOAT32 if converted else dtype


def _computed_as(node: Node, dtype: DType) -> DType:
    chosen = node.info.compute_dtype if node.info else None
    return chosen if chosen is not None and dtype == dtypes.FLOAT32 else dtype
