"""`sort`, and `top_k` of any count, by a radix sort of integers that are ordered as the elements are.

Candidates gather in a buffer. Whenever it is full it is sorted and cut back to the count, and only what precedes the
last one kept may enter after that.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

from mindrt.backend import Dim, dims
from mindrt_cpu.native.codegen import (
    INT32,
    INT64,
    UINT32,
    UINT64,
    Pointer,
    Type,
    Value,
    Variable,
    ceil_divide,
    maximum,
    minimum,
    select,
)
from mindrt_cpu.native.codegen.types import Kind
from mindrt_cpu.native.program import KernelCode, Memory
from mindrt_cpu.native.site import Site

_CHUNK_ELEMENTS = 2048
_CHECKPOINT_STEPS = 1 << 16
_LEAST_SPARE = 256
_MOST_IN_SCRATCH = 1 << 15
"""Candidates."""
_WORDS = 4
"""For a candidate: its key and its position, in each of two buffers."""
_DIGITS = 256


@dataclass(frozen=True)
class FirstMany:
    """The source is `[outer, length, inner]`, and the results are `[outer, count, inner]`."""

    source: Memory
    outer: Dim
    length: Dim
    inner: Dim
    count: Dim
    capacity: Dim
    """Of the buffer. It is above the count, unless it holds the whole line."""
    descending: bool
    elements: Memory
    positions: Memory
    room: Memory
    """The buffers of each line, if they are too large for the scratch."""

    @staticmethod
    def of(site: Site) -> FirstMany:
        (source,) = site.operands
        axis = cast("int", site.attributes["axis"])
        outer = dims.product(source.shape[:axis])
        inner = dims.product(source.shape[axis + 1 :])
        count = site.shape[axis]
        capacity = dims.minimum(source.shape[axis], 2 * count + _LEAST_SPARE)
        words = dims.select(dims.less(_MOST_IN_SCRATCH, capacity), outer * inner * capacity * _WORDS, 0)
        return FirstMany(
            source=source.view.memory,
            outer=outer,
            length=source.shape[axis],
            inner=inner,
            count=count,
            capacity=capacity,
            descending=bool(site.attributes["descending"]),
            elements=site.output(0).memory,
            positions=site.output(1).memory,
            room=site.workspace(INT64, (words,)).memory,
        )

    def emit(self, k: KernelCode) -> None:
        length, inner, count, capacity = map(k.size, (self.length, self.inner, self.count, self.capacity))
        lines = select(count > 0, k.size(self.outer) * inner, 0)
        per_chunk = maximum(_CHUNK_ELEMENTS // length, 1)
        (chunk,) = k.split(ceil_divide(lines, per_chunk))
        scratch = k.scratch(INT64, _WORDS * _MOST_IN_SCRATCH)
        with k.loop(chunk * per_chunk, minimum((chunk + 1) * per_chunk, lines)) as line:
            row, column = divmod(line, inner)
            source = k.memory(self.source) + row * length * inner + column
            own = k.memory(self.room) + line * capacity * _WORDS
            start = select(capacity > _MOST_IN_SCRATCH, own.address, scratch.address)
            candidates = _Candidates(k, self._key(source.load()).type, start, capacity)
            self._select(k, source, candidates)
            with k.loop(0, count) as rank:
                k.checkpoint_every(_CHECKPOINT_STEPS, rank)
                place = (row * count + rank) * inner + column
                position = candidates.positions(candidates.front)[rank]
                k.memory(self.positions)[place] = position
                k.memory(self.elements)[place] = source[position * inner]

    def _select(self, k: KernelCode, source: Pointer, candidates: _Candidates) -> None:
        """Leave the line's first elements at the front of the candidates, in order."""
        length, count, capacity = map(k.size, (self.length, self.count, self.capacity))
        step = k.stride(self.inner)
        width = k.target.lanes
        with k.loop(0, capacity) as place:
            k.checkpoint_every(_CHECKPOINT_STEPS, place)
            candidates.put(candidates.front, place, self._key(source[place * step]), place)
        filled = k.variable(capacity)
        place = k.variable(capacity)
        with k.loop_while(lambda: filled > 0):
            candidates.sort(filled.get())
            filled.set(count)
            bound = candidates.keys(candidates.front)[count - 1]
            with k.loop_while(lambda: (place < length) & (filled < capacity)):
                some = minimum(minimum(length - place, capacity - filled), width)
                k.checkpoint_every(_CHECKPOINT_STEPS, place.get(), some)
                may_enter = (self._key((source + place * step).load(width, step, some)) < bound).any()
                with k.when(may_enter), k.loop(place.get(), place + some) as position:
                    key = self._key(source[position * step])
                    candidates.put(candidates.front, filled.get(), key, position)
                    filled += (key < bound).to(INT64)
                place += some
            filled.set(select(filled > count, filled.get(), 0))

    def _key(self, element: Value) -> Value:
        """Unsigned, and lower for what comes earlier. NaN is the greatest, and the two zeros are equal."""
        type = UINT64 if element.type.bits == 64 else UINT32
        sign = 1 << type.bits - 1
        if element.type.is_float:
            bits = select(element.equals(0), 0, element).view(type)
            key = select(element.equals(element), select(bits < sign, bits | sign, ~bits), 2 * sign - 1)
        elif element.type.kind is Kind.SIGNED:
            key = element.to(INT64 if type is UINT64 else INT32).view(type) ^ sign
        else:
            key = element.to(type)
        return ~key if self.descending else key


class _Candidates:
    """Two buffers, each of `capacity` positions and then as many keys. `front` is the address of the one in use."""

    def __init__(self, k: KernelCode, key: Type, start: Value, capacity: Value) -> None:
        self._k = k
        self._key = key
        self._capacity = capacity
        self.front = k.variable(start)
        self._back = k.variable(start + capacity * (_WORDS // 2 * INT64.itemsize))

    def positions(self, buffer: Variable) -> Pointer:
        return self._k.pointer(buffer.get(), INT64)

    def keys(self, buffer: Variable) -> Pointer:
        return (self.positions(buffer) + self._capacity).cast(self._key)

    def put(self, buffer: Variable, slot: Value, key: Value, position: Value) -> None:
        self.keys(buffer)[slot] = key
        self.positions(buffer)[slot] = position

    def sort(self, count: Value) -> None:
        """A byte at a time, from the lowest. Equal keys keep their order."""
        k = self._k
        slots = k.stack(INT64, _DIGITS)
        with k.loop(0, self._key.bits, 8) as shift:
            keys = self.keys(self.front)

            def digit(index: Value) -> Value:
                return ((keys[index] >> shift.to(self._key)) & (_DIGITS - 1)).to(INT64)

            with k.loop(0, _DIGITS) as each:
                slots[each] = 0
            with k.loop(0, count) as index:
                k.checkpoint_every(_CHECKPOINT_STEPS, index)
                slots[digit(index)] += 1
            with k.when(slots[digit(k.index(0))] < count):
                total = k.variable(0)
                with k.loop(0, _DIGITS) as each:
                    tally = slots[each]
                    slots[each] = total.get()
                    total += tally
                with k.loop(0, count) as index:
                    k.checkpoint_every(_CHECKPOINT_STEPS, index)
                    slot = slots + digit(index)
                    target = slot.load()
                    slot.store(target + 1)
                    self.put(self._back, target, keys[index], self.positions(self.front)[index])
                written = self._back.get()
                self._back.set(self.front)
                self.front.set(written)
