"""Declares a graph's inputs, and with them the symbols that their shapes bind."""

from collections.abc import Callable, Mapping

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges

from mindrt.frontends.torch.scalars import Scalars
from mindrt.ir import Symbol, dims, require
from mindrt.ir.expressions import LARGEST_SIZE

Describe = Callable[[torch.SymInt], tuple[str, ValueRanges[sympy.Expr]]]
"""Gives a size's name and the range that it may have."""


def bind_sizes(scalars: Scalars, tensors: Mapping[str, torch.Tensor], describe: Describe) -> None:
    """Make a symbol for each size of the named inputs that does not follow from the others."""
    sizes = [
        (name, size) for name, tensor in tensors.items() for size in tensor.shape if isinstance(size, torch.SymInt)
    ]
    for name, size in sorted(sizes, key=lambda entry: not entry[1].node.expr.is_Symbol):
        if scalars.knows(size):
            continue
        expression, (label, allowed) = size.node.expr, describe(size)
        bounds = int(max(allowed.lower, 0)), int(min(allowed.upper, LARGEST_SIZE))
        symbol = Symbol(label, f"input {name!r}", bounds)
        scalars.bind(size, symbol)
        # A size such as 2 * length + 1 also tells the length.
        unknown = expression.free_symbols - scalars.known.keys()
        if len(unknown) == 1:
            (root,) = unknown
            offset, rest = expression.as_coeff_Add()
            factor, rest = rest.as_coeff_Mul()
            if rest == root:
                scalars.known[root] = (symbol - int(offset)) // int(factor)
                require(
                    dims.equal((symbol - int(offset)) % int(factor), 0),
                    "{} does not fit the size {} of input {!r}",
                    symbol,
                    label,
                    name,
                )
