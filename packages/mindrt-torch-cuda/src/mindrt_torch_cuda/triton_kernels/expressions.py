"""Each elementwise operator as a Triton expression. 16-bit floats are held in float32; only `convert` rounds."""

from collections.abc import Sequence, Set

from mindrt.backend import DType, Operator, dtypes
from mindrt.backend import operators as op
from mindrt_torch_cuda.triton_kernels.source import Unprintable, triton_dtype

_SINGLE = dtypes.HALVES | {dtypes.FLOAT32}
_FLOATS, _SIGNED, _UNSIGNED, _NUMBERS = dtypes.FLOATS, dtypes.SIGNED, dtypes.UNSIGNED, dtypes.NUMBERS

LIBRARY_FUNCTIONS = (
    *(op.floor, op.ceil, op.rint, op.exp, op.expm1, op.log, op.log1p, op.erf, op.sin, op.cos, op.tan),
    *(op.asin, op.acos, op.atan, op.sinh, op.cosh, op.tanh, op.asinh, op.acosh, op.atanh),
)
"""CUDA's library has these under the same names, and more exactly than the instructions that `tl.exp` stands for."""

# Integer division is undefined by zero, and by -1 for the lowest number. Either remainder is then 0, as it is by 1.
_SIGNED_TRAP = "({1} == 0) | ({1} == -1)"
_SIGNED_DIVISOR = f"tl.where({_SIGNED_TRAP}, 1, {{1}}).to({{1}}.dtype)"
_UNSIGNED_DIVISOR = "tl.where({1} == 0, 1, {1}).to({1}.dtype)"
_SHIFTABLE = "({1} >= 0) & ({1} < {bits})"


def _with_sign_of_divisor(rest: str) -> str:
    return f"tl.where(({rest} != 0) & (({rest} < 0) != ({{1}} < 0)), {rest} + {{1}}, {rest})"


FORMS: dict[Operator, Sequence[tuple[Set[DType], str]]] = {
    **{function: [(_FLOATS, f"libdevice.{function.name}({{0}})")] for function in LIBRARY_FUNCTIONS},
    # Triton's `-x` is `0 - x`, which is +0 for +0.
    op.negative: [(_FLOATS, "{0} * -1.0"), (_NUMBERS, "0 - {0}")],
    op.absolute: [(_NUMBERS, "tl.abs({0})")],
    op.sign: [(_UNSIGNED, "({0} != 0).to({0}.dtype)"), (_NUMBERS, "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))")],
    # In float32, `tl.sqrt` and `/` are approximations.
    op.sqrt: [(_SINGLE, "tl.sqrt_rn({0})"), (_FLOATS, "libdevice.sqrt({0})")],
    op.divide: [
        (_SINGLE, "tl.div_rn({0}, {1})"),
        (_FLOATS, "{0} / {1}"),
        (_SIGNED, f"tl.where({_SIGNED_TRAP}, {{0}} * {{1}}, {{0}} // {_SIGNED_DIVISOR})"),
        (_UNSIGNED, f"tl.where({{1}} == 0, {{1}}, {{0}} // {_UNSIGNED_DIVISOR})"),
    ],
    op.fmod: [
        (_FLOATS, "libdevice.fmod({0}, {1})"),
        (_SIGNED, f"{{0}} % {_SIGNED_DIVISOR}"),
        (_UNSIGNED, f"{{0}} % {_UNSIGNED_DIVISOR}"),
    ],
    op.remainder: [
        (_FLOATS, _with_sign_of_divisor("libdevice.fmod({0}, {1})")),
        (_SIGNED, _with_sign_of_divisor(f"({{0}} % {_SIGNED_DIVISOR})")),
        (_UNSIGNED, f"{{0}} % {_UNSIGNED_DIVISOR}"),
    ],
    op.add: [(_NUMBERS, "{0} + {1}")],
    op.subtract: [(_NUMBERS, "{0} - {1}")],
    op.multiply: [(_NUMBERS, "{0} * {1}")],
    op.power: [(_FLOATS, "libdevice.pow({0}, {1})")],
    op.atan2: [(_FLOATS, "libdevice.atan2({0}, {1})")],
    op.maximum: [(_NUMBERS, "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})"), (dtypes.ALL, "{0} | {1}")],
    op.minimum: [(_NUMBERS, "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})"), (dtypes.ALL, "{0} & {1}")],
    op.equal: [(dtypes.ALL, "{0} == {1}")],
    op.less: [(_NUMBERS, "{0} < {1}"), (dtypes.ALL, "({0} == 0) & {1}")],
    op.less_equal: [(_NUMBERS, "{0} <= {1}"), (dtypes.ALL, "({0} == 0) | {1}")],
    op.logical_not: [(dtypes.BITS, "{0} == 0")],
    op.logical_and: [(dtypes.BITS, "{0} & {1}")],
    op.logical_or: [(dtypes.BITS, "{0} | {1}")],
    op.bitwise_and: [(dtypes.BITS, "{0} & {1}")],
    op.bitwise_or: [(dtypes.BITS, "{0} | {1}")],
    op.bitwise_xor: [(dtypes.BITS, "{0} ^ {1}")],
    op.shift_left: [(dtypes.INTEGERS, f"tl.where({_SHIFTABLE}, {{0}} << {{1}}, 0)")],
    op.shift_right: [
        (_SIGNED, f"{{0}} >> tl.where({_SHIFTABLE}, {{1}}, {{bits}} - 1)"),
        (_UNSIGNED, f"tl.where({_SHIFTABLE}, {{0}} >> {{1}}, 0)"),
    ],
    op.where: [(dtypes.ALL, "tl.where({0}, {1}, {2})")],
    op.convert: [(dtypes.ALL, "{0}.to({result}){widen}")],
}
"""For each operator, the first form applies whose dtypes include that of the last operand."""


def expression(operator: Operator, operands: Sequence[str], given: DType, result: DType) -> str:
    form = next((form for among, form in FORMS.get(operator, ()) if given in among), None)
    if form is None:
        raise Unprintable(f"there is no Triton form of {operator.name} for {given}")
    return form.format(*operands, bits=8 * given.itemsize, result=triton_dtype(result), widen=widening(result))


def widening(dtype: DType) -> str:
    return ".to(tl.float32)" if dtype in dtypes.HALVES else ""
