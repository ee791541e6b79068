"""What an operator is: a name, and one rule for each way of interpreting it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias, TypeVar

from mindrt.ir.dtypes import Array
from mindrt.ir.expressions import Dim
from mindrt.ir.graph import Value
from mindrt.ir.scope import current
from mindrt.ir.types import ValueType, View

Operand: TypeAlias = Value | float | Array
TypeRule: TypeAlias = Callable[..., ValueType | Sequence[ValueType | None]]
Decomposition: TypeAlias = Callable[..., Value | Sequence[Value] | None]
DecompositionT = TypeVar("DecompositionT", bound=Decomposition)
ElementRuleT = TypeVar("ElementRuleT", bound=Callable[..., Array | Dim | None])
ViewRuleT = TypeVar("ViewRuleT", bound=Callable[..., View | None])


class Fusion(Enum):
    """How an operator's output elements depend on its inputs, which decides what it can be fused with."""

    ELEMENTWISE = auto()
    """One element of each input, after broadcasting."""
    VIEW = auto()
    """The input under other strides. Only these operators' kernels may return an input's memory."""
    GENERATOR = auto()
    """The position alone."""
    GATHER = auto()
    """An element of the first input, at a position read from the second."""
    REDUCTION = auto()
    """A row along `axes`. Normalisations and softmax count too: they decompose into reductions."""
    ANCHOR = auto()
    """Heavy work with a kernel of its own, to which an epilogue can be attached."""
    OPAQUE = auto()
    """Anything else that a kernel runs."""
    STRUCTURAL = auto()
    """No kernel runs it: it has an actor of its own."""


@dataclass(eq=False, repr=False)
class Operator:
    """Calling an operator adds a node to the graph that is being built.

    Every rule takes the node's inputs by position and its attributes by keyword.
    """

    name: str
    type_rule: TypeRule
    fusion: Fusion
    effects: bool = False
    """It does something besides returning values, so it keeps its place and is never dropped."""
    random: bool = False
    """Two nodes with the same inputs may differ, so they are neither merged nor folded."""
    reads_values: bool = False
    """Inference needs the values of its inputs, not only their shapes."""
    folds: bool = True
    """False keeps it whole on constant inputs, for backends that work on the compact form."""
    factors: int = field(default=0, kw_only=True)
    """For a product, how many of its first inputs are multiplied and summed. An input after those is a mask."""
    overwrites: bool = field(default=False, kw_only=True)
    """Its result is its first input, changed in place. That must be an input of the graph that nothing else reads."""
    decomposition: Decomposition | None = None
    """Builds the same result from other operators. It may return None for a node that it cannot express."""
    element_rule: Callable[..., Array | Dim | None] | None = None
    """Computes small integer tensors at compile time, on object arrays of dimensions; None where it cannot."""
    view_rule: Callable[..., View | None] | None = None
    """Maps a view of the input to a view of the output, or to None where strides cannot express it."""
    summary: str = ""
    """Goes before the type rule's docstring, where several operators share one rule."""
    defaults: Mapping[str, object] = field(init=False)

    def __post_init__(self) -> None:
        self.defaults = getattr(self.type_rule, "__kwdefaults__", None) or {}
        paragraphs = (self._usage(), self.summary, inspect.cleandoc(self.type_rule.__doc__ or ""))
        self.__doc__ = "\n\n".join(filter(None, paragraphs))

    def _usage(self) -> str:
        """Such as `take(x, indices, *, axis)`: the inputs, and after the star the attributes."""
        parameters = inspect.signature(self.type_rule).parameters.values()
        return f"{self.name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"

    def __call__(self, *inputs: Operand | None, **attributes: object) -> Value:
        (output,) = self.many(*inputs, **attributes)
        return output

    def many(self, *inputs: Operand | None, **attributes: object) -> tuple[Value, ...]:
        """Add a node and return all its outputs.

        An array becomes a constant, a Python number takes the dtype of the last value among the inputs, and optional
        inputs at the end may be None.
        """
        return current().add(self, inputs, attributes)

    def decomposes(self, rule: DecompositionT) -> DecompositionT:
        self.decomposition = rule
        return rule

    def on_elements(self, rule: ElementRuleT) -> ElementRuleT:
        self.element_rule = rule
        return rule

    def on_views(self, rule: ViewRuleT) -> ViewRuleT:
        self.view_rule = rule
        return rule

    def __repr__(self) -> str:
        return self.name


def operator(
    fusion: Fusion = Fusion.OPAQUE,
    *,
    effects: bool = False,
    random: bool = False,
    reads_values: bool = False,
    folds: bool = True,
    factors: int = 0,
    overwrites: bool = False,
) -> Callable[[TypeRule], Operator]:
    """Define an operator by its type rule, whose signature also declares its inputs and attributes."""
    return lambda rule: Operator(
        rule.__name__, rule, fusion, effects, random, reads_values, folds, factors=factors, overwrites=overwrites
    )
