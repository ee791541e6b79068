"""Typed addresses: scalar, vector, strided and atomic access to memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindrt_cpu.native.codegen.storage import decode, encode
from mindrt_cpu.native.codegen.types import BOOL, INT32, INT64, Type
from mindrt_cpu.native.codegen.values import Index, Operand, Value, vector_of

if TYPE_CHECKING:
    from mindrt_cpu.native.codegen.code import Code

CACHE_LINE = 64
_CLOSE = 4
"""Up to this stride, picking from whole vectors is faster than loading each element."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Offsets and strides count elements, and nothing need be aligned."""

    code: Code
    element: Type
    name: str

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        moved = self.code.assign(f"getelementptr {self.element.stored}, {self}, {self.code.index(offset)}")
        return Pointer(self.code, self.element, moved)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Operand) -> None:
        (self + offset).store(value if isinstance(value, Value) else self.code.constant(value, self.element.computed))

    def cast(self, element: Type) -> Pointer:
        return Pointer(self.code, element, self.name)

    def pinned(self) -> Pointer:
        """This address in a register of its own. LLVM would rather derive it from its neighbour, at every use."""
        return Pointer(self.code, self.element, self.code.assign(f'call ptr asm "", "=r,0"({self})'))

    @property
    def address(self) -> Value:
        return self.code.value(INT64, f"ptrtoint {self} to i64")

    def load(self, lanes: int = 1, stride: Index = 1, count: Value | None = None) -> Value:
        """`lanes` elements, `stride` apart. Given a `count`, from 1 to `lanes`, memory past so many is not touched."""
        k, bits = self.code, self.cast(self.element.stored)
        if lanes == 1 or is_number(stride, 0):
            return decode(bits._read(1), self.element).broadcast(lanes)
        if count is None and isinstance(stride, int):
            return decode(bits._read_spaced(lanes, stride), self.element)
        if count is not None and is_number(stride, 1) and bits._can_mask:
            type = bits.element.times(lanes)
            operands = f"ptr align 1 {self.name}, {first_lanes(count, lanes)}, {type} zeroinitializer"
            return decode(k.value(type, f"call {type} @llvm.masked.load({operands})"), self.element)
        result = k.variable(k.constant(0, bits.element.times(lanes)))
        with k.when(self._is_dense(lanes, stride, count), likely=True):
            result.set(bits._read(lanes))
        with k.otherwise():
            with k.when(k.index(stride).equals(0)):
                result.set(bits._read(1))
            with k.otherwise():
                staged = k.stack(bits.element, lanes)
                staged._write(result)
                with k.loop(0, lanes if count is None else count) as lane:
                    staged[lane] = bits[lane * stride]
                result.set(staged._read(lanes))
        return decode(result.get(), self.element)

    def store(self, value: Value, stride: Index = 1, count: Value | None = None) -> None:
        """Write the lanes of `value`, or the first `count` of them, `stride` apart."""
        k, bits, lanes = self.code, self.cast(self.element.stored), value.type.lanes
        value = encode(value, self.element)
        if lanes == 1 or (count is None and is_number(stride, 1)):
            bits._write(value)
            return
        if count is None and isinstance(stride, int):
            for place in range(lanes):
                (bits + place * stride)._write(value.lane(place))
            return
        with k.when(self._is_dense(lanes, stride, count), likely=True):
            bits._write(value)
        with k.otherwise():
            if count is not None and is_number(stride, 1):
                bits._write_part(value, count)
                return
            staged = k.stack(bits.element, lanes)
            staged._write(value)
            with k.loop(0, lanes if count is None else count) as lane:
                bits[lane * stride] = staged[lane]

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in the cache of that level. Any address will do: a prefetch cannot fault."""
        self.code.do(f"call void @llvm.prefetch({self}, i32 0, i32 {4 - level}, i32 1)")

    @property
    def _can_mask(self) -> bool:
        return ("+avx2" if self.element.bits >= 32 else "+avx512bw") in self.code.target.features

    def _is_dense(self, lanes: int, stride: Index, count: Value | None) -> Value:
        adjacent = self.code.index(stride).equals(1)
        return adjacent if count is None else adjacent & count.equals(lanes)

    def _read(self, lanes: int) -> Value:
        type = self.element.times(lanes)
        return self.code.value(type, f"load {type}, {self}, align 1")

    def _read_spaced(self, lanes: int, stride: int) -> Value:
        if stride == 1:
            return self._read(lanes)
        span = (lanes - 1) * abs(stride) + 1
        if abs(stride) > min(_CLOSE, lanes // 2):
            return vector_of([self[lane * stride] for lane in range(lanes)])
        # Whole vectors from the lowest element to the highest, of which the last overlaps so as to stop there.
        lowest = min(0, (lanes - 1) * stride)
        places, result = [lane * stride - lowest for lane in range(lanes)], None
        for first in (*range(0, span - lanes, lanes), span - lanes):
            part = (self + (lowest + first))._read(lanes)
            order = (lanes + it - first if 0 <= it - first < lanes else lane for lane, it in enumerate(places))
            result = (part if result is None else result).shuffle(order, part)
        assert result is not None
        return result

    def _write_part(self, value: Value, count: Value) -> None:
        """Fewer than all the lanes. AVX2's masked store is slower than a branch for each bit of the count."""
        k, lanes = self.code, value.type.lanes
        if "+avx512bw" in k.target.features:
            k.do(f"call void @llvm.masked.store({value}, ptr align 1 {self.name}, {first_lanes(count, lanes)})")
            return
        while lanes > 1:
            half = 1 << (lanes - 1).bit_length() - 1
            low, high = value.shuffle(range(half)), value.shuffle(range(half, 2 * half))
            rest = k.variable(low)
            with k.when((count & half).differs(0)):
                (self + (count & -2 * half))._write(low)
                rest.set(high)
            value, lanes = rest.get(), half

    def _write(self, value: Value) -> None:
        self.code.do(f"store {value}, {self}, align 1")

    # Atomic access, sequentially consistent, to an aligned int64

    def atomic_load(self) -> Value:
        return self.code.value(INT64, f"load atomic i64, {self} seq_cst, align 8")

    def atomic_store(self, value: Index) -> None:
        self.code.do(f"store atomic {self.code.index(value)}, {self} seq_cst, align 8")

    def atomic_add(self, amount: Index) -> None:
        self.code.assign(f"atomicrmw add {self}, {self.code.index(amount)} seq_cst")

    def atomic_replace(self, expected: Index, value: Index) -> Value:
        """Store `value` if the word is `expected`, and tell whether it was."""
        k = self.code
        outcome = k.assign(f"cmpxchg {self}, {k.index(expected)}, {k.index(value)} seq_cst seq_cst")
        return k.value(BOOL, f"extractvalue {{i64, i1}} {outcome}, 1")


def first_lanes(count: Value, lanes: int) -> Value:
    """A vector of bools of which the first `count` are true."""
    return count.code.lane_numbers(lanes, INT32) < count.to(INT32)


def is_number(index: Index, number: int) -> bool:
    """Whether `index` is known to be `number` already while the code is written."""
    return isinstance(index, int) and index == number
