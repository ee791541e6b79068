"""The intermediate representation: typed graphs whose sizes are expressions over symbols."""

from mindrt.ir import dims, dtypes
from mindrt.ir.builder import Builder, Folder, at, constant, elements_of, from_elements, new_size, require
from mindrt.ir.deferral import NotYetKnown, contents, defer, dims_of, static
from mindrt.ir.dims import Shape, Sizes
from mindrt.ir.dtypes import Array, DType
from mindrt.ir.expressions import Dim, Expression, Symbol
from mindrt.ir.graph import Check, Graph, Node, Origin, Renaming, Value, origins_of
from mindrt.ir.intrinsics import Demand
from mindrt.ir.kernel_info import KernelInfo, Narrowing, layout_of
from mindrt.ir.operator import Fusion, Operand, Operator, operator
from mindrt.ir.printer import printable
from mindrt.ir.rewrite import Rewriter, Rule, decompose, extract, inline, prune, rewrite
from mindrt.ir.types import DEFAULT_LAYOUT, Layout, ValueType, View
from mindrt.ir.verifier import verify

__all__ = [
    "DEFAULT_LAYOUT", "Array", "Builder", "Check", "DType", "Demand", "Dim", "Expression", "Folder", "Fusion", "Graph",
    "KernelInfo", "Layout", "Narrowing", "Node", "NotYetKnown", "Operand", "Operator", "Origin", "Renaming", "Rewriter",
    "Rule", "Shape", "Sizes", "Symbol", "Value", "ValueType", "View", "at", "constant", "contents", "decompose",
    "defer", "dims", "dims_of", "dtypes", "elements_of", "extract", "from_elements", "inline", "layout_of", "new_size",
    "operator", "origins_of", "printable", "prune", "require", "rewrite", "static", "verify",
]  # fmt: skip
