"""Declares a graph's inputs, and with them the symbols that their shapes bind."""

from collections.abc import Callable, Mapping

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges

from mindrt.frontends.torch.scalars import Scalars, Size
from mindrt.ir import Symbol, dims, require
from mindrt.ir.expressions import LARGEST_SIZE

Describe = Callable[[torch.SymInt], tuple[str, ValueRanges[sympy.Expr]]]
"""Gives a size's name and the range that it may have."""


def bind_sizes(scalars: Scalars, tensors: Mapping[str, torch.Tensor], describe: Describe) -> None:
    """Make a symbol for each size of the named inputs that does not follow from the others."""
    every: list[tuple[str, Size]] = [(name, size) for name, tensor in tensors.items() for size in tensor.shape]
    sizes = [(name, size) for name, size in every if isinstance(size, torch.SymInt)]
    for name, size in sorted(sizes, key=lambda entry: not entry[1].node.expr.is_Symbol):
        if scalars.knows(size):
            continue
        expression, (label, allowed) = size.node.expr, describe(size)
        bounds = int(max(allowed.lower, 0)), int(min(allowed.upper, LARGEST_SIZE))
        symbol = Symbol(label, f"input {name!r}", bounds)
        scalars.bind(size, symbol)
        # A size such as 2 * length + 1 also tells the length.
        offset, multiple = expression.as_coeff_Add()
        factor, root = multiple.as_coeff_Mul()
        if root.is_Symbol and root not in scalars.known:
            scalars.known[root] = (symbol - int(offset)) // int(factor)
            fits = dims.equal((symbol - int(offset)) % int(factor), 0)
            require(fits, "{} does not fit the size {} of input {!r}", symbol, label, name)
