"""Scalars and vectors whose Python operators emit LLVM instructions.

Operands have one element type. A Python number takes on that type, and a scalar beside a vector is broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias

from mindrt_cpu.native.codegen.types import BOOL, INT64, Kind, Type

if TYPE_CHECKING:
    from mindrt_cpu.native.codegen.code import Code

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


class Value:
    """A value of the generated function."""

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code = code
        self.type = type
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while its code is written: use `when` or `select`")

    # Arithmetic

    def __add__(self, other: Operand) -> Value:
        return _binary(self, other, "add", "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return _binary(self, other, "sub", "sub", "fsub")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return _binary(self, other, "mul", "mul", "fmul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        """For integers this rounds towards zero, and the caller rules out the divisors that trap."""
        return _binary(self, other, "sdiv", "udiv", "fdiv")

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def remainder(self, other: Operand) -> Value:
        """What `/` leaves, with the sign of the dividend."""
        return _binary(self, other, "srem", "urem", "frem")

    def __divmod__(self, size: Index) -> tuple[Value, Value]:
        """Python's `divmod` by a size. An empty size counts as 1, so index arithmetic never traps."""
        divisor = maximum(self.like(1), size)
        quotient = self / divisor - (self.remainder(divisor) < 0).to(self.type)
        return quotient, self - quotient * divisor

    def __floordiv__(self, size: Index) -> Value:
        return divmod(self, size)[0]

    def __rfloordiv__(self, other: int) -> Value:
        return self.like(other) // self

    def __mod__(self, size: Index) -> Value:
        return divmod(self, size)[1]

    def __neg__(self) -> Value:
        return self.code.value(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.type.is_float else select(self < 0, -self, self)

    # Bits, which for bools are logic

    def __and__(self, other: Operand) -> Value:
        return _binary(self, other, "and", "and")

    def __or__(self, other: Operand) -> Value:
        return _binary(self, other, "or", "or")

    def __xor__(self, other: Operand) -> Value:
        return _binary(self, other, "xor", "xor")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Index) -> Value:
        return _binary(self, other, "shl", "shl")

    def __rshift__(self, other: Index) -> Value:
        return _binary(self, other, "ashr", "lshr")

    # Comparisons, of which only `differs` holds for a NaN

    def __lt__(self, other: Operand) -> Value:
        return _binary(self, other, "icmp slt", "icmp ult", "fcmp olt", BOOL)

    def __le__(self, other: Operand) -> Value:
        return _binary(self, other, "icmp sle", "icmp ule", "fcmp ole", BOOL)

    def __gt__(self, other: Operand) -> Value:
        return _binary(self, other, "icmp sgt", "icmp ugt", "fcmp ogt", BOOL)

    def __ge__(self, other: Operand) -> Value:
        return _binary(self, other, "icmp sge", "icmp uge", "fcmp oge", BOOL)

    def equals(self, other: Operand) -> Value:
        return _binary(self, other, "icmp eq", "icmp eq", "fcmp oeq", BOOL)

    def differs(self, other: Operand) -> Value:
        return _binary(self, other, "icmp ne", "icmp ne", "fcmp une", BOOL)

    # Types

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.code.constant(number, self.type)

    def to(self, element: Type) -> Value:
        """The nearest number of another type. Integers wrap; floats that become integers truncate and saturate."""
        source, result = self.type, element.times(self.type.lanes)
        if result.kind is Kind.BOOL:
            return self.differs(0)
        signed = source.kind is Kind.SIGNED
        if source.is_float and not result.is_float:
            conversion = "fptosi" if result.kind is Kind.SIGNED else "fptoui"
            return self.code.value(result, f"call {result} @llvm.{conversion}.sat({self})")
        if result.is_float and not source.is_float:
            conversion = "sitofp" if signed else "uitofp"
        elif result.bits == source.bits:
            conversion = "bitcast"
        elif result.bits < source.bits:
            conversion = "fptrunc" if source.is_float else "trunc"
        else:
            conversion = "fpext" if source.is_float else "sext" if signed else "zext"
        return self.code.value(result, f"{conversion} {self} to {result}")

    def view(self, element: Type) -> Value:
        """The same bits, as however many elements of another type they make."""
        result = element.times(self.type.bits * self.type.lanes // element.bits)
        return self.code.value(result, f"bitcast {self} to {result}")

    # Lanes

    def broadcast(self, lanes: int) -> Value:
        if self.type.lanes == lanes:
            return self
        if self.type.lanes != 1:
            raise TypeError(f"cannot broadcast {self.type} to {lanes} lanes")
        return vector_of([self, *[None] * (lanes - 1)]).shuffle([0] * lanes)

    def lane(self, index: int) -> Value:
        if self.type.lanes == 1:
            return self
        return self.code.value(self.type.scalar, f"extractelement {self}, i32 {index}")

    def shuffle(self, order: Iterable[int], second: Value | None = None) -> Value:
        """The lanes named by `order`, in which those of `second` are numbered after this vector's."""
        picks = [f"i32 {lane}" for lane in order]
        if len(picks) == 1:
            return self.code.value(self.type.scalar, f"extractelement {self}, {picks[0]}")
        operands = f"{self}, {self if second is None else second}, <{len(picks)} x i32> <{', '.join(picks)}>"
        return self.code.value(self.type.times(len(picks)), f"shufflevector {operands}")

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined into one, by halves. Their number is a power of two."""
        if self.type.lanes <= 2:
            return self if self.type.lanes == 1 else combine(self.lane(0), self.lane(1))
        half = self.type.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).folded(combine)

    def any(self) -> Value:
        """Whether any lane of bools is true."""
        return self.view(Type(Kind.UNSIGNED, self.type.lanes)).differs(0)


class Variable(Value):
    """A value that `set` and `+=` change, so that it can be carried round a loop or out of a branch."""

    @property
    def name(self) -> str:
        return self.get().name

    def get(self) -> Value:
        """The present value, which later changes leave alone."""
        return self.code.value(self.type, f"load {self.type}, ptr {self._name}")

    def set(self, value: Operand) -> None:
        self.code.do(f"store {alike(self, value)[1]}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


def alike(*operands: Operand) -> list[Value]:
    """The operands, of which at least one is a Value, with one type and one number of lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    widest = max(values, key=lambda value: value.type.lanes)
    if any((value.type.kind, value.type.bits) != (widest.type.kind, widest.type.bits) for value in values):
        raise TypeError(f"operands differ in type: {[value.type for value in values]}")
    return [it.broadcast(widest.type.lanes) if isinstance(it, Value) else widest.like(it) for it in operands]


def _binary(
    left: Value, right: Operand, signed: str, unsigned: str, floating: str = "", result: Type | None = None
) -> Value:
    left, right = alike(left, right)
    instruction = {Kind.SIGNED: signed, Kind.FLOAT: floating}.get(left.type.kind, unsigned)
    return left.code.value((result or left.type).times(left.type.lanes), f"{instruction} {left}, {right.name}")


def intrinsic(name: str, *operands: Operand) -> Value:
    """The LLVM intrinsic `name`, for those whose operands and result have one type."""
    values = alike(*operands)
    return values[0].code.value(values[0].type, f"call {values[0].type} @llvm.{name}({', '.join(map(str, values))})")


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    """`left * right + addend`, as one instruction where the target has it."""
    return intrinsic("fmuladd", left, right, addend)


def select(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """`chosen` where `condition` holds. Two Python numbers are taken as indices."""
    if not isinstance(chosen, Value) and not isinstance(otherwise, Value):
        chosen = condition.code.constant(chosen, INT64)
    first, second = alike(chosen, otherwise)
    lanes = max(condition.type.lanes, first.type.lanes)
    operands = ", ".join(str(value.broadcast(lanes)) for value in (condition, first, second))
    return condition.code.value(first.type.times(lanes), f"select {operands}")


def minimum(value: Value, bound: Operand) -> Value:
    """The lesser, in one instruction. A NaN in `value` is kept, and one in `bound` ignored."""
    return select(value > bound, bound, value)


def maximum(value: Value, bound: Operand) -> Value:
    """The greater, in one instruction. A NaN in `value` is kept, and one in `bound` ignored."""
    return select(value < bound, bound, value)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def ceil_divide(total: Value, size: Index) -> Value:
    """How many pieces of `size` cover `total`."""
    return (total + size - 1) // size


def vector_of(scalars: Sequence[Value | None]) -> Value:
    """A vector with these lanes, of which any but the first may be left undefined."""
    first = scalars[0]
    assert first is not None
    if len(scalars) == 1:
        return first
    vector = Value(first.code, first.type.times(len(scalars)), "poison")
    for lane, scalar in enumerate(scalars):
        if scalar is not None:
            vector = first.code.value(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def joined(vectors: Sequence[Value]) -> Value:
    """One vector with the lanes of all these, whose number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)
