"""A backend's function kernels, by operator."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

from mindrt.device.kernel import Declined, FunctionKernel
from mindrt.ir import Node, Operator

Function: TypeAlias = Callable[..., object]
FunctionT = TypeVar("FunctionT", bound=Function)
Objection: TypeAlias = Callable[[Node], str | None]
"""Gives the reason why a function cannot serve a node, or None if it can."""


class KernelTable:
    """Maps operators to functions of the form that `FunctionKernel` takes."""

    def __init__(self, name: str, functions: Mapping[Operator, Function] | None = None) -> None:
        self.name = name
        self.functions = dict(functions or {})
        self._objections: dict[Operator, Objection | None] = {}

    def register(self, *operators: Operator, unless: Objection | None = None) -> Callable[[FunctionT], FunctionT]:
        """A decorator that makes a function the kernel of `operators`, `unless` there is an objection to the node."""

        def add(function: FunctionT) -> FunctionT:
            self.functions.update(dict.fromkeys(operators, function))
            self._objections.update(dict.fromkeys(operators, unless))
            return function

        return add

    def kernel(self, node: Node) -> FunctionKernel | Declined:
        operator = node.operator
        if operator not in self.functions:
            return Declined(f"there is no {self.name} kernel for {operator.name}")
        if (objection := self._objections.get(operator)) and (reason := objection(node)):
            return Declined(reason)
        return FunctionKernel(node, self.functions[operator], f"{self.name} {operator.name}")
